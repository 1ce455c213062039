"""Command handlers, by feature. Each maps a `CommandContext` and a command to a reply."""
