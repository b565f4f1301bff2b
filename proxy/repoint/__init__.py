"""Keeps the kubelet's kubeconfig on the proxy while that works, and off it while it does not."""
