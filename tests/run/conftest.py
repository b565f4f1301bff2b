import time

import pytest

from demo.stack import Stack
from gateway.tickets.keys import SigningKey
from gateway.tickets.ticket import issue
from tests.run.scene import Outsider


@pytest.fixture(scope="module")
def stack():
    with Stack(control_planes=2, workers=0, parts=["gate"]) as stack:
        yield stack


@pytest.fixture
def ticket(stack):
    """Issues a ticket, faster than the command does."""
    key = SigningKey.parse(stack.plan.ticket_key.read_bytes())
    return lambda ttl=3600, age=0: issue(key, "operator", "kubernetes", ttl, time.time() - age)


@pytest.fixture
def laptop(tmp_path, stack, ticket):
    laptop = Outsider(tmp_path / "home", stack)
    laptop.use_ticket(ticket())
    return laptop
