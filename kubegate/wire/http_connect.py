"""Parsing an HTTP/1.x request head, and writing the answer to a CONNECT."""

import re
from dataclasses import dataclass, field

MAX_HEAD_BYTES = 16384  # Many times what a client sends, unless it has a ticket to show.
MAX_REASON_LENGTH = 600

ESTABLISHED = b"HTTP/1.1 200 OK\r\n\r\n"

_METHOD = re.compile(rb"[A-Z]{1,20}(?: |\Z)")
_REQUEST_LINE = re.compile(r"([A-Z]{1,20}) ([!-~]+) HTTP/1\.[01]")
_FIELD = re.compile(r"([!#-'*+.^-z|~0-9A-Z-]+):([\t -~\x80-\xff]*)")
_UNPRINTABLE = re.compile(r"[^ -~]")


class HeadError(ValueError):
    """The peer did not send an HTTP/1.x request head. The message quotes nothing of it."""


@dataclass(frozen=True, slots=True)
class Head:
    """An HTTP request line and its headers."""

    method: str
    target: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    """By lower-case name, with repeats joined by commas. They may hold credentials."""


def parse_head(data: bytes, limit: int = MAX_HEAD_BYTES) -> tuple[Head, int] | None:
    """The request head at the start of `data` and its length, or None if more is needed."""
    if data and not _METHOD.match(data):
        raise HeadError("not an HTTP request")
    length = data.find(b"\r\n\r\n", 0, limit)
    if length < 0:
        if len(data) >= limit:
            raise HeadError(f"request head longer than {limit} bytes")
        return None
    first, *lines = data[:length].decode("latin-1").split("\r\n")
    if not (request := _REQUEST_LINE.fullmatch(first)):
        raise HeadError("malformed request line")
    headers: dict[str, str] = {}
    for line in lines:
        if not (match := _FIELD.fullmatch(line)):
            raise HeadError("malformed header")
        name, value = match[1].lower(), match[2].strip(" \t")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return Head(request[1], request[2], headers), length + 4


def printable(text: str) -> str:
    """Text cut down to what is safe in a status line, a header value or a terminal."""
    return _UNPRINTABLE.sub("?", text[:MAX_REASON_LENGTH]).strip()


def reply(status: int, reason: str, body: bytes = b"", headers: tuple[str, ...] = ()) -> bytes:
    """A response that ends the connection. Go's clients show its reason phrase and nothing else."""
    lines = [f"HTTP/1.1 {status} {printable(reason) or 'Error'}", *map(printable, headers)]
    lines += [f"Content-Length: {len(body)}", "Connection: close", "", ""]
    return "\r\n".join(lines).encode() + body
