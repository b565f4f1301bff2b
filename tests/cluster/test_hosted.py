"""A hosted control plane, with each kind of agent. tests/lab/tenant.py has the layout."""

from contextlib import ExitStack, contextmanager

import pytest

from tests.cluster import hosted
from tests.lab import wait_for
from tests.lab.tenant import TUNNEL_NAME, WORKERS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

REPLICAS = "/apis/apps/v1/namespaces/default/deployments/kube-apiserver"


@pytest.fixture(scope="module")
def tenant():
    with hosted.hosted_tenant() as tenant:
        yield tenant


@pytest.fixture(scope="module", params=["DaemonSet", "Deployment"])
def kind(tenant, request):
    hosted.install_agents(tenant, request.param)
    for at in tenant.replicas().values():
        wait_for("the webhook's Service", lambda at=at: hosted.call_webhook(tenant, at), 120)
    return request.param


@contextmanager
def draining(hosts, container, pods):
    """Require that these pods' daemons, each a process 1, drain and stop within the block."""
    folders = [host.path("/var/log/pods") for host in hosts]
    paths = [path for f in folders for pod in pods for path in f.glob(f"*_{pod}_*/{container}/*")]
    assert len(paths) == len(pods)  # A container that has restarted has a second log.
    with ExitStack() as stack:
        logs = [stack.enter_context(path.open()) for path in paths]
        yield
        for text in (log.read() for log in logs):
            assert " draining\n" in text
            assert text.endswith(" stopped\n")
            assert "unexpected error" not in text


def test_the_workers_accept_no_connection(tenant):
    for worker in tenant.workers:
        assert worker.accepts(10250)
        with pytest.raises(TimeoutError):
            tenant.hosting.host("w1").connect(worker.ip, 10250, timeout=1)


def test_logs_exec_port_forward_and_a_webhook_work_from_both_replicas(tenant, kind):
    hosted.assert_everything_works(tenant)


def test_every_agent_is_linked_to_each_replica_as_what_it_is(tenant, kind):
    is_relay = kind == "Deployment"
    for replica in tenant.replicas():
        tables = hosted.tunnel_status(tenant, replica)["tables"]
        states = {row["node"]: row["state"] for row in tables["nodes"]}
        assert states == dict.fromkeys(WORKERS, "by relay" if is_relay else "linked")
        relays = {row["relay"] for row in tables["relays"]}
        assert relays == (set(hosted.agent_pods(tenant)) if is_relay else set())
    if is_relay:
        assert set(tenant.proxy.asked) == {f"{TUNNEL_NAME}:443"}


def test_no_webhook_call_fails_while_the_agents_restart(tenant, kind):
    before = hosted.agent_pods(tenant)
    with draining(tenant.workers, "agent", before), hosted.no_webhook_call_fails(tenant):
        hosted.restart(tenant.api, hosted.agents_path(kind))
        hosted.await_agents(tenant, kind)
    assert before.keys().isdisjoint(hosted.agent_pods(tenant))


def test_no_webhook_call_fails_while_the_replicas_restart(tenant, kind):
    before = tenant.replicas()
    hosts = [tenant.hosting.host("w1")]
    with draining(hosts, "tunnel", before), hosted.no_webhook_call_fails(tenant):
        hosted.restart(tenant.hosting.api, REPLICAS)
        tenant.await_replicas()
    assert before.keys().isdisjoint(tenant.replicas())
    hosted.assert_everything_works(tenant)
