"""The coordinator: the process that holds the state, handles commands and runs effects."""
