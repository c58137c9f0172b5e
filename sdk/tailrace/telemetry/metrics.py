"""What a process counts. A count is one step in a dict, and Prometheus's client only reports it."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager

type Labels = tuple[str, ...]

MOST_SERIES = 1000
"""Of one metric. Whatever comes after is counted with every label set to OTHER."""
OTHER = "_other"
SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)

ALL: list["Counter | Histogram | Gauge"] = []


class _Metric:
    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        self.name = name
        self.meaning = meaning
        self.labels = labels

    def _bounded(self, labels: Labels, series: Mapping[Labels, object]) -> Labels:
        return labels if len(series) < MOST_SERIES else (OTHER,) * len(self.labels)


class Counter(_Metric):
    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        super().__init__(name, meaning, *labels)
        self.series: dict[Labels, float] = {}
        ALL.append(self)

    def add(self, labels: Labels, amount: float = 1) -> None:
        try:
            self.series[labels] += amount
        except KeyError:
            labels = self._bounded(labels, self.series)
            self.series[labels] = self.series.get(labels, 0) + amount


class Histogram(_Metric):
    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        super().__init__(name, meaning, *labels)
        self.series: dict[Labels, list[float]] = {}
        """How many fell in each of SECONDS, how many above, and then their sum."""
        ALL.append(self)

    def observe(self, labels: Labels, seconds: float, times: int = 1) -> None:
        row = self.series.get(labels) or self.series.setdefault(
            self._bounded(labels, self.series), [0] * (len(SECONDS) + 2)
        )
        row[bisect_left(SECONDS, seconds)] += times
        row[-1] += max(seconds, 0) * times


class Gauge(_Metric):
    """Costs nothing until it is scraped."""

    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        super().__init__(name, meaning, *labels)
        self._readers: list[Callable[[], Awaitable[Mapping[Labels, float]]]] = []
        ALL.append(self)

    @contextmanager
    def read_by(self, reader: Callable[[], Awaitable[Mapping[Labels, float]]]) -> Iterator[None]:
        self._readers.append(reader)
        try:
            yield
        finally:
            self._readers.remove(reader)

    async def read(self) -> dict[Labels, float]:
        series: dict[Labels, float] = {}
        for reader in list(self._readers):
            for labels, value in (await reader()).items():
                kept = labels if labels in series else self._bounded(labels, series)
                series[kept] = series.get(kept, 0) + value
        return series
