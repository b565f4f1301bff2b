"""A proxy outside the cluster, whose ticket is bound to a key and is replaced while in use."""

import pytest

from gateway.tickets.client_key import generate_client_key
from tests.proxy.scene import scene, works
from tests.proxy.test_gates import boot_outside
from tests.support import assert_no_defect, eventually


@pytest.fixture
def s():
    with scene("gate", control_planes=1, hidden=True) as s:
        s.worker.kubeconfig.unlink()
        yield s
        assert_no_defect(s.proxy, s.stack.control_planes[0].gate)


def test_a_client_outlasts_the_bound_ticket_that_its_link_was_opened_with(s):
    stack, gate = s.stack, s.stack.control_planes[0].gate
    file, key, signing = (stack.dir / name for name in ("ticket", "client.key", "first.key"))

    def ticket(*arguments):
        return stack.kubegate("ticket", *arguments, "--kubeconfig", stack.kubeconfig)

    key.write_bytes(own := generate_client_key())
    stack.kubegate("ticket", "keygen", signing)
    ticket("trust", f"{signing}.pub")
    bound = ("--subject", "ada", "--client-key", key)
    file.write_text(stack.kubegate("ticket", "issue", "--key", signing, "--ttl=1h", *bound))
    renewed = stack.ticket("ada", "--client-key", key)

    key.write_bytes(generate_client_key())
    balancer = boot_outside(s, "--ticket-file", file, "--ticket-client-key", key)
    eventually(lambda: "bound to a client key" in balancer()["detail"], "a refusal")
    key.write_bytes(own)
    eventually(lambda: balancer()["state"] == "ready", "admission")
    held = s.client()

    file.write_text(renewed)
    eventually(lambda: gate.metric("kubegate_gate_renewed_connections_total"), "the renewal")
    changes = gate.log().count("ticket policy changed")
    ticket("untrust", f"{signing}.pub", "--force")  # As final as the first ticket's expiry.
    eventually(lambda: gate.log().count("ticket policy changed") > changes, "the withdrawal")
    assert works(held)
    ticket("revoke", "--ticket-file", file)
    eventually(lambda: not works(held), "the end of what the renewed ticket kept open")
