"""Choose how to treat the numbers that the user did not declare, by linear fits on the first rows."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.dataset import Dataset, Store
from fieldwise.training.data.passes import Passes
from fieldwise.training.data.problem import Problem
from fieldwise.training.settings import Resolved, Settings, names_in
from fieldwise.training.settings.groups import RegressionSettings
from fieldwise.training.tuning.folds import folds_of, n_independent
from fieldwise.training.tuning.trials import lowered, trial

_PILOT_CELLS = 1_500_000
_FEWEST_ROWS = 200
_MANY_ROWS = 200_000  # from which bins are preferred: the pilot has too few rows to do them justice
_MARGIN = 3e-3  # the relative gain for which a preferred treatment is given up
_NOISE = 0.3  # about the standard deviation, over rows or queries, of the relative gap between two treatments


class _Head(Table):
    def __init__(self, batches: list[Batch]) -> None:
        self._batches, self.names = batches, list(batches[0].columns)

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        return iter(self._batches)


def _head(data: Labelled, names: list[str]) -> tuple[list[Batch], int]:
    """The first rows, and a count of rows that stops at `_MANY_ROWS`."""
    head, n_rows, wanted = [], 0, _PILOT_CELLS // max(len(names), 30)
    for batch in data.batches(names):
        if n_rows < wanted:
            head.append(batch.take(np.arange(min(len(batch), wanted - n_rows))))
        if (n_rows := n_rows + len(batch)) >= _MANY_ROWS:
            break
    return head, n_rows


def _treatments(batch: Batch, names: list[str]) -> list[dict[str, kinds.Kind]]:
    """Skewed columns logged; none logged; and all in bins. A column of two values is left alone."""
    logged: dict[str, kinds.Kind] = {}
    for name in names:
        numbers = batch.cells(name).numbers()
        numbers = numbers[~np.isnan(numbers)]
        if len(np.unique(numbers)) > 2:
            is_skewed = np.mean((numbers - numbers.mean()) ** 3) > 1.5 * numbers.std() ** 3
            logged[name] = kinds.Numeric(log=bool(is_skewed))
    plain: dict[str, kinds.Kind] = dict.fromkeys(logged, kinds.Numeric())
    return [*([logged] if logged != plain else []), plain, dict.fromkeys(logged, kinds.Binned())]


def _loss(folds: list[Problem], fields: np.ndarray, settings: Settings) -> float:
    def part(data: Dataset | None) -> Dataset:
        assert data is not None
        return Dataset.of(replace(data.whole, rows=data.whole.rows.where(fields[data.whole.rows.fields])))

    folds = [replace(fold, train=part(fold.train), valid=part(fold.valid)) for fold in folds]
    rate = min(2 / fields.sum(), 0.3)
    linear = replace(settings, n_factors=0, learning_rate=rate, dropout=0.0, max_epochs=8, solver="adagrad")
    return min(trial(folds, Resolved.of(replace(linear, l2=l2, linear_l2=l2))).loss for l2 in (1.0, 20.0))


def choose_number_kinds(encoder: Encoder, data: Labelled, given: Settings) -> dict[str, kinds.Kind]:
    """New kinds for the inferred number columns of an encoder that has yet to learn."""
    planned = encoder.kinds()
    inferred = {name: kind for name, kind in planned.items() if name in encoder.inferred}
    numbers = [n for n, kind in inferred.items() if isinstance(kind, kinds.Numeric | kinds.Binned) and not kind.source]
    others = {n: kind for n, kind in planned.items() if type(kind) is kinds.Categorical and not kind.hash_size}
    others = {name: kind for name, kind in others.items() if kind.source in (None, *numbers)}
    if not numbers:
        return {}
    head, n_rows = _head(data, [*numbers, *(name for name, kind in others.items() if not kind.source)])
    treatments = _treatments(head[0], numbers) if n_rows >= _FEWEST_ROWS else [{}]
    if not treatments[0]:
        return {}
    if n_rows >= _MANY_ROWS:
        treatments.insert(0, treatments.pop())
    variants = {
        f"\0{number}\0{name}": replace(kind, source=name)  # type: ignore[call-arg]
        for number, treatment in enumerate(treatments)
        for name, kind in treatment.items()
    }
    columns = others | {name: kinds.Ignore() if name in treatments[0] else planned[name] for name in numbers} | variants
    kept = {name: getattr(given, name) for name in ("task", "n_jobs", "random_state", *names_in(RegressionSettings))}
    settings = Settings(**kept, early_stopping=False)
    # A fault in the rows is left for the fit to report. One label alone, as in a sorted file, decides nothing.
    with closing(Store()) as store, suppress(FieldwiseError):
        pilot = replace(data, table=_Head(head))
        planned_again = Encoder.plan(pilot.table, columns, None, pilot.not_features, settings.n_threads)
        problem = Passes().problem(planned_again, pilot, None, settings, store)
        folds, fields = folds_of(problem, settings, 2 * _PILOT_CELLS // len(columns)), problem.encoder.field_names
        losses = [
            _loss(
                folds,
                np.array([name not in variants or name.startswith(f"\0{i}\0") for name in fields]),
                replace(settings, early_stopping=True),
            )
            for i in range(len(treatments))
        ]
        margin = max(_MARGIN, _NOISE / np.sqrt(n_independent(folds)))
        return next(own for own, loss in zip(treatments, losses, strict=True) if loss <= lowered(min(losses), -margin))
    return {}
