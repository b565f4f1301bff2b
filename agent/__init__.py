"""The node's end of the tunnel."""

import kubegate  # noqa: F401 (sets up kubegate.compat)
