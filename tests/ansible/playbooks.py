"""Running the playbooks with real ansible-core."""

import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support import REPOSITORY

FOLDER = REPOSITORY / "deploy/ansible"
RUN_SECONDS = 1200


def write_inventory(folder, control_planes, workers, variables, **more_groups):
    """Each group maps its hosts to their variables."""
    groups = {"kubegate_control_planes": control_planes, "kubegate_workers": workers} | more_groups
    children = {name: {"hosts": hosts} for name, hosts in groups.items()}
    path = folder / "inventory.yml"
    path.write_text(yaml.safe_dump({"all": {"vars": variables, "children": children}}))
    return path


class Run:
    """One `ansible-playbook`, started at once. Its log lies beside the inventory."""

    def __init__(self, playbook, inventory, *flags):
        folder = inventory.parent
        self._log = folder / f"run-{len(list(folder.glob('run-*'))) + 1}.log"
        env = {name: value for name, value in os.environ.items() if not name.startswith("ANSIBLE")}
        env |= {
            "ANSIBLE_HOME": str(folder / "home"),
            "ANSIBLE_SSH_CONTROL_PATH_DIR": str(folder / "home"),
            "LC_ALL": "C.UTF-8",
        }
        program = Path(sys.executable).with_name("ansible-playbook")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [program, playbook, f"--inventory={inventory}", *flags],
                cwd=FOLDER,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def output(self):
        return self._log.read_text()

    @property
    def is_running(self):
        return self._process.poll() is None

    @property
    def changed(self):
        """The hosts for which the recap counts a change."""
        return set(re.findall(r"(?m)^(\S+) +: ok=\d+ +changed=[1-9]", self.output))

    def says(self, text):
        """Ansible folds long lines."""
        return text in " ".join(self.output.split())

    def ends(self, *codes):
        """Wait for one of these exit codes: 2 is a failed task, and 4 an unreachable host."""
        try:
            code = self._process.wait(RUN_SECONDS)
        finally:
            self._process.kill()
        assert code in codes, self.output[-6000:]
        return self
