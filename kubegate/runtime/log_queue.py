"""A logging handler that never waits for the log's reader: a bounded queue and a writer thread."""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

# About 5,000 lines. The last quarter is kept for warnings and errors.
MAX_QUEUED_BYTES = 1 << 20
# The writer pauses after emptying the queue, so a busy daemon switches threads once for many lines.
BATCH_SECONDS = 0.005

_PIPE_BUF = getattr(select, "PIPE_BUF", 512)  # Windows names none, and 512 is the least of POSIX.


class QueuedHandler(logging.Handler):
    """Writes whole lines to a descriptor, and counts those that it has to drop.

    The descriptor stays in blocking mode, since other processes may share it. `on_recovery(count)`
    is called in the writer thread, once the queue has been written out after a loss.
    """

    def __init__(self, descriptor: int, on_recovery: Callable[[int], object]) -> None:
        super().__init__()
        self.dropped = 0
        self.last_drop_at = float("-inf")
        """On the monotonic clock."""
        self._descriptor, self._on_recovery = descriptor, on_recovery
        self._lines: deque[bytes] = deque()
        self._unwritten_bytes = 0  # Of the queue, and of the batch that the writer holds.
        self._reported = 0
        self._changed = threading.Condition()  # Guards all of the above.
        self._writer = threading.Thread(target=self._write_for_ever, name="log", daemon=True)

    def start(self) -> None:
        """Start the writer thread, unless it is running."""
        if not self._writer.is_alive():
            self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        except Exception:  # A library's message whose arguments do not fit it.
            self.handleError(record)
            return
        limit = MAX_QUEUED_BYTES if record.levelno > logging.INFO else MAX_QUEUED_BYTES * 3 // 4
        with self._changed:
            if self._unwritten_bytes + len(line) > limit:
                self._count_dropped(1)
            else:
                self._lines.append(line)
                self._unwritten_bytes += len(line)
                self._changed.notify_all()

    def wait_written(self, timeout: float) -> bool:
        """Block the whole thread until the queue is empty or the time is up, and say which."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._unwritten_bytes, timeout)

    def _count_dropped(self, lines: int) -> None:
        self.dropped += lines
        self.last_drop_at = time.monotonic()

    def _write_for_ever(self) -> None:
        while True:
            batch = self._take_batch()
            lost = self._write(batch)
            with self._changed:
                if lost:
                    self._count_dropped(lost)
                caught_up = not self._lines
                unreported = self.dropped - self._reported if caught_up and not lost else 0
                self._reported += unreported
            if unreported:
                self._on_recovery(unreported)
            with self._changed:  # Only now, so that `wait_written` waits for that report too.
                self._unwritten_bytes -= len(batch)
                self._changed.notify_all()
            if caught_up:
                time.sleep(BATCH_SECONDS)

    def _take_batch(self) -> bytes:
        """Wait for lines. A write of up to PIPE_BUF bytes is never mixed with another process's."""
        with self._changed:
            self._changed.wait_for(lambda: self._lines)
            batch = self._lines.popleft()
            while self._lines and len(batch) + len(self._lines[0]) <= _PIPE_BUF:
                batch += self._lines.popleft()
            return batch

    def _write(self, data: bytes) -> int:
        """Return how many lines could not be written, as to a full disk or a closed pipe."""
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # Another process has made the descriptor non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:
                break
        return data.count(b"\n")
