"""A host firewall for a node's Kubernetes ports, in an nftables table of its own."""
