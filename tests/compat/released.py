"""Runs the quick tests of release 0.1.0 against today's code: `make test-released`.

They are the largest program written against that release, so they show that its names still run.
Arguments go to pytest. `released-differences.txt` lists the tests that are left out, and why.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.compat.surface import PACKAGES

RELEASE = "7d25795"
HERE = Path(__file__).parent
REPOSITORY = HERE.parents[1]


def left_out():
    for line in (HERE / "released-differences.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            yield f"--deselect={line}" if "::" in line else f"--ignore={line}"


def main(arguments):
    export = ["git", "archive", RELEASE, *(f":!{package}" for package in PACKAGES)]
    archive = subprocess.run(export, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout
    with TemporaryDirectory(prefix="kubegate-released-") as folder:
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        for package in PACKAGES:
            Path(folder, package).symlink_to(REPOSITORY / package)
        quiet = ["-W", "ignore::kubegate.compat.OldNameWarning"]
        command = [sys.executable, "-m", "pytest", *quiet, *left_out(), *arguments]
        return subprocess.run(command, cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
