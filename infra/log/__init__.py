"""The stored event log, and the snapshots and indexes that are derived from it."""
