"""A daemon whose status is whatever a test last wrote to a file, behind the real admin port."""

import json
import sys
from pathlib import Path

import gevent
from prometheus_client import CollectorRegistry

from cli.daemon import serve
from demo.daemon import DaemonProcess
from kubegate.runtime import log
from kubegate.runtime.files import write_atomically
from kubegate.runtime.problem import Problem
from kubegate.runtime.status import CertificateInfo, Change, Check, Status
from kubegate.wire.address import HostPort
from tests.support import REPOSITORY

# Markup, a terminal escape, a right-to-left override and half a surrogate pair.
ODD_NAME = "<img src=x onerror=\"document.title='ran'\">'\x1b[2J\u202e\ud800"


class Specimen(DaemonProcess):
    """The test's handle on the process."""

    def __init__(self, workspace, admin=None):
        admin = admin or HostPort(workspace.address(0, 1), workspace.free_port())
        name = f"specimen-{len(workspace.processes)}"
        super().__init__(workspace, name, [], admin)
        self._script = workspace.dir / f"{name}.json"
        self.command = [sys.executable, "-m", __name__, str(self._script), str(admin)]
        self.env["PYTHONPATH"] = str(REPOSITORY)
        self.says()

    def says(self, **script):
        """Takes the fields of a Status, `checks`, and `hold` to keep a drain going."""
        write_atomically(self._script, json.dumps(script).encode())
        return self


def fleet(size, missing=()):
    return [
        {
            "node": f"worker{number}",
            "ok": number not in missing,
            "state": "no agent" if number in missing else "linked",
            "round_trip_seconds": None if number in missing else number / 1e5,
        }
        for number in range(1, size + 1)
    ]


class _Scripted:
    name = "tunnel"
    registry = CollectorRegistry()

    def __init__(self, script):
        self._script = script

    def _read(self):
        return json.loads(self._script.read_text())

    def start(self, tasks):
        pass

    def drain(self):
        while self._read().get("hold"):
            gevent.sleep(0.05)

    def checks(self):
        return [Check(*check) for check in self._read().get("checks", [["socket", True]])]

    def status(self):
        script = self._read()
        return Status(
            node=script.get("node"),
            warnings=[
                each if isinstance(each, str) else Problem(*each)
                for each in script.get("warnings", [])
            ],
            figures=script.get("figures", {}),
            tables=script.get("tables", {}),
            certificates=[CertificateInfo(*each) for each in script.get("certificates", [])],
            timeline=[Change(*each) for each in script.get("timeline", [])],
        )


if __name__ == "__main__":
    log.configure()
    serve(_Scripted(Path(sys.argv[1])), [HostPort.parse(sys.argv[2])])
