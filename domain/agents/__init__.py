"""The life cycle of an agent."""
