"""The kubegate command: options, configuration and wiring."""

import kubegate  # noqa: F401 (sets up kubegate.compat)
