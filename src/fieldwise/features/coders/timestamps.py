"""The coder for dates and times."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from fieldwise.checks import check_array
from fieldwise.features import kinds
from fieldwise.features.coders.base import MISSING
from fieldwise.features.coders.numbers import Sample, SampledCoder, bin_names, bins_of, check_edges
from fieldwise.features.vocabulary import VocabularyPolicy
from fieldwise.rows import Rows, offsets_of
from fieldwise.tables.table import Batch
from fieldwise.tables.times import LATEST_SECONDS, day_comes_first, least_unit_of, seconds_of

_DAY = 86_400
_WIDEST_SPAN = 1e13  # seconds on either side of 1970: more than any date type holds
FAR_SECONDS = 10 * 365 * _DAY  # No model is used this long after its last record.
_WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]


def _months(seconds: np.ndarray) -> np.ndarray:
    """Whole months since 1970."""
    return np.floor(seconds).astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)


class TimestampCoder(SampledCoder[kinds.Timestamp]):
    """Each part is a field whose last feature marks a missing time. Times past the last record count as it."""

    goes_by_value = False  # How a time is written is found from the cells beside it.
    day_first: bool | None = None
    # 1000 for milliseconds that come so near 1970 as to look like seconds. Without one, the span tells them apart.
    least_unit: float | None = None

    @property
    def field_names(self) -> list[str]:
        return [f"{self.name}.{part}" for part in self.kind.parts]

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        if self.day_first is None:
            self.day_first = day_comes_first(batch.cells(self.source))
        if self.least_unit is None and not policy.update and not self.kind.format:
            self.least_unit = least_unit_of(batch.cells(self.source))
        super().observe(batch, policy)

    def merge(self, other: Self) -> None:
        if self.day_first is None:
            self.day_first = other.day_first
        self.least_unit = max(self.least_unit or 1, other.least_unit or 1)
        super().merge(other)

    def numbers(self, batch: Batch) -> np.ndarray:
        day_first = self.day_first if self.kind.day_first is None else self.kind.day_first
        return seconds_of(batch.cells(self.source), self.kind.format, day_first, self.least_unit or 1)

    def summarize(self, sample: Sample) -> dict[str, Any]:
        span = [sample.least, sample.most] if sample.n_seen else [0.0, 0.0]
        reading = {"day_first": self.day_first, "least_unit": None if self.least_unit == 1 else self.least_unit}
        return {"span": np.array(span), "edges": sample.quantile_edges(None)} | reading

    def _labels(self, part: str) -> list[Any]:
        if part == "elapsed":
            return bin_names(np.round((self.edges - self.span[0]) / _DAY, 5))[:-1]
        if part in ("month_number", "day_number"):
            return list(range(1, self._codes(part, self.span)[1] + 2))
        return {"hour": list(range(24)), "weekday": _WEEKDAYS, "month": list(range(1, 13))}[part]  # type: ignore[return-value]

    def _codes(self, part: str, seconds: np.ndarray) -> np.ndarray:
        if part == "elapsed":
            return bins_of(seconds, self.edges)
        if part == "hour":
            return seconds // 3600 % 24
        if part == "weekday":
            return (seconds // _DAY + 3) % 7  # 1970 began on a Thursday
        if part == "month":
            return _months(seconds) % 12
        seconds = np.append(self.span[0], np.clip(seconds, *self.span))
        periods = _months(seconds) if part == "month_number" else (seconds // _DAY).astype(np.int64)
        return periods[1:] - periods[0]

    def encode(self, batch: Batch) -> Rows:
        seconds, cells = self.numbers(batch), batch.cells(self.source)
        if self.may_meet_small_milliseconds and not cells.series.dtype.is_temporal():
            (first, last), numbers = self.span, cells.parse_numbers()[0]
            is_far = ((numbers < first - FAR_SECONDS) | (numbers > last + FAR_SECONDS)) & (numbers == seconds)
            seconds = np.where(is_far & (numbers >= 1000 * first) & (numbers <= 1000 * last), numbers / 1000, seconds)
        return self.encode_seconds(seconds)

    @property
    def may_meet_small_milliseconds(self) -> bool:
        """Whether its span reaches the years around 1970, whose milliseconds are small enough to pass for seconds."""
        near = LATEST_SECONDS / 1000
        is_open = self.least_unit is None and not self.kind.format
        return bool(is_open and self.span[0] < near < self.span[1] and self.span[1] - self.span[0] > FAR_SECONDS)

    def encode_seconds(self, seconds: np.ndarray) -> Rows:
        missing, known, parts = np.isnan(seconds), np.nan_to_num(seconds), self.kind.parts
        features = [
            np.where(missing, self.starts[i + 1] - 1, self.starts[i] + self._codes(part, known))
            for i, part in enumerate(parts)
        ]
        offsets, fields = np.arange(len(seconds) + 1) * len(parts), np.tile(np.arange(len(parts)), len(seconds))
        return Rows.of(np.column_stack(features).ravel(), offsets=offsets, fields=fields)

    def feature_names(self) -> list[str]:
        return [f"{self.name}.{part}={label}" for part in self.kind.parts for label in [*self._labels(part), MISSING]]

    def describe(self) -> str:
        first, last = self.span.astype("datetime64[s]").astype("datetime64[D]")
        return f"{', '.join(self.kind.parts)}; {first} to {last}"

    def state(self) -> dict[str, Any]:
        return {"span": self.span, "edges": self.edges, "day_first": self.day_first, "least_unit": self.least_unit}

    def restore(self, state: dict[str, Any]) -> None:
        self.span, self.edges, self.day_first = state["span"], check_edges(state["edges"]), state["day_first"]
        self.least_unit = state["least_unit"] and float(state["least_unit"])
        check_array("the span of a time", self.span, np.float64, 2)
        if not -_WIDEST_SPAN <= self.span[0] <= self.span[1] <= _WIDEST_SPAN:
            raise ValueError("the span of a time is not one")
        self.starts = offsets_of(np.array([len(self._labels(part)) + 1 for part in self.kind.parts]))
        self.size = int(self.starts[-1])
