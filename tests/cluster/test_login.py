"""Stock kubectl and k9s behind the plugin, with oidc-provider, Chromium and two enforcing gates.

The API servers trust the same provider. `make test-login` runs this.
"""

import json
import os
import re
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest

from cli.plugin.claims import claims_of, expiry
from demo.authority import Authority
from gateway.tickets.client_key import generate_client_key
from tests.lab import deploy, tools, wait_for
from tests.lab.control_plane import ADMIN_CONF
from tests.login import browser
from tests.login.laptop import Laptop
from tests.oidc.provider import Signer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PROGRAMS = tools.CACHE / "login"
ISSUER = "https://lb:4443"
# Short enough to wait out, and long enough for a renewal on a busy machine.
TOKEN_SECONDS = 40
SESSION_SECONDS = 60
TICKS = "n=0; while true; do n=$((n+1)); echo tick $n; sleep 1; done"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    assert (PROGRAMS / "bin/k9s").exists(), "run tests/login/setup"
    authority = Authority(tmp_path_factory.mktemp("provider"), "provider")
    identity = authority.issue("provider", "provider", serves=["lb"])
    trust = {"issuer-url": ISSUER, "client-id": "kubernetes", "ca-file": authority.cert}
    trust |= {"username-claim": "email", "groups-claim": "groups"}
    flags = {"kube-apiserver": [f"--oidc-{flag}={value}" for flag, value in trust.items()]}
    with deploy(["gate"], control_planes=2, workers=1, extra_args=flags) as lab:
        script, lb = Path(browser.__file__).with_name("provider.mjs"), lab.cluster.host("lb")
        arguments = (PROGRAMS / "node_modules", ISSUER, identity.cert, identity.key, TOKEN_SECONDS)
        lb.spawn([PROGRAMS / "bin/node", script, *map(str, arguments)], name="provider")
        lb.await_daemon("provider", lambda: lb.accepts(4443))
        rule = (
            "--audience=kubernetes",
            "--claim=groups=developers",
            f"--session={SESSION_SECONDS}s",
        )
        operate(lab, "ticket", "trust-issuer", ISSUER, *rule, f"--ca-file={authority.cert}")
        lab.kubectl(
            "create",
            "clusterrolebinding",
            "dev",
            "--clusterrole=cluster-admin",
            "--group=developers",
        )
        lab.cluster.run_pod("ticker", script=TICKS)
        for cp in lab.cluster.cp_names:
            wait_for("the API server's keys", lambda cp=cp: _trusts_provider(lab, cp), 120)
        lab.line = shlex.split(
            lab.kubegate("login", "--print-command", f"--kubeconfig={lab.kubeconfig}")
        )
        yield lab


def _trusts_provider(lab, cp):
    """It started before the provider. Once it has the keys, it finds a stranger's token forged."""
    stranger = f"--token={Signer('RS256').sign(ISSUER, aud='kubernetes')}"
    server = ("--server=https://127.0.0.1:6443", f"--certificate-authority={lab.cluster.ca.cert}")
    host = lab.cluster.host(cp)
    host.run(
        ["kubectl", "--kubeconfig=/dev/null", *server, stranger, "get", "--raw=/api"], check=False
    )
    return "failed to verify signature" in host.read_log("kube-apiserver")


def operate(lab, *arguments):
    return lab.kubegate(*arguments, f"--kubeconfig={ADMIN_CONF}", on="cp1")


class Developer:
    """Someone outside, whose browser logs in under their name."""

    def __init__(self, lab, name):
        self.name, self.host = name, lab.cluster.host("client")
        self.laptop = Laptop(lab.cluster.dir / name, tools.environment())
        self.pages = self.laptop.home / "pages"
        self.pages.touch()
        self.browse = [sys.executable, browser.__file__, name]
        opener = f'echo opened >> {self.pages}; {shlex.join(self.browse)} "$1" >> {self.pages} 2>&1'
        self.env = self.laptop.env | {"BROWSER": str(self.laptop.program("browser", opener))}
        self.env["XDG_CACHE_HOME"] = str(self.laptop.cache.parent)

    def run(self, *command, **options):
        return self.host.run(list(map(str, command)), env=self.env, timeout=200, **options)

    def in_terminal(self, line, **options):
        return self.run("script", "-qec", line, "/dev/null", **options).stdout

    def spawn(self, name, *command):
        """Start it, and return a function that gives its output so far."""
        name = f"{self.name}-{name}"
        self.host.spawn(list(map(str, command)), name=name, env=self.env)
        return Running(self.host, name)

    def tabs(self):
        return self.pages.read_text().split().count("opened")

    def token(self):
        (path,) = self.laptop.cache.glob("*.ticket")
        return json.loads(path.read_text())["ticket"]


