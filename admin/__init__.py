"""Health, metrics and status pages, for every daemon."""

import kubegate  # noqa: F401 (sets up kubegate.compat)
