"""One structured line per event, as text or JSON, on standard error.

An event is a few fixed words, and whatever varies goes in its fields. Values are cut short and
escaped, so text from outside can neither forge a line nor drive a terminal.
"""

import json
import logging
import re
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import gevent

from kubegate.runtime.log_queue import QueuedHandler

FORMATS = ("text", "json")
LEVELS = ("debug", "info", "warning", "error")
MAX_VALUE_LENGTH = 2000  # Room for any sentence of ours, and for a short traceback.
FLUSH_SECONDS = 2.0  # How long an exiting daemon waits for the log's reader.
DROP_WARNING_SECONDS = 600.0  # How long the status page mentions dropped lines.

_BARE_WORD = re.compile(r"[\w.:/@,+\[\]-]+", re.ASCII)
_STDERR = 2
_DIRECT = "kubegate stderr"
_logger = logging.getLogger("kubegate")
_queue = QueuedHandler(_STDERR, lambda count: warning("log lines were dropped", count=count))


def _plain(value: object) -> str | int | float | None:
    if isinstance(value, float):
        return round(value, 6)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, list | set | frozenset):
        value = ",".join(map(str, value))
    return str(value)[:MAX_VALUE_LENGTH]


def _quote(value: str | int | float | None) -> str:
    text = str(value)
    return text if _BARE_WORD.fullmatch(text) else json.dumps(text)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        moment = f"{second}.{int(record.msecs):03d}Z"
        level, event = record.levelname.lower(), record.getMessage()
        given: Mapping[str, object] | None = getattr(record, "fields", None)
        if given is None:  # A library's line, whose words we did not choose.
            failure = record.exc_info[1] if record.exc_info else None
            given = {"logger": record.name, "text": event, "trace": failure and _trace(failure)}
            event = "library message"
        fields = {key: _plain(value) for key, value in given.items() if value is not None}
        if self._as_json:
            return json.dumps({"time": moment, "level": level, "event": event, **fields})
        pairs = "".join([f" {key}={_quote(value)}" for key, value in fields.items()])
        return f"{moment} {level.upper():<7} {event}{pairs}"


def configure(style: str = "text", level: str = "info") -> None:
    """Send every line of this process, a library's too, to standard error."""
    handler = logging.StreamHandler(sys.stderr)
    handler.name = _DIRECT
    handler.setFormatter(_Formatter(as_json=style == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # A full disk under the log must not stop the traffic.
    _logger.setLevel(level.upper())


@contextmanager
def queued() -> Iterator[None]:
    """Within the block, no line waits for the reader of standard error. Blocks may be nested."""
    root = logging.getLogger()
    direct = next((each for each in root.handlers if each.name == _DIRECT), None)
    if direct is None:  # Queued already, or the program has set up logging in its own way.
        yield
        return
    _queue.setFormatter(direct.formatter)
    _queue.start()
    root.addHandler(_queue)
    root.removeHandler(direct)
    try:
        yield
    finally:
        if _queue.wait_written(FLUSH_SECONDS):  # Otherwise a direct write would hang.
            root.addHandler(direct)
            root.removeHandler(_queue)


def dropped_lines() -> int:
    """How many lines this process has lost because standard error did not take them."""
    return _queue.dropped


def drop_warning() -> str | None:
    """A sentence for the status page, if lines were dropped lately."""
    if time.monotonic() - _queue.last_drop_at > DROP_WARNING_SECONDS:
        return None
    return "log lines were dropped because standard error is not being read, or cannot be written"


def _emit(level: int, event: str, fields: Mapping[str, object]) -> None:
    if _logger.isEnabledFor(level):
        # Logger.log would walk the stack for a file and line that no format of ours shows.
        record = logging.LogRecord(_logger.name, level, "", 0, event, None, None)
        record.fields = fields
        _logger.handle(record)


def debug(event: str, /, **fields: object) -> None:
    _emit(logging.DEBUG, event, fields)


def info(event: str, /, **fields: object) -> None:
    _emit(logging.INFO, event, fields)


def warning(event: str, /, **fields: object) -> None:
    _emit(logging.WARNING, event, fields)


def error(event: str, /, **fields: object) -> None:
    _emit(logging.ERROR, event, fields)


def _trace(failure: BaseException) -> str:
    """The error's type and where it arose. Its text is left out: it may quote a secret."""
    frames = list(traceback.walk_tb(failure.__traceback__))[-8:]  # extract_tb would read the files.
    places = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in reversed(frames)
    ]
    return " < ".join([type(failure).__name__, *places])


class RateLimited:
    """A log event that outsiders can cause at will, and that is therefore rate-limited.

    In each interval the first few are logged in full. The rest are counted by kind, and one line
    gives the counts when the interval ends.
    """

    def __init__(
        self, event: str, *, level: int = logging.WARNING, burst: int = 10, interval: float = 10
    ) -> None:
        self._event, self._level, self._burst, self._interval = event, level, burst, interval
        self._seen = 0
        self._unlogged: Counter[str] = Counter()

    def add(self, kind: str, /, **fields: object) -> None:
        """Record one. `kind` comes from a fixed set, never from outside."""
        if not self._seen:
            gevent.spawn_later(self._interval, self.flush)
        self._seen += 1
        if self._seen <= self._burst:
            _emit(self._level, self._event, {"reason": kind, **fields})
        else:
            self._unlogged[kind] += 1

    def flush(self) -> None:
        """Log what was only counted, and begin a new interval."""
        if self._unlogged:
            reasons = [f"{kind}:{count}" for kind, count in self._unlogged.most_common()]
            fields = {"count": self._unlogged.total(), "reasons": reasons}
            _emit(self._level, f"{self._event} (more)", fields)
        self._seen = 0
        self._unlogged.clear()


_defects = RateLimited("unexpected error", level=logging.ERROR)


def defect(where: str, failure: BaseException) -> None:
    """Log an exception that our code should never have raised, without its message."""
    _defects.add(where, trace=_trace(failure))
