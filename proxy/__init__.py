"""The failover proxy, and repointing the kubelet at it."""
