"""Frames that break the protocol or flood it, and the words with which a link must end."""

from contextlib import suppress

import hpack
from h2.settings import SettingCodes

from kubegate.link import flow
from kubegate.link.frames import (
    ACK,
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    GOAWAY,
    HEADERS,
    PADDED,
    PING,
    PRIORITY,
    PUSH_PROMISE,
    RST_STREAM,
    SETTINGS,
    header,
    pack,
    window_update,
)

MANY = 2 * flow.IDLE_FRAME_BURST
CONNECT = hpack.Encoder().encode([(":method", "CONNECT", True), (":authority", "t:1", True)])
BOMB = hpack.Encoder().encode([("x", "y" * 4000)] * 3000)


def request(stream_id):
    return pack(HEADERS, END_HEADERS, stream_id, CONNECT)


def setting(key, value):
    return pack(SETTINGS, 0, 0, key.to_bytes(2) + value.to_bytes(4))


def for_many_streams(frames):
    return b"".join(frames(stream_id) for stream_id in range(3, 2 * MANY, 2))


# Stream 1 is open, and nothing reads it.
CASES = {
    "streams": (for_many_streams(request), "TooManyStreams"),
    "rapid resets": (
        for_many_streams(lambda n: request(n) + pack(RST_STREAM, 0, n, bytes(4))),
        "flood",
    ),
    "resets of nothing": (pack(RST_STREAM, 0, 99, bytes(4)) * MANY, "flood"),
    "pings": (pack(PING, 0, 0, bytes(8)) * MANY, "flood"),
    "settings": (pack(SETTINGS, 0, 0) * MANY, "flood"),
    "empty data": (pack(DATA, 0, 1) * MANY, "flood"),
    "padding only": (pack(DATA, PADDED, 1, b"\0") * MANY, "flood"),
    "priorities": (pack(PRIORITY, 0, 1, bytes(5)) * MANY, "flood"),
    "unknown frames": (pack(0x77, 0, 0) * MANY, "flood"),
    "window updates": (window_update(1, 1) * MANY, "flood"),
    "endless header block": (
        pack(HEADERS, 0, 3) + pack(CONTINUATION, 0, 3, bytes(100)) * MANY,
        "invalid HTTP/2",
    ),
    "data in a header block": (pack(HEADERS, 0, 3) + pack(DATA, 0, 1, b"x"), "out of place"),
    "huge data frame": (header(DATA, 0, 1, 2**24 - 1), "a frame of 16777215 bytes"),
    "huge header frame": (header(HEADERS, 0, 3, 1 << 17), "a frame of 131072 bytes"),
    "header bomb": (pack(HEADERS, END_HEADERS, 3, BOMB), "DenialOfService"),
    "beyond the window": (pack(DATA, 0, 1, bytes(65536)), "beyond its window"),
    "window overflow": (window_update(1, 2**31 - 1), "too large a window"),
    "link window overflow": (window_update(0, 2**31 - 1), "too large a window"),
    "no credit": (window_update(1, 0), "malformed WINDOW_UPDATE"),
    "data after the end": (pack(DATA, END_STREAM, 1) + pack(DATA, 0, 1, b"x"), "not open"),
    "data before the request": (pack(DATA, 0, 3, b"x"), "not open"),
    "too much padding": (pack(DATA, PADDED, 1, b"\x09x"), "padding"),
    "short ping": (pack(PING, 0, 0, b"x"), "malformed PING"),
    "short reset": (pack(RST_STREAM, 0, 1, b"x"), "malformed RST_STREAM"),
    "a server's stream id": (request(2), "may not open"),
    "headers on no stream": (request(0), "may not open"),
    "a second request": (request(1), "trailers"),
    "damaged headers": (pack(HEADERS, END_HEADERS, 3, b"\xff\xff\xff"), "HPACK"),
    "short priority": (pack(HEADERS, END_HEADERS | 0x20, 3, b"x"), "malformed HEADERS"),
    "another stream's continuation": (
        pack(HEADERS, 0, 3) + pack(CONTINUATION, END_HEADERS, 5, CONNECT),
        "out of place",
    ),
    "short setting": (pack(SETTINGS, 0, 0, bytes(5)), "cut-off setting"),
    "settings in an ACK": (pack(SETTINGS, ACK, 0, bytes(6)), "in an ACK"),
    "settings on a stream": (pack(SETTINGS, 0, 1), "on a stream"),
    "huge first window": (setting(SettingCodes.INITIAL_WINDOW_SIZE, 2**31), "too large a window"),
    "no frame size": (setting(SettingCodes.MAX_FRAME_SIZE, 0), "a frame size of 0"),
    "huge frame size": (setting(SettingCodes.MAX_FRAME_SIZE, 2**24), "a frame size of"),
    "push neither on nor off": (setting(SettingCodes.ENABLE_PUSH, 2), "ENABLE_PUSH"),
    "short goaway": (pack(GOAWAY, 0, 0, bytes(7)), "cut-off GOAWAY"),
    "goaway on a stream": (pack(GOAWAY, 0, 1, bytes(8)), "on a stream"),
    "push": (pack(PUSH_PROMISE, END_HEADERS, 1, bytes(4)), "push"),
}


def send_until_cut(sock, data, times=1):
    with suppress(OSError):
        for _ in range(times):
            sock.sendall(data)
