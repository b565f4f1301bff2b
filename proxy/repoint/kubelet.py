"""The two things that repoint does to a kubelet: rewrite its kubeconfig, and restart it."""

import os
import signal
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from gevent import subprocess

from kubegate.runtime.files import write_atomically
from kubegate.runtime.threads import DISK
from proxy.repoint.edit import EditError, ServerConfig, point_at

# systemd itself gives a unit 90 s to stop.
RESTART_TIMEOUT = 120.0
SHOWN_OUTPUT_BYTES = 500


class RestartError(Exception):
    """The restart command failed."""


def edited(data: bytes, cluster: str, target: ServerConfig) -> bytes:
    """The kubeconfig's bytes with `cluster` pointed at `target`."""
    try:
        return point_at(data.decode(), cluster, target).encode()
    except UnicodeError:
        raise EditError("it is not UTF-8") from None


def replace(kubeconfig: Path, old: bytes, new: bytes) -> None:
    """Swap the content, keeping mode, owner, and a symlink if the path is one."""
    path = kubeconfig.resolve()
    if path.read_bytes() != old:
        raise EditError("something else changed it meanwhile")
    facts = path.stat()
    write_atomically(
        path, new, mode=stat.S_IMODE(facts.st_mode), owner=(facts.st_uid, facts.st_gid)
    )


def restart(command: str) -> None:
    """Run the operator's shell command, and wait for it."""
    # A pipe would stay open for as long as a kubelet that the command leaves running.
    with DISK.call(
        "making a temporary file", tempfile.TemporaryFile, timeout=RESTART_TIMEOUT
    ) as output:
        process = subprocess.Popen(
            ["/bin/sh", "-c", command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            code = process.wait(RESTART_TIMEOUT)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise RestartError(f"--restart-command took over {RESTART_TIMEOUT:g} s") from None
        if code:
            said = os.pread(output.fileno(), SHOWN_OUTPUT_BYTES, 0).decode(errors="replace")
            ending = f"--restart-command exited with {code}"
            raise RestartError(f"{ending}: {' '.join(said.split())}".removesuffix(": "))
