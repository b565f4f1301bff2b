"""`make bench`: KubeGate beside its peers, its recovery times, and its cost at scale."""
