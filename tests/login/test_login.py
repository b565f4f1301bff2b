"""`kubegate login`, `logout` and the plugin's login, with a stand-in provider and a real gate."""

import json
import os
import pty
import shlex
import ssl
import subprocess
import sys
from contextlib import closing

import pytest

from cli.login import context as contexts
from cli.plugin import entry, flows
from cli.plugin.claims import claims_of
from demo.authority import Authority
from demo.store import StatusError
from kubegate.runtime.errors import SettingError
from tests.gate.rig import rig, status
from tests.login.laptop import finish
from tests.login.stand_in import CLIENT_ID, StandInProvider
from tests.support import REPOSITORY, eventually

# It follows the provider's redirect and talks on standard output, as browsers do.
BROWSER = """#!{python} -I
import ssl, sys, urllib.request
open({tabs!r}, "a").write("tab\\n")
print("Opening in existing browser session.", flush=True)
urllib.request.urlopen(sys.argv[1], context=ssl.create_default_context(cafile={ca!r})).read()
"""


@pytest.fixture(scope="module")
def running_provider(tmp_path_factory):
    with StandInProvider(Authority(tmp_path_factory.mktemp("provider"), "provider")) as provider:
        yield provider


@pytest.fixture
def provider(running_provider):
    running_provider.reset()
    return running_provider


@pytest.fixture
def tabs(laptop, provider, kubegate, monkeypatch):
    """Gives the laptop a browser and a terminal. Returns how many tabs have been opened."""
    record = laptop.home / "tabs"
    record.touch()
    script = BROWSER.format(python=sys.executable, tabs=str(record), ca=str(provider.ca))
    laptop.env["BROWSER"] = str(laptop.program("browser", script))
    monkeypatch.setenv("BROWSER", laptop.env["BROWSER"])
    monkeypatch.setattr(contexts, "has_terminal", lambda: True)
    return lambda: len(record.read_text().split())


@pytest.fixture
def plugin(laptop, provider, use_plugin, tabs):
    """That of a user who logs in, and has no credential besides."""
    laptop.write_kubeconfig({})
    use_plugin(*provider.flags)
    return entry.plugin_in(laptop.document()["users"][0]["user"])


def expire(laptop):
    for path in laptop.cache.glob("*.ticket"):
        path.unlink()


# The plugin


def test_ten_calls_at_once_open_one_tab_and_later_refresh_once(laptop, plugin, provider, tabs):
    def tokens_of(count):
        calls = [laptop.start_plugin(interactive=True) for _ in range(count)]
        return {json.loads(finish(call).stdout)["status"]["token"] for call in calls}

    (first,) = tokens_of(10)
    expire(laptop)
    (second,) = tokens_of(3)
    expire(laptop)
    assert len({first, second, plugin.ticket()}) == 3
    assert provider.grants == ["authorization_code", "refresh_token", "refresh_token"]
    assert tabs() == 1
    (asked,) = provider.authorizations
    assert (asked["scope"], asked["prompt"]) == ("openid offline_access groups", "consent")


def test_with_no_terminal_no_tab_opens_and_one_on_standard_error_is_enough(laptop, plugin, tabs):
    assert "run `kubegate login` in a terminal" in laptop.refusal()
    assert tabs() == 0
    screen, terminal = pty.openpty()
    with closing(os.fdopen(screen)), closing(os.fdopen(terminal)):
        assert laptop.credential(stderr=terminal)["token"]
        assert "prints secrets" in finish(laptop.start_plugin(stdout=terminal), 2).stderr
    assert tabs() == 1


def test_a_denied_login_is_not_asked_for_again_by_the_next_call(
    plugin, provider, tabs, monkeypatch
):
    monkeypatch.setattr("cli.plugin.login.FAILURE_MEMORY_SECONDS", 3600)
    provider.redirect = {"code": None, "error": "access_denied", "error_description": "no\x1b[2J"}
    for _ in range(3):
        with pytest.raises(SettingError, match=r"refuses: access_denied \(no\?\[2J\)"):
            plugin.ticket(interactive=True)
    assert tabs() == 1


def test_an_outage_keeps_the_login_and_a_withdrawn_one_asks_again(laptop, plugin, provider, tabs):
    plugin.ticket(interactive=True)
    for answer in ((503, b"down"), (200, b"<html>"), (400, {"error": "temporarily_unavailable"})):
        expire(laptop)
        provider.answers = [answer]
        with pytest.raises(SettingError, match=r"answers 503|does not answer as|temporarily"):
            plugin.ticket(interactive=True)
    assert plugin.ticket()
    assert tabs() == 1
    expire(laptop)
    provider.refresh_tokens.clear()
    with pytest.raises(SettingError, match="you are not logged in"):
        plugin.ticket()
    assert plugin.ticket(interactive=True)
    assert tabs() == 2


