"""The daemons' memory over a run, and whether it levels off."""

from itertools import pairwise
from statistics import median

import psutil

# Caches and the allocator's pools fill during the first minutes, so a shorter run shows only that.
SHORTEST_RUN_SECONDS = 600
# Less than one of Python's 1 MiB arenas in four quarters.
LEVEL_MB = 0.25


def resident_megabytes(daemons):
    """By process. A gate's workers are numbered from 2, in the order in which they started."""
    sizes = {}
    for daemon in daemons:
        main = psutil.Process(daemon.process.pid)
        workers = main.children() if daemon.part == "gate" else []
        for number, process in enumerate([main, *sorted(workers, key=lambda w: w.pid)], 1):
            suffix = f"#{number}" if number > 1 else ""
            sizes[f"{daemon.part}{suffix}@{daemon.host.name}"] = process.memory_info().rss / 1e6
    return sizes


def growth_by_quarter(readings):
    """From (seconds, size) pairs: how much the size rose in each quarter of the time.

    The size at a quarter's end is the median of the three readings nearest to it.
    """

    def size_at(moment):
        return median(size for _, size in sorted(readings, key=lambda r: abs(r[0] - moment))[:3])

    end = readings[-1][0]
    sizes = [readings[0][1], *(size_at(end * quarter / 4) for quarter in (1, 2, 3, 4))]
    return [after - before for before, after in pairwise(sizes)]


def trend(growth, seconds):
    if seconds < SHORTEST_RUN_SECONDS:
        return "too short a run to tell"
    *earlier, third, last = growth
    if (third + last) / 2 <= LEVEL_MB and last <= 2 * LEVEL_MB:
        return "levels off"
    slower = third + last < sum(earlier) / 2 and last <= third
    return f"{'slows, to' if slower else 'STILL GROWS, by'} {last * 4 * 3600 / seconds:.1f} MB/h"


def report(samples):
    """The lines of a table, from (seconds, megabytes by daemon) pairs."""
    yield "Resident MB of the daemons that are never killed, and its growth by quarter of the run"
    yield f"{'':14}" + "".join(
        f"{head:>7}" for head in ("start", "1st", "2nd", "3rd", "4th", "end")
    )
    for name in samples[0][1]:
        readings = [(at, sizes[name]) for at, sizes in samples]
        growth = growth_by_quarter(readings)
        yield (
            f"{name:14}{readings[0][1]:7.1f}{''.join(f'{step:+7.2f}' for step in growth)}"
            f"{readings[-1][1]:7.1f}  {trend(growth, readings[-1][0])}"
        )
