"""A temporary folder, loopback addresses and child processes, none of which outlives its owner."""

from __future__ import annotations

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from demo import cleanup

# Below Linux's ephemeral range, so no outgoing connection takes a port between choice and bind.
PORTS = range(12_000, 30_000)
EXIT_SECONDS = 60.0
# The child names its own process group to the cleanup process first, so it is never missed.
_REGISTER_AND_RUN = ("/bin/sh", "-c", 'echo "+$$" >&0; exec "$@" </dev/null', "sh")


class Workspace:
    """Owns the folder and the processes. A helper removes them even if this process is killed."""

    def __init__(self) -> None:
        self.dir = Path(tempfile.mkdtemp(prefix="kubegate-"))
        reader, self.cleanup_pipe = os.pipe()
        self._cleanup = subprocess.Popen(
            [sys.executable, "-I", "-S", cleanup.__file__, self.dir],
            stdin=reader,
            start_new_session=True,
        )
        os.close(reader)
        self.processes: list[Process] = []
        # The caller's own KubeGate settings and service manager are not for the children.
        self.env = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("KUBEGATE_", "NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_"))
        } | {"KUBEGATE_CONFIG": os.devnull}
        # Not the shared generator, which a test may have seeded alike in two processes.
        self._random = random.SystemRandom()
        # Each workspace has a block of 127/8 to itself, so that many can run side by side.
        self._block = f"127.{self._random.randrange(1, 255)}"
        self._subnet = 16 * self._random.randrange(16)
        self._ports: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def address(self, subnet: int, host: int) -> str:
        """A loopback address in one of this workspace's sixteen /24 subnets."""
        return f"{self._block}.{self._subnet + subnet}.{host}"

    def free_port(self) -> int:
        """A port that is free on this workspace's addresses and has not been handed out before."""
        for port in self._random.sample(PORTS, 100):
            with suppress(OSError), socket.socket() as sock:
                sock.bind((self.address(0, 1), port))
                if port not in self._ports:
                    self._ports.add(port)
                    return port
        raise OSError(f"cannot bind a port on the loopback address {self.address(0, 1)}")

    def close(self) -> None:
        if self._cleanup.returncode is not None:
            return
        for process in self.processes:
            process.signal(signal.SIGKILL)
        for process in self.processes:
            process.kill()
        os.close(self.cleanup_pipe)
        self._cleanup.wait()


class Process:
    """A command in a process group of its own, which can be started again after it has ended."""

    def __init__(self, workspace: Workspace, name: str, command: Sequence[object]) -> None:
        self.name = name
        self.command = [str(word) for word in command]
        self.log_path = workspace.dir / f"{name}.log"
        self.env = dict(workspace.env)
        self._workspace = workspace
        self._child: subprocess.Popen[bytes] | None = None
        workspace.processes.append(self)

    @property
    def pid(self) -> int:
        if not self._child:
            raise ProcessLookupError(f"{self.name} is not running")
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def start(self) -> Self:
        if self.running:
            raise RuntimeError(f"{self.name} is already running")
        self.kill()
        with self.log_path.open("ab") as log:
            self._child = subprocess.Popen(
                [*_REGISTER_AND_RUN, *self.command],
                stdin=self._workspace.cleanup_pipe,
                stdout=log,
                stderr=log,
                env=self.env,
                start_new_session=True,
            )
        return self

    def log(self) -> str:
        """Everything it has printed, over all its starts."""
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def signal(self, number: int) -> None:
        """Signal the whole group: the process and any workers."""
        if self._child:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, number)

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def terminate(self) -> None:
        """Ask the main process to stop, and do not wait."""
        os.kill(self.pid, signal.SIGTERM)

    def wait(self, timeout: float = EXIT_SECONDS) -> int:
        """The exit code, once the main process has ended."""
        if not self._child:
            raise ProcessLookupError(f"{self.name} is not running")
        return self._child.wait(timeout)

    def stop(self) -> int:
        """Stop it as a service manager would, and return its exit code."""
        self.terminate()
        try:
            return self.wait()
        finally:
            self.kill()

    def kill(self) -> None:
        if self._child:
            self.signal(signal.SIGKILL)
            self._child.wait()
            os.write(self._workspace.cleanup_pipe, b"-%d\n" % self._child.pid)
            self._child = None

    def restart(self) -> Self:
        """Kill it and start it again."""
        self.kill()
        return self.start()
