"""A tunnel that may open no further descriptor."""

import resource
from contextlib import ExitStack
from threading import Event

from demo.stack import Stack
from tests.support import assert_echoes, assert_no_defect, eventually, server
from tests.tunnel.helpers import PARTS, await_links


def test_it_serves_and_sweeps_more_connections_than_its_limit_allows():
    def echo_and_linger(sock):
        while data := sock.recv(1 << 16):
            sock.sendall(data)
        done.wait(120)

    done = Event()
    with Stack(control_planes=1, workers=0, parts=PARTS) as stack, ExitStack() as held:
        await_links(stack)
        cp = stack.control_planes[0]
        pod = held.enter_context(server(echo_and_linger, cp.pod_ip(1)))
        held.callback(done.set)
        left, *kept = [held.enter_context(cp.dial(pod.address)) for _ in range(6)]
        _, most = resource.prlimit(cp.tunnel.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(cp.tunnel.pid, resource.RLIMIT_NOFILE, (3, most))
        left.close()  # Its target stays open, so only the sweep can end it.
        eventually(lambda: cp.agent.metric("kubegate_agent_streams") == len(kept), "the sweep")
        for connection in kept:
            assert_echoes(connection)
        assert_no_defect(cp.tunnel)
