"""Client IP preservation: the API server sees each client's own address, and not the gate's.

kube-apiserver reads no PROXY header, so the gate dials it from the client's address (`dialer`).
That needs rules on the host (`host_rules`), which a separate, short-lived process loads.
"""
