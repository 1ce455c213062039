"""The programs that operators and agents run."""
