"""Token usage, and the budgets that limit it."""
