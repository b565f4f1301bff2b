"""`kubegate ui` as a process, on a laptop that lacks Linux's names."""

import re
import socket
import stat
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from demo.stack import Stack
from tests.admin.reading import section
from tests.login.laptop import Laptop, finish
from tests.support import REPOSITORY, eventually


@pytest.fixture(scope="module")
def stack():
    with Stack(control_planes=1, workers=0, parts=["tunnel", "agent"]) as stack:
        yield stack


@pytest.fixture
def laptop(stack, tmp_path):
    laptop = Laptop(tmp_path)
    laptop.env["KUBECONFIG"] = str(stack.kubeconfig)
    note = 'echo "$@" > "$HOME/opening" && mv "$HOME/opening" "$HOME/opened"'
    laptop.env["BROWSER"] = str(laptop.program("browser", note))
    return laptop


def get(url):
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=60)) as http:
        http.request("GET", parts.path)
        return http.getresponse().read().decode()


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_it_serves_the_cluster_on_loopback_and_shows_its_secret_to_no_other_user(laptop, system):
    pretend = {"PRETEND_TO_BE": system, "PYTHONPATH": str(REPOSITORY / "tests/laptop/hooks")}
    ui = laptop.start("kubegate", "ui", "--timeout=30s", env=pretend)
    try:
        url = ui.stdout.readline().strip()
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[0-9a-f]{32}/", url), ui.stderr.read()
        eventually(lambda: "<h1>All is well</h1>" in get(url), "the cluster's page")
        assert "cp1 linked" in section(get(f"{url}nodes/cp1/tunnel"), "table-nodes")
        listening = [c for c in psutil.Process(ui.pid).net_connections() if c.status == "LISTEN"]
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"]

        argument = eventually((laptop.home / "opened").read_text, "the browser")
        opened = Path(argument.strip().removeprefix("file://"))
        assert url in opened.read_text()
        assert stat.S_IMODE(opened.parent.stat().st_mode) == 0o700
    finally:
        ui.terminate()
    finish(ui)
    assert not opened.parent.exists()


def test_a_port_in_use_and_a_missing_kubeconfig_are_named(laptop):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refusal = laptop.run("kubegate", "ui", f"--port={port}", code=2).stderr
    assert f"cannot listen on --port {port}" in refusal
    assert "lost.yaml" in laptop.run("kubegate", "ui", "--kubeconfig=lost.yaml", code=2).stderr
