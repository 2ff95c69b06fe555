"""Scores of rows given as dicts: those of `Model.scores`, bit for bit, without its cost for each call."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numba
import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.base_scores import log_exposures, read_base_scores
from fieldwise.features.encoder import Encoder
from fieldwise.features.records.encoder import Singles, batch_of, for_records
from fieldwise.features.records.values import Unusual
from fieldwise.features.target import Target
from fieldwise.features.unseen import FEWEST_VALUES, Watch, counter_for
from fieldwise.kernels import records as kernels
from fieldwise.kernels.simd import Lanes
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.scorer import Scorer
from fieldwise.rows import Rows
from fieldwise.tables.frames import is_one_row
from fieldwise.tables.sources import is_sparse_matrix

_SHORT_LIST = 10_000  # A longer list is scored in parts, on several threads.
_LARGEST_PLAIN = 1e30  # within a float32


@cache
def _lanes(count: int) -> Any:
    """Lanes with its type attached, which saves Numba from working that out in each call."""
    return SimpleNamespace(_numba_type_=numba.typeof(Lanes(count)))


def refuse_overflow(scores: np.ndarray, origin: str) -> np.ndarray:
    if not (finite := np.isfinite(scores).all(0)).all():
        raise FieldwiseError(f"{origin} {finite.argmin()} has values too large to score. Scale them down.")
    return scores


def _bound_kernel(scorer: Factorization, rows: Rows) -> tuple[Callable[[], bool], np.ndarray]:
    """A call that scores `rows` as they then are and says whether it could, and the array that it fills."""
    n_draws, _, n_fields, k = scorer.factors.shape
    pairs, scores = np.empty(len(rows)), np.empty((n_draws, len(rows)))
    parameters = scorer.bias, scorer.weights, scorer.factors, _lanes(k)
    if not scorer.field_aware:
        return partial(kernels.score_fm, rows.offsets, rows.features, rows.values, *parameters, pairs, scores), scores
    entries = rows.offsets, rows.features, rows.fields, rows.values
    scratch = np.empty((n_fields, n_fields * k), np.float32), np.empty(n_fields, np.int64), pairs
    return partial(kernels.score_ffm, *entries, *parameters, *scratch, scores), scores


def score_rows(scorer: Scorer, rows: Rows, origin: str = "row") -> np.ndarray:
    """Shape (draws, rows), for flat rows that are sorted by field."""
    if type(scorer) is Factorization:  # A subclass has its own rules.
        run, scores = _bound_kernel(scorer, rows)
        if run():
            return scores
    return refuse_overflow(scorer.score(rows), origin)


class _Workspace:
    """The arrays for one row of ids and numbers, kept since making them costs more than scoring the row."""

    def __init__(self, singles: Singles, scorer: Factorization) -> None:
        self.scorer, self.fill, self.rows = scorer, singles.fill, singles.blank(1)
        self.run, self.scores = _bound_kernel(scorer, self.rows)


# A thread takes a workspace out of its list while it uses it.
_IDLE: WeakKeyDictionary[Encoder, list[_Workspace]] = WeakKeyDictionary()


def _score_one(model: Model, records: list[dict], watch: Watch | None) -> np.ndarray | None:
    """None where the model or the row needs more than a workspace."""
    try:
        idle = _IDLE[model.encoder]
        space = idle.pop()
    except LookupError:
        encoder = for_records(model.encoder)
        if type(model.scorer) is not Factorization or not encoder.has_only_singles:
            return None
        idle, space = _IDLE.setdefault(model.encoder, []), _Workspace(encoder.singles, model.scorer)
    if space.scorer is not model.scorer:  # that of another model with the same encoder
        return None
    try:
        space.fill(records, space.rows, 0)
        if not space.run():
            return None
        if watch:
            watch(space.rows)
        return space.scores.copy()
    except Unusual:
        return None
    finally:
        idle.append(space)


def _base_scores(target: Target, records: list[dict]) -> np.ndarray | None:
    """Plain numbers are taken as they are. The table's rules read anything else, or say what is wrong with it."""
    offsets, exposures = (
        [record[name] for record in records] if name else [] for name in (target.offset, target.exposure)
    )
    is_plain = all(type(value) in (int, float) and abs(value) < _LARGEST_PLAIN for value in (*offsets, *exposures))
    if not is_plain or target.objective.n_outputs > 1 or min(exposures, default=0) < 0:
        return read_base_scores(batch_of(records, target.inputs, "row"), target)
    if not exposures:
        return np.array(offsets, float)
    logs = log_exposures(np.array(exposures, float))
    return np.array(offsets, float) + logs if offsets else logs


def score_records(model: Model, records: list[dict], watch: Watch | None = None) -> np.ndarray:
    """Shape (draws, rows), before the link. There must be a record, and each must have every column."""
    if len(records) > 1 or (scores := _score_one(model, records, watch)) is None:
        rows = for_records(model.encoder).encode(records)
        if watch:
            watch(rows)
        scores = score_rows(model.scorer, rows)
    target = model.target
    return model.with_base_scores(scores, _base_scores(target, records)) if target.exposure or target.offset else scores


def score_if_records(model: Model, data: Any) -> np.ndarray | None:
    """The scores of one dict or of a short list of them; None for any other data."""
    if isinstance(data, dict) and not is_sparse_matrix(data):
        if not is_one_row(data):
            return None
        records = [data if type(data) is dict else dict(data)]
    elif type(data) is list and (len(data) <= _SHORT_LIST or model.layout.is_sparse) and {*map(type, data)} == {dict}:
        records = data
    else:
        return None
    watch = counter_for(model.encoder).warn_if_most if len(records) >= FEWEST_VALUES else None
    try:
        return score_records(model, records, watch)
    except KeyError:  # The table's rules then match a column's name loosely, or say which is absent.
        return np.hstack([model.scores(batch) for batch in model.batches(records)])
