"""What runs on a control plane: the gate, the tunnel, tickets and lockdown."""
