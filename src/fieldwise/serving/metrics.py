"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fieldwise.serving.live import LiveModel

_BUCKETS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics(Collector):
    def __init__(self, live: LiveModel) -> None:
        self._live, self.registry = live, CollectorRegistry()
        self.requests = Counter("fieldwise_requests", "Requests answered.", ["route", "status"], registry=self.registry)
        self.rows = Counter("fieldwise_rows", "Predictions or items returned.", ["route"], registry=self.registry)
        self.seconds = Histogram(
            "fieldwise_request_seconds", "Time to read and answer.", ["route"], buckets=_BUCKETS, registry=self.registry
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        live = self._live
        yield GaugeMetricFamily("fieldwise_model_loaded_timestamp_seconds", "When it was loaded.", live.loaded.at)
        yield GaugeMetricFamily("fieldwise_model_stale", "1 if its file is now unusable.", live.loaded.is_stale)
        reloads = CounterMetricFamily("fieldwise_model_reloads", "Changes of the model file.", labels=["result"])
        reloads.add_metric(["loaded"], live.n_reloads)
        reloads.add_metric(["refused"], live.n_failures)
        yield reloads
