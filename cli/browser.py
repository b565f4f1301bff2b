"""Opens a page in the user's browser."""

import subprocess
import sys
import threading


def open_in_browser(url: str) -> None:
    """Open it from a process of its own.

    A browser that inherited our output would keep kubectl waiting, and Ctrl-C would end it with us.
    """
    nowhere = subprocess.DEVNULL
    opener = subprocess.Popen(
        [sys.executable, "-I", "-m", "webbrowser", "-t", url],
        stdin=nowhere,
        stdout=nowhere,
        stderr=nowhere,
        start_new_session=True,
    )
    threading.Thread(target=opener.wait, daemon=True).start()
