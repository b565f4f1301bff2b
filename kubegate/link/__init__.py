"""The link protocol, which joins an agent to a tunnel and a proxy to a gate.

docs/link-protocol.md describes the bytes. From the top down:

    handshake    the exchange of hellos with which every daemon starts a link
    control      the control stream: `messages`, one to each of its `lines`
    dials        what a tunnel and an agent agree on about a carried connection
    connection   `Link`: opens streams, handles all frames but DATA, and closes
    keepalive    pings that detect a silent peer
    receiver     bytes from the transport to the streams
    stream       one carried connection
    h2_state     which streams are open, with their `headers`, and the peer's `settings`
    sender       frames from the streams to the transport
    flow         windows, memory budgets and flood limits
    frames       HTTP/2 framing
"""
