"""The connections to chat services."""
