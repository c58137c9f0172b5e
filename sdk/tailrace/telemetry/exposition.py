"""The metrics in Prometheus's format. It is imported by the first scrape."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tailrace.telemetry.metrics import ALL, SECONDS, Counter, Gauge, Histogram, Labels

_BOUNDS = (*(str(float(bound)) for bound in SECONDS), "+Inf")


def exposition(gauges: Mapping[Gauge, Mapping[Labels, float]]) -> bytes:
    return generate_latest(_Reading(gauges))


class _Reading(Collector):
    def __init__(self, gauges: Mapping[Gauge, Mapping[Labels, float]]) -> None:
        self._gauges = gauges

    def collect(self) -> Iterator[Metric]:
        yield from PROCESS_COLLECTOR.collect()
        for metric in list(ALL):
            # Copies, since the event loop goes on counting.
            if isinstance(metric, Histogram):
                spread = HistogramMetricFamily(metric.name, metric.meaning, labels=metric.labels)
                for labels, (*counts, total) in metric.series.copy().items():
                    buckets = list(zip(_BOUNDS, accumulate(counts), strict=True))
                    spread.add_metric(labels, buckets, total)
                yield spread
                continue
            family: CounterMetricFamily | GaugeMetricFamily
            if isinstance(metric, Counter):
                family = CounterMetricFamily(metric.name, metric.meaning, labels=metric.labels)
                series: Mapping[Labels, float] = metric.series.copy()
            else:
                family = GaugeMetricFamily(metric.name, metric.meaning, labels=metric.labels)
                series = self._gauges.get(metric, {})
            for labels, value in series.items():
                family.add_metric(labels, value)
            yield family
