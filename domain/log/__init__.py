"""Rules for what may be appended to the log."""
