"""Read a table twice: to learn its encoder and labels, and to encode it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed, warn
from fieldwise.features.encoder import CrossChoice, Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import LabelSurvey, Target, as_label
from fieldwise.models.scorer import Link
from fieldwise.tables.table import Batch
from fieldwise.training.data.dataset import Dataset, Examples, Piece, Store
from fieldwise.training.data.splits import Split
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings


@dataclass(frozen=True)
class Scaling:
    """Solvers see a regression's targets standardised, and weights that average 1 for each row or trial."""

    center: float = 0.0
    spread: float = 1.0
    class_weights: tuple[float, float] = (1.0, 1.0)
    mean_weight: float = 1.0

    def __call__(self, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        negative, positive = self.class_weights
        if negative != positive:
            both = negative * (1 - targets) + positive * targets
            targets, weights = positive * targets / np.where(both > 0, both, 1), weights * both
        return (targets - self.center) / self.spread, weights / self.mean_weight


@dataclass
class Totals:
    """Sums over rows, which can be added across parts of a table."""

    n_rows: int = 0
    n_trials: float = 0.0
    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0  # around the mean

    @classmethod
    def of(cls, targets: np.ndarray, weights: np.ndarray, n_trials: float) -> Totals:
        mean = (weights * targets).sum() / (weights.sum() or 1)
        return cls(
            len(targets), n_trials, float(weights.sum()), float(mean), float((weights * (targets - mean) ** 2).sum())
        )

    def __add__(self, other: Totals) -> Totals:
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / (weight or 1)
        squares = self.squares + other.squares + gap**2 * self.weight * share
        return Totals(
            self.n_rows + other.n_rows, self.n_trials + other.n_trials, weight, self.mean + gap * share, squares
        )

    def scaling(self, target: Target, class_weight: Mapping[Any, float] | str | None) -> Scaling:
        if not self.weight > 0:
            raise FieldwiseError("Every row has a weight of zero, so there is nothing to learn. Check the weights.")
        if target.task == "regression":
            return Scaling(
                self.mean, (self.squares / self.weight) ** 0.5 or 1.0, mean_weight=self.weight / self.n_trials
            )
        negative = positive = 1.0
        if class_weight == "balanced" and 0 < self.mean < 1:
            negative, positive = 0.5 / (1 - self.mean), 0.5 / self.mean
        elif isinstance(class_weight, Mapping):
            given, labels = (
                {as_label(key): value for key, value in class_weight.items()},
                list(map(as_label, target.labels)),
            )
            if unknown := [label for label in given if label not in labels]:
                raise FieldwiseError(f"class_weight names {listed(unknown)}, but the labels are {listed(labels)}.")
            negative, positive = (float(given.get(label, 1)) for label in labels)
        factor = negative * (1 - self.mean) + positive * self.mean
        if not factor > 0:
            raise FieldwiseError("class_weight gives every row a weight of zero. Raise it.")
        return Scaling(
            0.0, 1.0, (negative, positive), (factor if negative != positive else 1) * self.weight / self.n_trials
        )


@dataclass
class Problem:
    """What a solver works on."""

    encoder: Encoder
    target: Target
    train: Dataset
    valid: Dataset | None
    scaling: Scaling
    totals: Totals = field(default_factory=Totals)
    is_split: bool = False  # whether `valid` was taken from the training table
    moved: np.ndarray | None = None  # in an update: the new number of each feature, or −1
    only_features: np.ndarray | None = None  # in a trial: the encoder's features that the rows number

    @property
    def n_features(self) -> int:
        return self.encoder.n_features if self.only_features is None else len(self.only_features)

    def column_starts(self) -> np.ndarray:
        starts = np.array([feature for feature, _ in self.encoder.starts().values()])
        return starts if self.only_features is None else np.searchsorted(self.only_features, starts)

    @property
    def is_regression(self) -> bool:
        return self.target.task == "regression"

    @property
    def mean(self) -> float:
        """Of the targets that solvers see."""
        return float(self.scaling(np.array(self.totals.mean), np.array(1.0))[0])

    def shown(self, loss: float) -> float:
        """A mean loss as users know it: log loss, or RMSE in the target's units."""
        return float(loss**0.5 * self.scaling.spread if self.is_regression else loss)

    def unsplit(self) -> Problem:
        """The problem with all of the training table to train on, and no validation."""
        train = self.train + self.valid if self.is_split and self.valid else self.train
        return replace(self, train=train, valid=None, is_split=False)

    def link(self, name: str, settings: Settings) -> Link:
        """From a solver's scores to predictions. Kept negatives stand for 1 / rate as many."""
        if self.is_regression:
            return Link("identity", self.scaling.center, self.scaling.spread)
        if name != "logistic" and settings.negative_sampling_rate != 1:
            raise FieldwiseError(
                f"negative_sampling_rate needs a gradient solver. With {settings.solver}, use weights."
            )
        return Link(name, float(np.log(settings.negative_sampling_rate)))


def learn(
    encoder: Encoder,
    data: Labelled,
    observers: list[LabelSurvey | Split],
    settings: Settings,
    progress: Progress,
    forget_after: int | None = None,
    default_crosses: CrossChoice | None = None,
) -> tuple[np.ndarray, int]:
    """The first pass. Returns the encoder's renumbering, and the number of rows."""
    n_rows, also = (0, [name for name in (settings.validation_time, settings.validation_group) if name and observers])

    def read(names: list[str]) -> Iterator[Batch]:
        nonlocal n_rows
        is_first = not n_rows
        progress.stage("Reading" if is_first else "Counting pairs", n_rows or None)
        for batch in data.batches([*names, *also]):
            for observer in observers if is_first else ():
                observer.observe(batch)
            n_rows += len(batch) * is_first
            progress.advance(len(batch))
            yield batch
        if not n_rows:
            raise FieldwiseError(f"{data.table.label} has no rows (0 sample(s)) to learn from.")

    return encoder.learn(read, forget_after, settings.n_threads, default_crosses), n_rows


def encode(
    encoder: Encoder,
    data: Labelled,
    target: Target,
    store: Store,
    split: Split | None,
    settings: Settings,
    progress: Progress,
) -> tuple[list[Piece], list[Piece], Totals]:
    """The second pass: pieces to train on, and pieces held out. Rows are shuffled within their batch."""
    kept: list[Piece] = []
    held: list[Piece] = []
    totals, rng = Totals(), settings.random(3)
    for batch in data.batches([*encoder.sources, *(split.columns if split else ())]):
        examples = Examples(encoder.encode(batch, settings.n_threads), *data.outcomes(batch, target))
        counts = examples.weights > 0
        n_trials = batch.cells(data.trials).numbers()[counts].sum() if data.trials else counts.sum()
        totals += Totals.of(examples.targets, examples.weights, float(n_trials))
        is_held = split.held_out(batch, examples.targets * counts) if split else np.zeros(len(batch), bool)
        kept += store.write(examples.take(rng.permutation(np.flatnonzero(counts & ~is_held))))
        held += store.write(examples.take(rng.permutation(np.flatnonzero(counts & is_held))))
        progress.advance(len(batch))
    return kept, held, totals


class Passes:
    """The steps that read a table. These read it in this process; distributed/ has workers do it."""

    def plan(self, data: Labelled, settings: Settings) -> Encoder:
        return Encoder.plan(data.table, settings.columns, settings.fields, data.columns, settings.n_threads)

    def learn(
        self,
        encoder: Encoder,
        data: Labelled,
        observers: list[LabelSurvey | Split],
        settings: Settings,
        progress: Progress,
        default_crosses: CrossChoice | None,
    ) -> int:
        return learn(encoder, data, observers, settings, progress, None, default_crosses)[1]

    def encode(
        self,
        encoder: Encoder,
        data: Labelled,
        target: Target,
        store: Store,
        split: Split | None,
        settings: Settings,
        progress: Progress,
    ) -> tuple[list[Piece], list[Piece], Totals]:
        return encode(encoder, data, target, store, split, settings, progress)


def prepare(
    data: Labelled,
    valid: Labelled | None,
    settings: Settings,
    store: Store,
    progress: Progress,
    target: Target | None = None,
    positive: Any = None,
    default_crosses: CrossChoice | None = None,
    passes: Passes = Passes(),  # noqa: B008
) -> Problem:
    """A problem with a new encoder. Unless the `target` is given, its task and labels come from the data."""
    if data.trials:
        if settings.task == "regression":
            raise FieldwiseError("Trials count the chances of a click, so they are for classification. Use weights.")
        target = Target(data.target, "classification", (0, 1))
    encoder = passes.plan(data, settings)
    survey = LabelSurvey(data.target, settings.task, data.given.is_text and data.target in data.given.names)
    split = Split(settings) if valid is None else None
    observers = [observer for observer in (split, None if target else survey) if observer]
    n_rows = passes.learn(encoder, data, observers, settings, progress, default_crosses)
    weight, trials = (name if name in data.given.names else None for name in (data.weight, data.trials))
    target = replace(target or survey.target(positive), name=data.target, weight=weight, trials=trials)
    if target.task == "regression" and (settings.class_weight or settings.negative_sampling_rate != 1):
        raise FieldwiseError("class_weight and negative_sampling_rate are for classification. Remove them.")
    progress.columns(encoder)

    progress.stage("Encoding", n_rows)
    kept, held, totals = passes.encode(encoder, data, target, store, split, settings, progress)
    store.rescale = scaling = totals.scaling(target, settings.class_weight)
    if valid is not None:
        progress.stage("Encoding the validation rows")
        held = passes.encode(encoder, valid, target, store, None, settings, progress)[0]
        if not held:
            raise FieldwiseError(f"{valid.table.label} has no rows to validate on.")
    elif not (kept and held and settings.early_stopping):
        # Joined as a refit joins them, so that a fit for its number of epochs gives the same bits.
        if split and split.columns and settings.early_stopping:
            warn(f"{listed(split.columns)} has too few values to split by, so no rows are held out for validation.")
        kept, held = kept + held, []
    is_split = bool(held) and valid is None
    return Problem(
        encoder, target, Dataset(store, kept), Dataset(store, held) if held else None, scaling, totals, is_split
    )
