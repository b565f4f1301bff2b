"""The failover proxy, and repointing the kubelet at it."""

import kubegate  # noqa: F401 (sets up kubegate.compat)
