"""The request with which an agent that has no certificate logs in, before its link begins.

    agent   CONNECT tunnel:1 HTTP/1.1, with `Authorization: Bearer TOKEN` and `Kubegate-Agent: KIND`
    tunnel  HTTP/1.1 200 OK in a TLS record of its own, and then the link; or a refusal

So a peer that has proved nothing gets no HTTP/2 state, and learns nothing about the tunnel.
"""

AUTHORITY = "tunnel:1"
KIND_HEADER = "kubegate-agent"
NODE, RELAY = "node", "relay"
