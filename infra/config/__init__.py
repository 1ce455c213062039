"""Parsers of team, role, plan and profile files."""
