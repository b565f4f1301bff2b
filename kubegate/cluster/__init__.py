"""Kubernetes facts: kubeconfigs, identities, list and watch, members and ranges."""
