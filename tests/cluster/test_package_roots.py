"""The tarball, the .deb and the .rpm where there is no Python, compiler or network."""

import json

import pytest
import yaml

from cli.setup import units
from demo.api_server import ApiServer
from demo.store import Store
from kubegate import __version__
from kubegate.runtime.unit_names import service_name
from kubegate.wire.address import HostPort
from tests.lab import Network, roots
from tests.packaging.builds import NEXT_VERSION, ONLY_IN_THIS_VERSION, built

pytestmark = pytest.mark.timeout(900)

# The rpm's dependencies are on packages that Debian's rpm database does not hold.
INSTALL = {"deb": "dpkg -i", "rpm": "rpm -U --nodeps"}
VERIFY = {"deb": "dpkg --verify kubegate", "rpm": "rpm -V --nodeps kubegate"}
REMOVE = {"deb": "dpkg -r kubegate", "rpm": "rpm -e kubegate"}
ZSH_FOLDER = {"deb": "vendor-completions", "rpm": "site-functions"}
GATE_UNIT = f"{units.FOLDER}/{service_name('gate')}"
LISTING = "test ! -e /opt/kubegate; find /etc /usr -name '*kubegate*'"  # dpkg drops an empty /opt.


@pytest.fixture
def host():
    with Network() as network:
        yield network.add_host("node")


@pytest.fixture
def debian(host):
    root = roots.Root(host, roots.debian())
    assert root.sh("find /usr/bin -name 'python*' -o -name cc -o -name gcc").stdout == ""
    return root


def unpack(root):
    root.sh(f"mkdir -p /srv/here; tar xzf {root.add(built('tar'))} -C /srv/here")
    return "/srv/here/*/bin/kubegate"


@pytest.mark.parametrize("source", [roots.debian, roots.oldest_glibc])
def test_the_tarball_runs_the_demo_on_a_read_only_root(host, source):
    root = roots.Root(host, source())
    kubegate = unpack(root)
    root.make_read_only()
    assert root.sh("touch /srv/here/file", check=False).returncode
    assert "All 8 steps passed" in root.sh(f"{kubegate} demo").stdout


@pytest.mark.parametrize(
    "bundle",
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"],
)
def test_the_hosts_ca_roots_are_trusted(host, debian, authority, bundle):
    address, operator = HostPort("127.0.0.1", 6443), authority.admin()
    config = yaml.safe_load(
        authority.kubeconfig("bare", operator, f"https://{address}").read_text()
    )
    del config["clusters"][0]["cluster"]["certificate-authority-data"]
    files = {"client-certificate": operator.cert, "client-key": operator.key}
    config["users"][0]["user"] = {key: debian.add(file) for key, file in files.items()}
    debian.path("/tmp/kubeconfig").write_text(json.dumps(config))
    admit = f"{unpack(debian)} admit 10.77.0.9 --kubeconfig /tmp/kubeconfig"

    identity = authority.api_server("node", address.host)
    with host.network(), ApiServer(address, authority, identity, Store()):
        assert "certificate" in debian.sh(admit, check=False).stderr
        debian.sh(f"rm /etc/ssl/certs/ca-certificates.crt; mkdir -p $(dirname {bundle})")
        debian.path(bundle).write_bytes(authority.cert.read_bytes())
        debian.sh(admit)


@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_a_package_installs_upgrades_and_leaves_nothing(debian, kind):
    debian.sh(f"{INSTALL[kind]} {debian.add(built(kind))}")
    assert debian.sh("kubegate --version").stdout == f"kubegate {__version__}\n"
    assert "All 8 steps passed" in debian.sh("kubegate demo").stdout
    assert debian.sh("find /etc -name '*kubegate*'").stdout == ""
    assert debian.sh(VERIFY[kind]).stdout == ""

    complete = "COMP_WORDS=(kubegate doc) COMP_CWORD=1; _kubegate_completion kubegate"
    script = f". /usr/share/bash-completion/completions/kubegate; {complete}; echo $COMPREPLY"
    assert debian.sh(f"bash -c '{script}'").stdout == "doctor\n"
    debian.sh(f"grep '^#compdef kubegate' /usr/share/zsh/{ZSH_FOLDER[kind]}/_kubegate")
    debian.sh("grep fish_complete /usr/share/fish/vendor_completions.d/kubegate.fish")

    debian.sh(f"{INSTALL[kind]} {debian.add(built(kind, NEXT_VERSION))}")
    assert debian.sh("kubegate --version").stdout == f"kubegate {NEXT_VERSION}\n"
    assert not debian.path(f"/opt/kubegate/{ONLY_IN_THIS_VERSION}").exists()

    debian.sh(REMOVE[kind])
    assert debian.sh(LISTING).stdout == ""


@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_removal_is_refused_while_a_unit_needs_the_package(debian, kind):
    debian.sh(f"{INSTALL[kind]} {debian.add(built(kind))}; mkdir -p {units.FOLDER}")
    for program in ("/opt/kubegate/bin/kubegate", "/usr/bin/kubegate", "/usr/local/bin/gone"):
        debian.path(GATE_UNIT).write_text(units.daemon("gate", program))
        result = debian.sh(REMOVE[kind], check=False)
        assert result.returncode != 0
        assert "still set up to run kubegate-gate." in result.stderr
        assert "kubegate setup control-plane --undo --apply" in result.stderr
        assert debian.sh(VERIFY[kind]).stdout == ""

    debian.sh(f"{INSTALL[kind]} {debian.add(built(kind, NEXT_VERSION))}")
    debian.sh(f"cp /bin/true /usr/local/bin/gone; {REMOVE[kind]}")
    assert debian.sh(LISTING).stdout == f"{GATE_UNIT}\n"
