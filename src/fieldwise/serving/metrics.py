"""What /metrics reports."""

from collections.abc import Iterator
from threading import Lock

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fieldwise.features.unseen import counter_for
from fieldwise.models.model import Model
from fieldwise.rows import Rows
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
        # Kept as arrays, since a counter's call for each column would cost more than scoring a row.
        self._values: dict[tuple[str, ...], np.ndarray] = {}  # by the columns of the models that have been served
        self._lock = Lock()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_values(self, model: Model, rows: Rows) -> None:
        counter = counter_for(model.encoder)
        counts = counter.count(rows)
        with self._lock:
            self._values[counter.names] = counts + self._values.get(counter.names, 0)

    def _value_counts(self) -> Iterator[Metric]:
        totals = {name: np.zeros(2) for name in counter_for(self._live.loaded.model.encoder).names}
        with self._lock:
            for names, counts in self._values.items():
                totals |= {name: totals.get(name, 0) + pair for name, pair in zip(names, counts.T, strict=True)}
        values = CounterMetricFamily("fieldwise_values", "Ids, items and words scored.", labels=["column"])
        unseen = CounterMetricFamily("fieldwise_unseen_values", "Those without a feature.", labels=["column"])
        for name, (n_values, n_unseen) in totals.items():
            values.add_metric([name], n_values)
            unseen.add_metric([name], n_unseen)
        yield from (values, unseen)

    def collect(self) -> Iterator[Metric]:
        live = self._live
        yield GaugeMetricFamily("fieldwise_model_loaded_timestamp_seconds", "When it was loaded.", live.loaded.at)
        yield GaugeMetricFamily("fieldwise_model_stale", "1 if its file is now unusable.", live.loaded.is_stale)
        reloads = CounterMetricFamily("fieldwise_model_reloads", "Changes of the model file.", labels=["result"])
        reloads.add_metric(["loaded"], live.n_reloads)
        reloads.add_metric(["refused"], live.n_failures)
        yield reloads
        yield from self._value_counts()
