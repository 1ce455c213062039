"""A task's code: where it starts from, which check it must pass, and what it changed."""
