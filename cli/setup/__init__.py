"""`kubegate setup`: what a kubeadm node and its cluster need in order to run KubeGate."""
