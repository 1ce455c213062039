"""Events, commands, state records and decisions. Pure: no I/O, clock or randomness."""
