"""What KubeGate knows of Kubernetes: credentials, the API, Nodes, ranges and control planes."""
