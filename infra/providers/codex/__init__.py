"""The provider of Codex."""
