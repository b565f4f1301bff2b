"""Ansible's connection to a host of the lab."""

import os
import shlex
import subprocess
from pathlib import Path

from ansible.errors import AnsibleConnectionFailure, AnsibleError
from ansible.plugins.connection import ConnectionBase

DOCUMENTATION = """
name: lab
short_description: Run tasks in the namespaces of a lab host
description: Enters the namespaces of the host's init with nsenter.
extends_documentation_fragment: [connection_pipelining]
options:
  pid:
    description: The host's init. Without one the host is unreachable.
    type: int
    vars: [{name: lab_pid}]
  path:
    description: PATH on the host.
    vars: [{name: lab_path}]
"""

# A task counts against its host's share of the CPU, as the lab's own commands do.
_JOIN = "[ ! -d /run/systemd/system ] || echo 0 >/sys/fs/cgroup/cpu/cgroup.procs\n"


class Connection(ConnectionBase):
    transport = "lab"
    has_pipelining = True

    def _connect(self):
        pid = self.get_option("pid")
        if not pid:
            raise AnsibleConnectionFailure("the host is down")
        if os.stat(f"/proc/{pid}/root/usr").st_dev == os.stat("/usr").st_dev:
            raise AnsibleError("the host shares /usr with this machine")
        self._connected = True
        return self

    def exec_command(self, cmd, in_data=None, sudoable=True):
        self._connect()
        result = subprocess.run(
            ["nsenter", "--all", f"--target={self.get_option('pid')}", "sh", "-c", _JOIN + cmd],
            input=in_data or b"",
            capture_output=True,
            env={"PATH": self.get_option("path"), "HOME": "/run", "LANG": "C.UTF-8"},
        )
        return result.returncode, result.stdout, result.stderr

    def put_file(self, in_path, out_path):
        self._transfer(f"cat >{shlex.quote(out_path)}", Path(in_path).read_bytes())

    def fetch_file(self, in_path, out_path):
        Path(out_path).write_bytes(self._transfer(f"cat {shlex.quote(in_path)}"))

    def _transfer(self, command, content=None):
        code, stdout, stderr = self.exec_command(command, content)
        if code:
            raise AnsibleError(f"`{command}` failed: {stderr.decode()}")
        return stdout

    def close(self):
        self._connected = False
