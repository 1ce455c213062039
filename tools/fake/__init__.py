"""A scripted terminal agent, for demos, tests and benchmarks. Standard library only."""