class Running:
    def __init__(self, host, name):
        self.process, self.output = host.processes[name], lambda: host.read_log(name)

    def wait_to_show(self, text):
        wait_for(f"{text!r} in the output", lambda: text in self.output(), 120)


def sessions_of(developer):
    """A watch, followed logs and an exec by each protocol. None of them makes a second request."""
    shell = ("exec", "ticker", "--", "sh", "-c", TICKS)
    spdy = ("env", "KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false")
    sessions = {
        "watch": developer.spawn("watch", "kubectl", "get", "configmaps", "--watch"),
        "logs": developer.spawn("logs", "kubectl", "logs", "--follow", "ticker"),
        "exec": developer.spawn("exec", "kubectl", *shell),
        "spdy": developer.spawn("spdy", *spdy, "kubectl", *shell),
    }
    for name, session in sessions.items():
        session.wait_to_show("kube-root-ca.crt" if name == "watch" else "tick 1")
    return sessions


def k9s_of(developer):
    line = f"stty cols 160 rows 40; TERM=xterm exec {PROGRAMS}/bin/k9s --splashless -c configmaps"
    settings = developer.laptop.home / ".config/k9s/config.yaml"
    settings.parent.mkdir(parents=True)
    settings.write_text("k9s: {skipLatestRevCheck: true}\n")
    k9s = developer.spawn("k9s", "sh", "-c", 'sleep 900 | script -qfec "$0" /dev/null', line)
    k9s.wait_to_show("kube-root-ca.crt")
    return k9s


def assert_all_go_on(lab, sessions, k9s, marker):
    lab.kubectl("create", "configmap", marker)
    for name, session in sessions.items():
        seen = len(session.output())
        if name == "watch":
            session.wait_to_show(marker)
        else:
            wait_for(f"more from {name}", lambda s=session, n=seen: len(s.output()) > n)
        assert session.process.poll() is None, session.output()
    ticks = re.findall(r"tick (\d+)", sessions["exec"].output())
    assert ticks == [str(number + 1) for number in range(len(ticks))]
    k9s.wait_to_show(marker)
    for running in (*sessions.values(), k9s):
        os.killpg(running.process.pid, signal.SIGKILL)


def wait_until(moment):
    time.sleep(max(0, moment - time.time()))


def provider_log(lab):
    return lab.cluster.host("lb").read_log("provider")


def test_a_first_day_from_one_line_to_logout(lab):
    alice = Developer(lab, "alice")
    said = alice.in_terminal(shlex.join(lab.line))
    assert "Logged in as 'alice@example.com'" in said
    assert "ticker" in alice.run("kubectl", "get", "pods").stdout
    assert "developers" in alice.run("kubectl", "auth", "whoami").stdout
    assert "ticker" in alice.run("kubegate", "run", "--", "kubectl", "get", "pods").stdout
    assert ISSUER in alice.run("kubegate", "ticket", "list").stdout
    wait_for(
        "the browser's last page", lambda: "KubeGate has your login" in alice.pages.read_text()
    )
    first = alice.token()
    assert "auth_time" in claims_of(first)

    sessions, k9s = sessions_of(alice), k9s_of(alice)
    wait_until(time.time() + SESSION_SECONDS + 5)
    assert_all_go_on(lab, sessions, k9s, "zzqj")
    assert expiry(first) < time.time() < expiry(alice.token())
    assert provider_log(lab).count("granted refresh_token") >= 2
    assert "refused" not in provider_log(lab)
    assert alice.tabs() == 1

    assert alice.run("kubegate", "logout").stdout == "Logged out.\n"
    assert "revoked" in provider_log(lab)
    refused = alice.run("kubectl", "get", "pods", check=False)
    assert "run `kubegate login` in a terminal" in refused.stderr
    assert alice.tabs() == 1


