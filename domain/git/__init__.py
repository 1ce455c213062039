"""The names of worktrees and branches, and what git and shell commands report."""