def test_over_ssh_it_is_a_device_code(plugin, provider, tabs, monkeypatch, capsys):
    monkeypatch.delenv("BROWSER")
    monkeypatch.setenv("SSH_CONNECTION", "192.0.2.1 1 192.0.2.2 22")
    pauses = []
    monkeypatch.setattr(flows.time, "sleep", pauses.append)
    provider.answers = [(400, {"error": each}) for each in ("authorization_pending", "slow_down")]
    assert claims_of(plugin.ticket(interactive=True))["sub"] == "alice"
    assert f"{provider.url}/device on any device, and enter WDJB-MJHT" in capsys.readouterr().err
    assert (provider.grants, tabs()) == (["device_code"], 0)
    assert [pause for pause in pauses if pause >= 1] == [1, 1, 6]


@pytest.mark.parametrize(
    ("environment", "platform", "expected"),
    [
        ({}, "linux", False),
        ({"WAYLAND_DISPLAY": "wayland-0"}, "linux", True),
        ({"DISPLAY": "localhost:10", "SSH_TTY": "/dev/pts/1"}, "linux", False),
        ({"BROWSER": "editor-helper", "SSH_CONNECTION": "a"}, "linux", True),
        ({}, "darwin", True),
        ({"SSH_CONNECTION": "a"}, "win32", False),
    ],
)
def test_where_a_browser_would_appear(environment, platform, expected):
    assert flows.has_browser(environment, platform) == expected


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("metadata", {"issuer": "https://other.test"}, "calls itself https://other.test"),
        ("metadata", {"authorization_endpoint": "file:///a"}, "names no https address"),
        ("metadata", {"padding": "x" * 2_000_000}, "does not answer as an OpenID Connect"),
        ("redirect", {"iss": "https://other.test"}, "came back from another provider"),
        ("claims", {"nonce": "other"}, "belongs to another login"),
        ("claims", {"aud": "other"}, "for another client"),
    ],
)
def test_a_wrong_answer_gives_no_ticket(laptop, plugin, provider, part, change, cause):
    setattr(provider, part, change)
    with pytest.raises(SettingError, match=cause):
        plugin.ticket(interactive=True)
    assert not [*laptop.cache.glob("*.ticket"), *laptop.cache.glob("*.login")]


def test_a_return_with_the_wrong_state_is_ignored(plugin, provider, monkeypatch):
    monkeypatch.setattr(flows, "LOGIN_TIMEOUT_SECONDS", 0.1)
    provider.redirect = {"state": "other"}
    monkeypatch.setattr(
        flows, "open_in_browser", lambda url: subprocess.run(["browser", url], stderr=-3)
    )
    with pytest.raises(SettingError, match="nobody finished the login"):
        plugin.ticket(interactive=True)
    assert (len(provider.authorizations), provider.grants) == (1, [])


def test_a_private_ca_must_be_named(laptop, provider, use_plugin):
    laptop.write_kubeconfig({})
    use_plugin(*provider.flags[:2])
    assert "name a private CA with --issuer-ca-file" in laptop.refusal(interactive=True)


def test_without_the_extra_a_login_says_so_and_the_rest_works(laptop, plugin):
    (laptop.home / "sitecustomize.py").write_text("import sys; sys.modules['requests'] = None")
    without = {"PYTHONPATH": str(laptop.home)}
    assert "pip install 'kubegate[login]'" in laptop.refusal(env=without)
    laptop.run("kubegate", "login", "--help", env=without)


