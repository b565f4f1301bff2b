"""The process that shows the gate a running client's next ticket."""

import base64
import json
import ssl

import psutil
import pytest

from cli.plugin.claims import last_use_time
from cli.plugin.renewing import LAST_FAILURE, Schedule
from demo.serving import RequestHandler, Server
from gateway.tickets.client_key import certificate_thumbprint
from gateway.tickets.renewal import CLIENT_KEY_HEADER, send_renewal
from kubegate.wire.address import HostPort
from tests.login.test_plugin import a_ticket
from tests.support import eventually, gone


def test_attempts_quicken_towards_the_expiry_and_go_on_slowly_after_it():
    schedule, moments = Schedule(due=940, expires_at=1000), []
    while schedule.due < 1100:
        moments.append(schedule.due)
        schedule.attempted(None, schedule.due)
    before = [moment for moment in moments if moment < 1000]
    assert before[-1] >= 999.5
    assert len(before) < 20
    assert len(moments) - len(before) == 4


@pytest.mark.parametrize(("first_at", "sends"), [(940, 2), (1010, 1)])
def test_a_renewal_is_repeated_and_then_the_next_one_awaited(first_at, sends):
    schedule, newer = Schedule(due=first_at, expires_at=1000), a_ticket(iat=900, exp=5000)
    for _ in range(sends):
        assert schedule.expires_at == 1000
        schedule.attempted(newer, last_at := schedule.due)
    assert last_at > last_use_time(a_ticket(iat=1, exp=1000))
    assert schedule == Schedule(due=4940, expires_at=5000)


def renewers(laptop):
    found = psutil.process_iter(["cmdline"])
    lines = {each.pid: " ".join(each.info["cmdline"] or ()) for each in found}
    return [pid for pid, line in lines.items() if "renewing" in line and str(laptop.home) in line]


def test_one_renewer_serves_a_client_for_as_long_as_that_runs(laptop, use_plugin, authority):
    shown, ticket_file, me = [], laptop.home / "ticket", authority.admin()

    def door(request):
        shown.append((request.headers["Proxy-Authorization"], request.headers[CLIENT_KEY_HEADER]))
        request.reply(202, b"")

    ticket_file.write_text(a_ticket(600, age=592))
    laptop.write_kubeconfig({"client-certificate": str(me.cert), "client-key": str(me.key)})
    use_plugin("--ticket-file", ticket_file)
    plugin = laptop.document()["users"][0]["user"]["exec"]
    context = authority.server_context(authority.api_server("cp1"))
    with Server(HostPort("127.0.0.1", 0), lambda sock: RequestHandler(sock, door), context) as gate:
        ca = base64.b64encode(authority.cert.read_bytes()).decode()
        cluster = {"server": f"https://{gate.address}", "certificate-authority-data": ca}
        variables = {each["name"]: each["value"] for each in plugin["env"]}
        variables["KUBERNETES_EXEC_INFO"] = json.dumps({"spec": {"cluster": cluster}})
        # Like client-go, the client reads each answer to its end, and may ask more than once.
        script = 'for n in 1 2 3; do "$@" | cat >/dev/null; done; echo asked; exec sleep 600'
        client = laptop.start("sh", "-c", script, "sh", "kubegate", *plugin["args"], env=variables)
        try:
            assert client.stdout.readline() == "asked\n"
            laptop.program(
                "swap", f'echo "$1" > {ticket_file}.new; mv {ticket_file}.new {ticket_file}'
            )
            laptop.run("swap", "damaged")
            eventually(lambda: "holds no ticket" in (laptop.cache / LAST_FAILURE).read_text())
            laptop.run("swap", newer := a_ticket())
            eventually(lambda: shown, "a renewal")
            assert shown[0] == (f"Bearer {newer}", certificate_thumbprint(me.certificate))
            # One that starts late shows for a moment, until it finds the lock taken.
            (renewer,) = eventually(
                lambda: len(found := renewers(laptop)) == 1 and found, "the other renewers to leave"
            )
        finally:
            client.kill()
            client.communicate()
    eventually(lambda: gone(renewer), "the renewer to end with its client")
    eventually(lambda: not list(laptop.cache.glob("renewer-*")), "the lock to be removed")


def test_a_cluster_that_names_no_ca_is_held_to_the_hosts_own(authority):
    context = authority.server_context(authority.api_server("cp1"))
    with (
        Server(HostPort("127.0.0.1", 0), lambda sock: None, context) as gate,
        pytest.raises(ssl.SSLCertVerificationError),
    ):
        send_renewal(gate.address.host, gate.address.port, b"", "ticket", "key")
