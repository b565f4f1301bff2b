"""Sockets, TLS, relays and the parsers of a connection's first bytes. Nothing of Kubernetes."""
