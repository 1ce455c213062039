"""The phases of a task, from its first turn to its last."""
