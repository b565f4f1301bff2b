"""`kubegate ui` as a child process, on the cluster that a kubeconfig names."""

from __future__ import annotations

import re
from pathlib import Path

from demo.daemon import KUBEGATE, ExitedError
from demo.waiting import eventually
from demo.workspace import Process, Workspace


class UiProcess(Process):
    """It opens no browser, unless `flags` has --browser."""

    def __init__(self, workspace: Workspace, kubeconfig: Path, *flags: object) -> None:
        command = [*KUBEGATE, "ui", "--kubeconfig", kubeconfig, "--no-browser", *flags]
        super().__init__(workspace, f"ui-{len(workspace.processes)}", command)

    def wait_url(self) -> str:
        """The page's address, once it has been printed."""

        def printed() -> list[str]:
            if not self.running:
                raise ExitedError(f"kubegate ui has exited: {self.log()}")
            return re.findall(r"(?m)^http://\S+/$", self.log())

        return eventually(printed, "the address of the cluster's page")[-1]
