"""Team definitions, system prompts and consent."""
