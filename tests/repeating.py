"""Repeats a step in the background of a test, and fails the test if the step does."""

import threading
from concurrent.futures import ThreadPoolExecutor


class Repeating:
    """Calls `step` in a thread, with a pause before each call, for as long as it is entered.

    An exception ends the calls. `check` and the exit then raise RuntimeError, so that a watcher
    which has died cannot pass for one that saw nothing wrong.
    """

    def __init__(self, step, pause_seconds):
        self._step, self._pause_seconds = step, pause_seconds
        self._stopping = threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._outcome = self._pool.submit(self._repeat)
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        self._pool.shutdown()
        self.check()

    def check(self):
        if self._outcome.done() and (error := self._outcome.exception()):
            # Not as it is, since a caller that polls takes an OSError for "not yet".
            raise RuntimeError(f"a background step failed: {error!r}") from error

    def _repeat(self):
        while not self._stopping.wait(self._pause_seconds):
            self._step()
