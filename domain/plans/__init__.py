"""Graphs of dependent tasks."""
