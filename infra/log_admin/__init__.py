"""Bulk operations on a log: append, verify, export, import, move and purge."""
