"""The control-plane end of the tunnel: egress dials of the API server, carried to agents."""
