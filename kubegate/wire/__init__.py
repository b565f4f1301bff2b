"""Bytes, with no word of Kubernetes: TLS, the link, relays and connection preambles."""
