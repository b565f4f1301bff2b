"""The check beside a late /readyz, before a server whose handshakes the test holds back."""

from contextlib import closing

from kubegate.cluster.identity import Credentials
from kubegate.cluster.late_readyz import LateReadyzDetector
from kubegate.link.messages import Overdue
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import Listener, listen_tcp
from tests.wire.bench import until


def test_an_overloaded_server_gets_one_handshake_however_many_answers_are_late(authority):
    accepted, reports = [], []

    def hold(sock, _):
        accepted.append(sock)
        while sock.recv(4096):
            pass

    sock = listen_tcp(HostPort("127.0.0.1", 0))
    credentials = Credentials(None, ca_file=authority.cert)
    detector = LateReadyzDetector(HostPort(*sock.getsockname()), credentials, reports.append)
    with closing(Listener(sock, hold)), closing(detector):
        for count in range(1, 6):
            with detector.expecting_answer(0.05):
                until(lambda count=count: len(reports) == count and accepted)
            with detector.expecting_answer(60):
                pass  # An answer in time, between two late ones.
        assert (reports, len(accepted)) == ([Overdue.SILENT] * 5, 1)
