"""Decisions on chat input and output."""
