"""Removes a workspace after its owner has ended, in whatever way. Run with the folder's path.

Standard input has a line "+ID" for each process group that starts, and "-ID" for each that has
ended. When it closes, the groups that remain are killed and the folder is removed.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress

# A process that is being killed can still finish creating a file, so removal may need repeating.
REMOVAL_ATTEMPTS = 50


def main(directory: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line.startswith("+") else groups.discard)(int(line[1:]))
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    for _ in range(REMOVAL_ATTEMPTS):
        shutil.rmtree(directory, ignore_errors=True)
        if not os.path.exists(directory):
            return
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1])
