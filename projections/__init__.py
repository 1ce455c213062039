"""Folds of the log, the effects they call for, and the views that people read."""
