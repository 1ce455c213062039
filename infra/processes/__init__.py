"""Starting, identifying and terminating operating system processes."""
