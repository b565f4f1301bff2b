import pytest

from kubegate.cluster.http import Response
from kubegate.cluster.readyz import ReadyzState, read_readyz


@pytest.mark.parametrize(
    ("status", "body", "state", "words"),
    [
        (200, b"ok", ReadyzState.READY, ""),
        (500, b"[+]etcd ok\n[-]shutdown failed: withheld\n", ReadyzState.STOPPING, "shutting down"),
        (500, b"[-]etcd failed\n[-]shutdown failed\n", ReadyzState.UNREADY, "etcd, shutdown"),
        (500, b"[-]a x\n[-]b x\n[-]c x\n[-]d x\n", ReadyzState.UNREADY, "fails: a, b, c"),
        (503, b"\xff", ReadyzState.UNREADY, "answers 503"),
        (401, b"", ReadyzState.REJECTED, "says nothing of readiness"),
        (403, b"", ReadyzState.REJECTED, "says nothing of readiness"),
        (404, b"", ReadyzState.INCONCLUSIVE, "says nothing of readiness"),
        (429, b"[-]etcd failed", ReadyzState.INCONCLUSIVE, "says nothing of readiness"),
    ],
)
def test_what_an_answer_says(status, body, state, words):
    answer = read_readyz(Response(status, "", {}, body))
    assert answer.state is state
    assert answer.detail.endswith(words)
