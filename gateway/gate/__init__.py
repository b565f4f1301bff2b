"""The gate: only ticket holders and the cluster itself reach the API server."""
