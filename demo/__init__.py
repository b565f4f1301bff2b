"""Stand-ins and a throwaway CA, for the demo, the quick tests and the load tests."""

import kubegate  # noqa: F401 (sets up kubegate.compat)
