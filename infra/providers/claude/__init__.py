"""The provider of Claude Code."""
