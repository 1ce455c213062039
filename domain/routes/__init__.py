"""Routes: sending tasks, settling their outcomes and returning receipts."""
