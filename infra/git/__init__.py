"""Creates, audits and removes git worktrees."""
