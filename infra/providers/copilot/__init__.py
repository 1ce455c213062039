"""The provider of Copilot CLI."""
