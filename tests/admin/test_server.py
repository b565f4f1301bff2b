from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from admin.server import MAX_HEAD_BYTES, MAX_WAITING, split_head
from demo.client import dial
from tests.noise import make_noise, unscathed
from tests.support import read_to_end


def exchange(daemon, request):
    with dial(daemon.admin) as sock:
        sock.sendall(request)
        return read_to_end(sock)


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"nonsense\r\n\r\n",
        b"GET / HTTP/1\r\n\r\n",
        b"GET / HTTP/1.1\r\nContent-Length: many\r\n\r\n",
        b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 200 + b"\r\n",
        b"G" * MAX_HEAD_BYTES,
    ],
    ids=["no request", "no minor version", "bad length", "many headers", "endless line"],
)
def test_a_malformed_request_is_refused(daemon, request_bytes):
    assert exchange(daemon, request_bytes).startswith(b"HTTP/1.1 400 ")


def test_a_probe_with_no_host_is_answered(daemon):
    assert exchange(daemon, b"GET /healthz HTTP/1.0\n\n").endswith(b"\r\n\r\nok")


def test_noise_is_summarised_and_leaves_nothing_behind(daemon):
    openings = [b"", b"GET /", b"GET / HTTP/1.1\r\n", b"GET / HTTP/1.1\r\nHost: ", b"?\r\n\r\n"]
    openings.append(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
    with unscathed(daemon, most_log_lines=25):
        make_noise(lambda: dial(daemon.admin), openings)
        assert daemon.get("/healthz").status == 200


def test_silent_connections_keep_no_probe_out_and_are_closed(daemon):
    with ExitStack() as stack:
        silent = [stack.enter_context(dial(daemon.admin)) for _ in range(2 * MAX_WAITING)]
        assert daemon.get("/healthz").status == 200
        assert all(sock.recv(1) == b"" for sock in silent)


@given(st.lists(st.sampled_from([b"\r", b"\n", b"GET /", b"\xff"]), max_size=20).map(b"".join))
def test_the_head_ends_at_the_same_place_however_it_arrives(data):
    bytewise = (split_head(data[:count]) for count in range(len(data) + 1))
    assert next(filter(None, bytewise), None) == split_head(data)
