"""The gate: only ticket holders and the cluster itself reach the API server.

A connection is accepted in `frontend`, judged by `rules`, and carried to `upstream`: directly,
through the ticket `door`, or as a stream of one of the proxies' `links`. `connections` records it.
`server` puts those parts together for one process, and `daemon` adds what only the main one does.
"""
