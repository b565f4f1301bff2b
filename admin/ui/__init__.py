"""`kubegate ui`: the cluster view as a page on a laptop's loopback. No daemon imports it."""