def test_no_daemon_loads_the_extra():
    script = (
        "import sys, cli.gate, cli.tunnel, cli.agent, cli.proxy, cli.repoint, cli.lockdown;"
        "print(*{name.split('.')[0] for name in sys.modules})"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "gevent" in loaded
    assert not loaded & {"authlib", "requests", "filelock"}


def test_logout_withdraws_the_login_and_leaves_no_token(laptop, plugin, provider, kubegate):
    for flags in ([], ["--all"]):
        laptop.credential(interactive=True)
        assert kubegate("logout", *flags).out == "Logged out.\n"
        assert not provider.refresh_tokens
        assert {path.suffix for path in laptop.cache.iterdir()} == {".lock"}
        assert kubegate("logout", *flags).out == "You were not logged in.\n"


def test_logout_forgets_a_login_that_the_provider_cannot_withdraw(plugin, provider, kubegate):
    plugin.ticket(interactive=True)
    provider.metadata = {"revocation_endpoint": None}
    assert "has not withdrawn the refresh token" in kubegate("logout").err
    with pytest.raises(SettingError, match="you are not logged in"):
        plugin.ticket()


# The first day


@pytest.fixture(scope="module")
def gate(running_provider):
    """It trusts the provider for developers. `line` is what its operator hands out."""
    provider = running_provider
    with rig() as gate:
        stack, operator = gate.stack, f"--kubeconfig={gate.stack.kubeconfig}"
        trust = (provider.url, f"--audience={CLIENT_ID}", "--claim=sub=alice")
        stack.kubegate("ticket", "trust-issuer", *trust, f"--ca-file={provider.ca}", operator)
        token = provider.signer.sign(provider.url, 3600, aud=CLIENT_ID)
        eventually(lambda: status(gate.holder(token)) == 200, "the gate to know the issuer")
        gate.outside_address = str(stack.balancer.address_for("203.0.113.7"))
        line = stack.kubegate("login", gate.outside_address, "--print-command", operator)
        gate.line = shlex.split(line)[1:]
        # kube-apiserver ignores a certificate that it cannot verify. The stand-in must not ask.
        gate.api.context.verify_mode = ssl.CERT_NONE
        yield gate


def test_the_operators_line_is_all_that_a_newcomer_needs(laptop, gate, provider, kubegate, tabs):
    assert "Logged in as 'alice'" in kubegate(*gate.line, "--name=prod").out
    assert laptop.document()["current-context"] == "prod"
    assert laptop.kubeconfig.stat().st_mode & 0o777 == 0o600
    assert laptop.credential()["token"] not in laptop.kubeconfig.read_text()
    assert "alice" in kubegate("ticket", "inspect").out

    written = laptop.kubeconfig.read_text()
    kubegate(*gate.line, "--name=prod")
    kubegate("login")
    assert (laptop.kubeconfig.read_text(), tabs()) == (written, 1)
    kubegate("login", "--force")
    assert provider.authorizations[-1]["prompt"] == "login consent"


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_a_login_needs_nothing_that_only_linux_has(laptop, gate, provider, tabs, system):
    laptop.env |= {"PYTHONPATH": str(REPOSITORY / "tests/laptop/hooks"), "PRETEND_TO_BE": system}
    screen, terminal = pty.openpty()
    with closing(os.fdopen(screen)), closing(os.fdopen(terminal)):
        laptop.run("kubegate", *gate.line, stdin=terminal)
    assert laptop.credential()["token"]
    laptop.run("kubegate", "logout")
    assert (tabs(), provider.refresh_tokens) == (1, set())


def test_another_cluster_gets_no_token(laptop, gate, provider, kubegate, tabs):
    line = [f"sha256:{'0' * 64}" if word.startswith("sha256:") else word for word in gate.line]
    assert "does not match --ca-cert-hash" in kubegate(*line, code=1).err
    assert (tabs(), laptop.kubeconfig.exists()) == (0, False)


def test_a_refusal_says_whose_it_is_and_writes_nothing(laptop, gate, provider, kubegate, tabs):
    provider.claims = {"sub": "guest"}
    assert "you are logged in, but the gate refuses" in kubegate(*gate.line, code=1).err
    provider.claims = {}
    gate.api.before_request = refuse_reviews
    try:
        assert "the API server does not take this provider's" in kubegate(*gate.line, code=1).err
    finally:
        gate.api.before_request = lambda target: None
    assert not laptop.kubeconfig.exists()


def refuse_reviews(target):
    if "selfsubjectreviews" in target:
        raise StatusError(401, "Unauthorized", "Unauthorized")


def test_an_entry_of_the_same_name_is_never_replaced(laptop, gate, kubegate, tabs):
    laptop.write_kubeconfig({"token": "precious"})
    before = laptop.document()
    for name in ("prod", "me"):
        assert "choose a --name" in kubegate(*gate.line, f"--name={name}", code=2).err
    kubegate(*gate.line)
    after = laptop.document()
    assert all(after[kind][:1] == before[kind] for kind in ("clusters", "users", "contexts"))


def test_a_line_that_lacks_a_part_says_which(laptop, gate, kubegate, tabs):
    assert "`kubegate login --print-command`" in kubegate("login", code=2).err
    for flag in ("--ca-cert-hash", "--issuer", "--client-id"):
        at = gate.line.index(flag)
        assert flag in kubegate(*gate.line[:at], *gate.line[at + 2 :], code=2).err
    assert "cut short" in kubegate(*gate.line[:-1], gate.line[-1][:-41], code=2).err
    assert tabs() == 0
