"""Schedule triggers and gate commands."""
