"""A daemon's memory: when Python collects garbage, and when the C library gives pages back."""

import ctypes
import gc
import platform
import time
from collections.abc import Callable

import gevent

from kubegate.runtime.tasks import Tasks

# Garbage collector thresholds. With Python's own, it rescans every link while many nodes connect.
COLLECT_EVERY = (2000, 10, 30)
# They count allocations, so a quiet daemon would keep the cycles of closed connections for hours.
FULL_COLLECTION_SECONDS = 60.0
FULL_COLLECTION_CPU_SHARE = 0.0005  # With thousands of links one takes long, and so comes seldom.

# By default glibc returns a bulk transfer's buffers to the kernel in each turn of the loop, and
# faults them in again in the next. With these it keeps them, and `malloc_trim` returns them later.
TRIM_THRESHOLD, MMAP_THRESHOLD = 16 << 20, 4 << 20
TRIM_SECONDS, TRIM_CPU_SHARE = 5.0, 0.001

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def tune_allocators(tasks: Tasks) -> None:
    """Set the thresholds. Call it before the daemon starts."""
    gc.set_threshold(*COLLECT_EVERY)
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, TRIM_THRESHOLD)
        libc.mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD)
        tasks.spawn(
            "trim the heap", _repeat, lambda: libc.malloc_trim(0), TRIM_SECONDS, TRIM_CPU_SHARE
        )


def collect_regularly(tasks: Tasks) -> None:
    """Begin the full collections. Call it once the daemon has started."""
    gc.freeze()  # Imports made most objects, and no collection needs to visit them again.
    tasks.spawn(
        "collect garbage", _repeat, gc.collect, FULL_COLLECTION_SECONDS, FULL_COLLECTION_CPU_SHARE
    )


def _repeat(step: Callable[[], object], seconds: float, cpu_share: float) -> None:
    """Take a step this often, or so seldom that it uses no more than its share of a core."""
    took = 0.0
    while True:
        gevent.sleep(max(seconds, took / cpu_share))
        began = time.thread_time()
        step()
        took = time.thread_time() - began
