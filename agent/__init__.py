"""The node's end of the tunnel."""
