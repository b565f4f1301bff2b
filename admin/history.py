"""The last minutes of a few metrics, sampled while somebody looks and drawn as small charts."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import gevent
from prometheus_client import CollectorRegistry
from prometheus_client.samples import Sample

from admin import formatting
from kubegate.runtime.durations import readable_duration
from kubegate.runtime.tasks import Greenlet, spawn_job

SAMPLE_SECONDS = 2
LONGEST_SPAN = 300
WIDTH, HEIGHT = 300, 100  # The viewBox that the template gives each chart.


@dataclass(frozen=True, eq=False)
class Series:
    """The sum of a metric's samples that have these labels; for a counter, its rate."""

    label: str
    metric: str
    having: Mapping[str, str] = field(default_factory=dict)
    lacking: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_counter(self) -> bool:
        return self.metric.endswith("_total")

    def total(self, samples: Sequence[Sample]) -> float:
        return sum(
            sample.value
            for sample in samples
            if sample.name == self.metric
            and self.having.items() <= sample.labels.items()
            and self.lacking.items().isdisjoint(sample.labels.items())
        )

    def show(self, value: float) -> str:
        amount = formatting.size(value) if "_bytes" in self.metric else formatting.number(value)
        return f"{amount}/s" if self.is_counter else amount


@dataclass(frozen=True)
class Chart:
    """Which series one chart shows."""

    title: str
    series: Sequence[Series]


@dataclass(frozen=True)
class Line:
    """One series of a Plot, in the SVG's coordinates."""

    label: str
    latest: str
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Plot:
    """A Chart with its data, ready for the template."""

    title: str
    top: str
    span: str
    lines: Sequence[Line]


class History:
    """The recent samples of every series in the charts."""

    def __init__(self, registry: CollectorRegistry, charts: Sequence[Chart]) -> None:
        self._registry, self._charts = registry, charts
        self._totals: dict[Series, tuple[float, float]] = {}
        self._points: dict[Series, deque[tuple[float, float]]] = {
            series: deque(maxlen=LONGEST_SPAN // SAMPLE_SECONDS)
            for chart in charts
            for series in chart.series
        }
        self._sampler: Greenlet | None = None
        self._wanted_until = 0.0

    def keep_sampling(self) -> None:
        """Sample from now on, for as long as the charts reach back. Call it for each page."""
        self._wanted_until = time.monotonic() + LONGEST_SPAN
        if self._sampler is None or self._sampler.dead:
            self._totals.clear()  # No rate is taken across a pause.
            # As a job, whose crash is only logged: a fault in a metric must not end the daemon.
            self._sampler = spawn_job("charts", self._sample_while_wanted)
            gevent.sleep(0)  # The page gets its first sample.

    def _sample_while_wanted(self) -> None:
        while (now := time.monotonic()) < self._wanted_until:
            self.sample(now)
            gevent.sleep(SAMPLE_SECONDS)
        for points in self._points.values():
            points.clear()

    def sample(self, now: float) -> None:
        """Take a sample of each series. `now` is monotonic, as for `draw`."""
        samples = [sample for family in self._registry.collect() for sample in family.samples]
        for series, points in self._points.items():
            total = series.total(samples)
            if not series.is_counter:
                points.append((now, total))
            elif series in self._totals:
                then, before = self._totals[series]
                points.append((now, max(0, total - before) / (now - then)))
            self._totals[series] = (now, total)

    def draw(self, now: float) -> list[Plot]:
        """Plot every chart, over the whole minutes that the samples cover."""
        oldest = min((points[0][0] for points in self._points.values() if points), default=now)
        span = min(LONGEST_SPAN, 60 * max(1, math.ceil((now - oldest) / 60)))
        return [self._draw(chart, now, span) for chart in self._charts]

    def _draw(self, chart: Chart, now: float, span: int) -> Plot:
        recent = {
            series: [(at, value) for at, value in self._points[series] if at >= now - span]
            for series in chart.series
        }
        top = round_up(max((value for line in recent.values() for _, value in line), default=0))
        lines = []
        for series, line in recent.items():
            points = [
                (round(WIDTH * (1 - (now - at) / span), 1), round(HEIGHT * (1 - value / top), 1))
                for at, value in line
            ]
            if line:
                points.append((WIDTH, points[-1][1]))
            latest = series.show(line[-1][1]) if line else formatting.NOTHING
            lines.append(Line(series.label, latest, points))
        return Plot(chart.title, chart.series[0].show(top), readable_duration(span), lines)


def round_up(peak: float) -> float:
    """The top of an axis: the first round number above the peak, so no line lies on the frame."""
    scale = 10.0 ** math.floor(math.log10(max(peak, 1)))
    return next(step * scale for step in (1, 2, 3, 4, 5, 6, 8, 10, 20) if step * scale > peak)
