from datetime import UTC, datetime, timedelta

import pytest

from cli.setup import identity
from cli.setup.identity import Signer
from demo.authority import Authority
from kubegate.cluster.identity import Credentials

NOW = datetime.now(UTC)


def signer_of(authority, *also_trusted):
    bundle = b"".join(each.cert.read_bytes() for each in (*also_trusted, authority))
    return Signer.parse(bundle, authority.key.read_bytes())


def test_the_daemons_can_read_what_is_issued(authority, tmp_path):
    kubeconfig = tmp_path / "kubegate.conf"
    kubeconfig.write_bytes(identity.issue(signer_of(authority), "n" * 80, NOW))
    subject = Credentials(kubeconfig).certificate().subject
    assert subject.rfc4514_string() == f"CN=kubegate:{'n' * 55},O=kubegate:control-planes"


@pytest.mark.parametrize(("days", "fresh"), [(-1, False), (0, True), (29, True), (31, False)])
def test_it_is_renewed_with_two_months_left(authority, days, fresh):
    signer = signer_of(authority)
    kubeconfig = identity.issue(signer, "cp1", NOW)
    assert identity.is_fresh(kubeconfig, signer, NOW + timedelta(days=days)) is fresh


def test_each_step_of_a_ca_rotation_renews_it(authority, tmp_path):
    successor = Authority(tmp_path / "successor")
    kubeconfig = identity.issue(signer_of(authority), "cp1", NOW)
    assert not identity.is_fresh(kubeconfig, signer_of(authority, successor), NOW)
    assert not identity.is_fresh(kubeconfig, signer_of(successor, authority), NOW)


@pytest.mark.parametrize("content", [b"", b"[", b"\xff", b"users: 1", b"clusters: [{cluster: {}}]"])
def test_a_damaged_file_is_renewed(authority, content):
    assert not identity.is_fresh(content, signer_of(authority), NOW)


def test_a_key_of_another_authority_is_refused(authority, tmp_path):
    with pytest.raises(ValueError, match="belongs to none"):
        Signer.parse(authority.cert.read_bytes(), Authority(tmp_path / "other").key.read_bytes())
