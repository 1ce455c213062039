"""Controllers, which reconcile the outside world with the stored state."""
