"""The invariant checkers. A failed check raises `ViolationError`, which ends the run."""
