"""Permission requests."""
