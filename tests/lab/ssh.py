"""OpenSSH on lab hosts, for a user who becomes root with sudo."""

import subprocess
from pathlib import Path

from tests.lab import packages, tools
from tests.lab.hosts import Host, LabError

USER, PORT = "deployer", 22

_PROGRAMS = tools.CACHE / "ssh"
_INSTALL = f"""
tar -C {_PROGRAMS} -c usr etc/pam.d/sudo | tar -C / -x --keep-directory-symlink
id sshd || useradd --system sshd
useradd --create-home --home-dir /var/lib/{USER} --password '*' {USER}
mkdir -p /run/sshd
"""
_SERVER_CONFIG = """\
HostKey /etc/ssh/lab_host_key
AuthorizedKeysFile /etc/ssh/lab_authorized_keys
PasswordAuthentication no
PermitRootLogin no
Subsystem sftp internal-sftp
"""


class SshKeys:
    """The user's key and one host key for all hosts, with a client's config file that uses them."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.user, self.host, self.client_config = (folder / n for n in ("user", "host", "config"))
        for key in (self.user, self.host):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (known := folder / "known_hosts").write_text(f"* {_public(self.host)}")
        self.client_config.write_text(
            f"User {USER}\nIdentityFile {self.user}\nIdentitiesOnly yes\n"
            f"UserKnownHostsFile {known}\nBatchMode yes\n"
        )


def start_sshd(host: Host, keys: SshKeys) -> None:
    """Install sshd and sudo on a host that `packages.make_installable` has prepared."""
    if not _PROGRAMS.exists():
        raise LabError("the lab has no sshd; run KUBE_LAB_SSH=1 tests/lab/setup")
    if packages.shares_programs(host):
        raise LabError(f"{host.name} shares its programs with this machine")
    host.run(["sh", "-ec", _INSTALL])
    path = packages.without_checkout()["PATH"]
    sudoers = f'Defaults !fqdn, secure_path="{path}"\n{USER} ALL=(ALL) NOPASSWD: ALL\n'
    host.write("/etc/sudoers", sudoers, 0o440)
    host.write("/etc/ssh/lab_host_key", keys.host.read_bytes(), 0o600)
    host.write("/etc/ssh/lab_authorized_keys", _public(keys.user))
    config = host.write("/etc/ssh/lab_config", _SERVER_CONFIG)
    host.spawn(["/usr/sbin/sshd", "-D", "-e", "-p", str(PORT), "-f", config])
    host.await_daemon("sshd", lambda: host.accepts(PORT))


def _public(key: Path) -> str:
    return key.with_suffix(".pub").read_text()
