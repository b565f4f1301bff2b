"""A real KubeGate daemon as a child process, and what its admin port says."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

from demo.client import TIMEOUT, Reply
from demo.waiting import WaitError, eventually
from demo.workspace import Process, Workspace
from kubegate.wire.address import HostPort

# The `kubegate` command of this very installation, whether or not it is on the PATH.
KUBEGATE = (sys.executable, "-P", "-m", "cli.main")
LOG_TAIL = 2000


class DaemonProcess(Process):
    """A KubeGate daemon as a child process. `command` may be changed between two starts."""

    def __init__(
        self, workspace: Workspace, name: str, arguments: Sequence[object], admin: HostPort
    ) -> None:
        super().__init__(workspace, name, [*KUBEGATE, *arguments, "--admin", admin])
        self.admin = admin

    @property
    def url(self) -> str:
        return f"http://{self.admin}/"

    def get(self, path: str, timeout: float = TIMEOUT) -> Reply:
        with closing(HTTPConnection(*self.admin, timeout=timeout)) as http:
            http.request("GET", path)
            response = http.getresponse()
            return Reply(response.status, response.read())

    def status(self) -> Any:
        return self.get("/status").json()

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples of that name which have these labels; 0 if there is none."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").body.decode())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def require_running(self) -> None:
        if not self.running:
            raise ExitedError(f"{self.name} has exited. {self._log_tail()}")

    def wait_live(self) -> Self:
        return self._wait_for("/healthz")

    def wait_ready(self) -> Self:
        return self._wait_for("/readyz?verbose")

    def _wait_for(self, path: str) -> Self:
        def answers() -> bool:
            self.require_running()
            reply = self.get(path)
            if reply.status != 200:
                raise ConnectionError(f"{reply.body.decode()} {self._log_tail()}")
            return True

        eventually(answers, f"{path} of {self.name}")
        return self

    def _log_tail(self) -> str:
        return f"Its log ends:\n{self.log()[-LOG_TAIL:]}"


class ExitedError(WaitError):
    """A daemon that should be running is not, so there is no point in waiting."""


def ready_control_planes(proxy_status: Any) -> list[dict[str, Any]]:
    """The rows of a proxy's /status for the control planes that it would use."""
    rows = proxy_status["tables"]["control_planes"]
    return [row for row in rows if row["state"] == "ready" and row["name"] != "balancer"]