def test_ten_kubectl_calls_open_one_tab_and_a_revocation_needs_a_new_login(lab):
    bob = Developer(lab, "bob")
    bob.in_terminal(shlex.join(lab.line))
    bob.run("kubegate", "logout")
    ten = "for n in $(seq 10); do kubectl get pods --no-headers & done; wait"
    said = bob.in_terminal(ten)
    assert said.count("ticker") == 10, said
    assert bob.tabs() == 2

    operate(lab, "ticket", "revoke", f"--subject={ISSUER}#bob")
    wait_for("refusal", lambda: "revoked" in bob.run("kubectl", "get", "pods", check=False).stderr)
    wait_until(time.time() + 2)  # Times in a token are whole seconds.
    bob.in_terminal("kubegate login --force")
    assert "ticker" in bob.run("kubectl", "get", "pods").stdout


@pytest.mark.parametrize(
    ("name", "code", "said"), [("carol", 0, "Logged in"), ("guest", 1, "gate refuses")]
)
def test_a_device_code_over_ssh(lab, name, code, said):
    user = Developer(lab, name)
    user.env |= {"BROWSER": "", "SSH_CONNECTION": "192.0.2.1 50000 192.0.2.2 22"}
    login = user.spawn("login", *lab.line)
    asked = wait_for("code", lambda: re.search(r"go to (\S+) .* enter (\S+)\n", login.output()))
    assert "Sign-in Success" in user.run(*user.browse, *asked.groups()).stdout
    assert login.process.wait(120) == code, login.output()
    assert said in login.output()
    assert "auth_time" in claims_of(user.token())
    assert ("ticker" in user.run("kubectl", "get", "pods", check=False).stdout) == (code == 0)


def test_a_ticket_that_is_renewed_in_time_ends_no_session_and_one_that_is_not_does(lab):
    def user_with(name, credential, *flags):
        user = Developer(lab, name)
        user.laptop.write_kubeconfig(credential, lab.cluster.lb_url, lab.cluster.ca.cert)
        user.run("kubegate", "ticket", "kubeconfig", "--plugin", "--in-place", *flags)
        return user

    admin, key = lab.cluster.admin, lab.cluster.dir / "client.key"
    certificate = {"client-certificate": str(admin.cert), "client-key": str(admin.key)}
    lab.kubectl(
        "create",
        "clusterrolebinding",
        "sa",
        "--clusterrole=cluster-admin",
        "--serviceaccount=default:default",
    )
    token = {"token": lab.kubectl("create", "token", "default").stdout.strip()}
    key.write_bytes(generate_client_key())
    issue = f"kubegate ticket issue --key={lab.ticket_key} --ttl={TOKEN_SECONDS + 20}s"
    files = {name: lab.cluster.dir / f"{name}.ticket" for name in ("renewed", "lapsed")}
    renewed = user_with("renewed", certificate, f"--ticket-file={files['renewed']}")
    lapsed = user_with("lapsed", certificate, f"--ticket-file={files['lapsed']}")
    minted = user_with(
        "minted",
        token,
        f"--ticket-command={issue} --subject=minted --client-key={key}",
        f"--ticket-client-key={key}",
    )

    def write(name, *flags):
        bound = (f"--subject={name}", f"--client-key={admin.cert}")
        files[name].write_text(renewed.run(*issue.split(), *bound, *flags).stdout)
        return files[name].read_text().strip()

    write("lapsed")
    unrenewed = lapsed.spawn("watch", "kubectl", "get", "configmaps", "--watch")
    unrenewed.wait_to_show("kube-root-ca.crt")
    write("renewed")
    sessions, k9s = sessions_of(renewed), k9s_of(renewed)
    write("renewed", "--ttl=1h")
    watch = minted.spawn("watch", "kubectl", "get", "configmaps", "--watch")
    watch.wait_to_show("kube-root-ca.crt")
    wait_until(expiry(minted.token()) + 5)

    assert_all_go_on(lab, sessions, k9s, "qqzx")
    watch.wait_to_show("qqzx")
    assert unrenewed.process.poll() is not None
    assert "ticket expired" in lapsed.run("kubectl", "get", "pods", check=False).stderr
