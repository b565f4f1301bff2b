"""What runs on a control plane: the gate, the tunnel, tickets and lockdown."""

import kubegate  # noqa: F401 (sets up kubegate.compat)
