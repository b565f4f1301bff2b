"""Health, metrics and status pages, for every daemon."""
