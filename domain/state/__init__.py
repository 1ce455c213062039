"""State records, by feature. `Team` contains all others."""
