"""A person's commands, with only what macOS or Windows has. Neither system itself is run here.

tests/login does the same for `login` and `logout`.
"""

import json
import os
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from cli.main import LINUX_ONLY, SUMMARIES
from demo.stack import Stack
from tests.login.laptop import finish
from tests.run import client
from tests.run.scene import Outsider
from tests.support import eventually

HOOKS = Path(__file__).with_name("hooks")


@pytest.fixture(scope="module")
def stack():
    with Stack(control_planes=1, workers=0, parts=["gate", "tunnel", "agent"]) as stack:
        yield stack


@pytest.fixture(params=["darwin", "win32"])
def laptop(request, tmp_path, stack):
    laptop = Outsider(tmp_path / "home", stack)
    laptop.env |= {"PYTHONPATH": str(HOOKS), "PRETEND_TO_BE": request.param}
    return laptop


def test_the_names_are_really_gone(laptop):
    for used in ("socket.TCP_KEEPIDLE", "os.splice", "open('/proc/self/status')"):
        laptop_python = laptop.start(sys.executable, "-c", f"import os, socket; {used}")
        assert f"on {laptop.env['PRETEND_TO_BE']}" in laptop_python.communicate()[1]
    assert "needs Linux" in laptop.run("kubegate", "gate", code=2).stderr


def test_every_command_loads(laptop):
    """The others too, since a config file's keys are looked for in all of them."""
    (config := laptop.home / "config.yaml").write_text("no-such-key: 1")
    error = laptop.run("kubegate", "ticket", "list", "--config", config, code=2).stderr
    assert "no-such-key" in error
    assert {"ticket", "login", "run", "credential", "status", "ui"} <= SUMMARIES.keys() - LINUX_ONLY


def test_from_a_new_key_to_the_cluster(laptop, stack):
    def kubegate(*arguments):
        return laptop.run("kubegate", *arguments).stdout

    kubegate("ticket", "keygen", "signing.key")
    key = stack.plan.ticket_key
    laptop.save_ticket(kubegate("ticket", "issue", "--key", key, "--subject=ann"))
    kubegate("ticket", "kubeconfig", "--plugin", "--ticket-file=ticket", "--in-place")
    assert "Trusted key" in kubegate("ticket", "trust", "signing.key.pub")  # It runs the plugin.
    assert laptop.server_name() == "cp1"
    assert not list(laptop.temporary.iterdir())
    admin = stack.control_planes[0].gate.admin
    (gate,) = json.loads(kubegate("status", "--json", "--timeout=60s", "--admin", admin))
    assert gate["ready"]


def test_run_carries_bulk_both_ways_by_a_link_and_by_a_plain_connection(laptop, stack):
    path, text = "/api/v1/namespaces/default/configmaps", os.urandom(2 << 20).hex()
    laptop.use_ticket(stack.ticket())
    for number, bare in enumerate((False, True)):
        if bare:
            laptop.use_server(stack.control_planes[0].api.address)
        name = f"{laptop.env['PRETEND_TO_BE']}-{number}"
        body = {"kind": "ConfigMap", "metadata": {"name": name}, "data": {"text": text}}
        with laptop.forwarding() as kubeconfig:
            for _ in range(3):  # Later connections get the descriptors of earlier ones.
                client.connect(kubeconfig).close()
            http = client.connect(kubeconfig)
            client.call(http, path, "POST", body)
            assert client.call(http, f"{path}/{name}")["data"]["text"] == text
            http.close()
        assert "ERROR" not in laptop.said


def test_the_cluster_view_as_text_and_as_a_page(laptop, stack):
    laptop.use_ticket(stack.ticket())
    reading = laptop.start("kubegate", "status", "--cluster", "--json", "--timeout=60s")
    assert [node["name"] for node in json.loads(reading.communicate()[0])["nodes"]] == ["cp1"]

    ui = laptop.start("kubegate", "ui", "--no-browser", "--timeout=60s")
    try:
        url = urlsplit(ui.stdout.readline().strip())

        def page():
            with closing(HTTPConnection(url.netloc, timeout=60)) as http:
                http.request("GET", f"{url.path}status")
                return http.getresponse().read().decode()

        eventually(lambda: "cp1" in page())
    finally:
        ui.terminate()
        finish(ui)
