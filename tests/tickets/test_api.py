"""The Python API, and its example in the manual."""

import re
import subprocess
import sys
import time
from datetime import timedelta

import pytest

from gateway.tickets import api, configmap
from gateway.tickets.policy import TrustedKey
from tests.support import REPOSITORY

KEY, HOUR = api.SigningKey.generate(), timedelta(hours=1)
POLICY = api.Policy().trust(TrustedKey(KEY.public))
MANUAL = (REPOSITORY / "docs" / "tickets.md").read_text()


def test_the_example_prints_what_its_comments_say(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    (tmp_path / "signing.key").write_bytes(KEY.private_pem())
    (tmp_path / "signing.key.pub").write_text(KEY.public.pem)
    (tmp_path / "policy.json").write_text(configmap.encode(POLICY))
    command = [sys.executable, "-W", "error", "-c", example]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", example) != []


def test_every_name_is_in_the_manual():
    section = MANUAL.partition("## From Python")[2]
    assert [name for name in api.__all__ if name not in section] == []


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({}, api.Reason.UNKNOWN_KEY),
        ({"keys": [KEY.public], "cluster_name": "other"}, api.Reason.WRONG_CLUSTER),
        ({"keys": [KEY.public], "source": None}, api.Reason.WRONG_SOURCE),
        ({"policy": POLICY.revoke_subject("ci", time.time() + 86400)}, api.Reason.REVOKED),
        (
            {"keys": [KEY.public], "policy": POLICY.trust(TrustedKey(KEY.public, max_lifetime=60))},
            api.Reason.KEY_LIMIT,
        ),
    ],
)
def test_it_refuses_what_a_gate_would(given, reason):
    token = api.issue_ticket(KEY, "ci", HOUR, source_cidrs=["192.0.2.0/24"])
    assert api.verify_ticket(f"{token}\n", policy=POLICY, source="::ffff:192.0.2.7").subject == "ci"
    with pytest.raises(api.TicketRefusedError) as refusal:
        api.verify_ticket(token, **{"source": "192.0.2.7", **given})
    assert refusal.value.reason is reason


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"ttl": timedelta(0)}, "must last"),
        ({"subject": ""}, "the subject"),
        ({"source_cidrs": "192.0.2.0/24"}, "a list"),
        ({"source_cidrs": ["192.0.2.1/24"]}, "host bits"),
    ],
)
def test_a_ticket_that_cannot_work_is_not_issued(given, words):
    with pytest.raises(ValueError, match=words):
        api.issue_ticket(KEY, **{"subject": "ci", "ttl": HOUR, **given})
