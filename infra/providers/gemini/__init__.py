"""The provider of Gemini CLI."""
