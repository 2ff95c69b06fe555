"""Scores of rows given as dicts: those of `Model.scores`, bit for bit, without its cost for each call."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.records import for_records
from fieldwise.kernels import records as kernels
from fieldwise.kernels.simd import Lanes
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.scorer import Scorer
from fieldwise.rows import Rows

_SHORT_LIST = 10_000  # A longer list is scored in parts, on several threads.


@cache
def _lanes(count: int) -> Any:
    """Lanes with its type attached, which saves Numba from working that out in each call."""
    return SimpleNamespace(_numba_type_=numba.typeof(Lanes(count)))


def refuse_overflow(scores: np.ndarray, origin: str) -> np.ndarray:
    if not (finite := np.isfinite(scores).all(0)).all():
        raise FieldwiseError(f"{origin} {finite.argmin()} has values too large to score. Scale them down.")
    return scores


def score_rows(scorer: Scorer, rows: Rows, origin: str = "row") -> np.ndarray:
    """Shape (draws, rows), for flat rows that are sorted by field."""
    if type(scorer) is Factorization:  # A subclass has its own rules.
        n_draws, _, n_fields, k = scorer.factors.shape
        n_rows = len(rows.offsets) - 1
        pairs, scores = np.empty(n_rows), np.empty((n_draws, n_rows))
        parameters = scorer.bias, scorer.weights, scorer.factors, _lanes(k)
        if scorer.field_aware:
            scratch = np.empty((n_fields, n_fields * k), np.float32), np.empty(n_fields, np.int64), pairs
            if kernels.score_ffm(rows.offsets, rows.features, rows.fields, rows.values, *parameters, *scratch, scores):
                return scores
        elif kernels.score_fm(rows.offsets, rows.features, rows.values, *parameters, pairs, scores):
            return scores
    return refuse_overflow(scorer.score(rows), origin)


def score_records(model: Model, records: list[dict]) -> np.ndarray:
    """Shape (draws, rows), before the link. There must be a record, and each must have every column."""
    return score_rows(model.scorer, for_records(model.encoder).encode(records))


def _is_one_row(data: dict) -> bool:
    """A dict with only collections in it is taken for columns."""
    for value in data.values():
        if isinstance(value, str) or not hasattr(value, "__len__"):
            return True
    return not data


def score_if_records(model: Model, data: Any) -> np.ndarray | None:
    """The scores of one dict or of a short list of them; None for any other data."""
    if isinstance(data, dict):
        if not _is_one_row(data):
            return None
        records = [data if type(data) is dict else dict(data)]
    elif type(data) is list and (len(data) <= _SHORT_LIST or model.layout.is_sparse) and {*map(type, data)} == {dict}:
        records = data
    else:
        return None
    try:
        return score_records(model, records)
    except KeyError:  # The table's rules then match a column's name loosely, or say which is absent.
        return np.hstack([model.scores(batch) for batch in model.batches(records)])
