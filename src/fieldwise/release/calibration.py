"""A rising correction of the raw score, fitted to fresh rows by the model's own loss.

There are three forms, each a special case of the next: a shift; a line, which is Platt's scaling or for several
classes a temperature; and a curve of straight pieces. A richer one is taken only if it wins under cross-validation.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np
from scipy.optimize import minimize

from fieldwise.errors import FieldwiseError, warn
from fieldwise.evaluation.outcomes import warn_of_unused_weights
from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.objectives import Objective
from fieldwise.objectives.base import Observed
from fieldwise.objectives.links import INVERSE_LINKS, Link, mean_of_draws

_FEWEST_ROWS = 20
_KNOTS = (0.1, 0.3, 0.5, 0.7, 0.9)  # quantiles of the scores, closer at the ends, where a line is most often wrong
_ROWS_FOR_A_CURVE = 1000  # so that each end has 100
_FOLDS = 3
_MOST_SCORES_TO_CHOOSE = 60_000  # A gain that so many rows do not show is not worth a richer form.
_LEAST_SLOPE = 0.01  # It keeps the rows' order, which a flat piece would lose.
_PRIOR = 0.1  # in rows' losses, for a change of 1. It only keeps finite what the rows leave open.
_STEP = 1e-4  # of the raw score, for a derivative by finite differences


@dataclass(frozen=True)
class _Scored:
    """Rows with their raw scores. Those leave out the base scores, which no correction touches."""

    raw: np.ndarray  # (draws or classes, rows)
    observed: Observed
    objective: Objective
    link: Link

    def take(self, rows: np.ndarray) -> _Scored:
        return replace(self, raw=self.raw[:, rows], observed=self.observed.take(rows))

    @property
    def unit(self) -> float:
        """The size of a large change in a raw score."""
        return self.link.scale if self.objective.standardizes else 1.0

    def _with_base(self, raw: np.ndarray) -> np.ndarray:
        return raw if self.observed.base_scores is None else raw + self.observed.base_scores.T

    def losses(self, raw: np.ndarray) -> np.ndarray:
        inverse, raw = INVERSE_LINKS[self.link.name], self._with_base(raw)
        predictions = inverse(raw.T) if self.objective.n_outputs > 1 else mean_of_draws(inverse(raw))
        return self.objective.losses(predictions, self.observed.targets)

    def mean_loss(self, raw: np.ndarray) -> float:
        return float(np.average(self.losses(raw), weights=self.observed.weights))

    def gradients(self, raw: np.ndarray) -> np.ndarray:
        """Gives each loss's derivatives by the raw scores. Draws share theirs equally."""
        if self.link.name == self.objective.link and len(raw) == self.objective.n_outputs:
            raw = self._with_base(raw)
            return np.atleast_2d(self.objective.gradients(raw.T if len(raw) > 1 else raw[0], self.observed.targets).T)
        step = _STEP * self.unit
        return np.broadcast_to((self.losses(raw + step) - self.losses(raw - step)) / (2 * step * len(raw)), raw.shape)


@dataclass(frozen=True)
class _Correction:
    """raw′ = raw + shift + Σ tilt · (the part of raw − centre that lies in each piece)"""

    form: str
    centre: float
    edges: np.ndarray  # of the pieces, from −∞ to ∞; none for a shift
    shifts: np.ndarray  # one for each class
    tilts: np.ndarray  # each piece's slope, less 1

    def pieces(self, raw: np.ndarray) -> Iterator[np.ndarray]:
        for low, high in zip(self.edges[:-1], self.edges[1:], strict=True):
            yield raw.clip(low, high) - np.clip(self.centre, low, high)

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        return sum(map(np.multiply, self.tilts, self.pieces(raw)), raw + self.shifts[:, None])

    def applied_to(self, link: Link) -> Link:
        """The line through the centre's piece goes into the offset and the scale, and the other pieces bend it."""
        slopes, knots = 1 + self.tilts if len(self.tilts) else np.ones(1), self.edges[1:-1]
        slope = float(slopes[np.searchsorted(knots, self.centre)])
        start = self.shifts + self.centre * (1 - slope)
        offset = (start + slope * np.asarray(link.offset)).tolist()
        # Below the centre a bend acts on the scores under its knot, and above it on those over.
        sides = np.where(knots < self.centre, -1.0, 1.0)
        bends = zip(start[0] + slope * knots, sides, np.diff(slopes) / slope, strict=True)
        return replace(
            link,
            offset=offset if len(offset) > 1 else offset[0],
            scale=link.scale * slope,
            bends=tuple(tuple(map(float, bend)) for bend in bends),
        )


def _fitted(form: str, rows: _Scored) -> _Correction:
    n_shifts, weights = rows.objective.n_outputs, rows.observed.weights / rows.observed.weights.sum()
    knots = np.unique(np.quantile(rows.raw, _KNOTS)) if form == "curve" else np.empty(0)
    edges = np.empty(0) if form == "shift" else np.r_[-np.inf, knots, np.inf]
    start = _Correction(form, float(rows.raw.mean()), edges, np.zeros(n_shifts), np.zeros(max(len(edges) - 1, 0)))
    pieces, first_loss = list(start.pieces(rows.raw)), rows.mean_loss(rows.raw) or 1.0
    prior = _PRIOR / len(weights)

    def correction(values: np.ndarray) -> _Correction:
        return replace(start, shifts=rows.unit * values[:n_shifts], tilts=values[n_shifts:])

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        raw = correction(values)(rows.raw)
        gradients = rows.gradients(raw) * weights
        by_shift = rows.unit * gradients.reshape(n_shifts, -1).sum(1)
        by_value = np.r_[by_shift, [(gradients * piece).sum() for piece in pieces]]
        return rows.mean_loss(raw) / first_loss + prior * values @ values / 2, by_value / first_loss + prior * values

    bounds = [(None, None)] * n_shifts + [(_LEAST_SLOPE - 1, None)] * len(pieces)
    return correction(minimize(cost, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds).x)


def _best_form(rows: _Scored) -> str:
    """A form replaces a simpler one if its loss on rows that it was not fitted to is lower by a standard error."""
    order = np.random.default_rng(0).permutation(rows.raw.shape[1])
    rows = rows.take(order[: max(_MOST_SCORES_TO_CHOOSE // len(rows.raw), _ROWS_FOR_A_CURVE)])
    weights = rows.observed.weights / rows.observed.weights.sum()
    fold_of = np.arange(len(weights)) % _FOLDS
    # A curve of the whole score would not keep a prediction in proportion to its exposure.
    can_bend = rows.objective.n_outputs == 1 and rows.observed.base_scores is None and len(weights) >= _ROWS_FOR_A_CURVE

    def held_out_losses(form: str) -> np.ndarray:
        raw = np.empty_like(rows.raw)
        for fold in range(_FOLDS):
            is_held = fold_of == fold
            raw[:, is_held] = _fitted(form, rows.take(np.flatnonzero(~is_held)))(rows.raw[:, is_held])
        return rows.losses(raw)

    best, best_losses = "shift", held_out_losses("shift")
    for form in ["line", "curve"][: 1 + can_bend]:
        losses = held_out_losses(form)
        gain = weights @ (best_losses - losses)
        if gain > np.linalg.norm(weights * (best_losses - losses - gain)):
            best, best_losses = form, losses
    return best


def _scored(model: Model, data: Labelled, n_threads: int) -> _Scored:
    bare = replace(model, target=replace(model.target, exposure=None, offset=None))
    scores, observed = [], []
    for batch in data.batches(model.encoder.sources):
        observed.append(data.outcomes(batch, model.target))
        scores.append(bare.scores(batch, n_threads))
    if (n_rows := sum(np.count_nonzero(part.weights) for part in observed)) < _FEWEST_ROWS:
        raise FieldwiseError(f"{data.table.label} has {n_rows} rows with any weight. Give {_FEWEST_ROWS} or more.")
    link, joined = model.link, Observed.joined(observed)
    rows = _Scored(link.raw(np.hstack(scores).T).T, joined, model.objective, link).take(np.flatnonzero(joined.weights))
    if not np.ptp(rows.observed.targets):
        raise FieldwiseError(f"All rows of {data.table.label} have the same target. Calibrate on more varied rows.")
    return rows


def calibrated(model: Model, data: Labelled, n_threads: int = 1) -> Model:
    """Gives the model with a correction that suits `data`, in place of any that it had."""
    model = model.uncalibrated()
    rows = _scored(model, data, n_threads)
    warn_of_unused_weights(model, data, "This calibration leaves")
    correction = _fitted(_best_form(rows), rows)
    rate = model.settings.get("negative_sampling_rate") or 1
    if rate < 1 and correction.shifts[0] > -np.log(rate) / 2:
        warn("These rows seem to lack negatives, as those of training did. Calibrate on rows that were not sampled.")
    targets = rows.observed.targets
    losses = [model.objective.reported(rows.mean_loss(raw)) for raw in (rows.raw, correction(rows.raw))]
    return replace(
        model,
        link=correction.applied_to(model.link).covering(targets.min(), targets.max()),
        calibration={"form": correction.form, "n_rows": len(targets), "losses": losses, "link": asdict(model.link)},
    )


def check_can_calibrate(model: Model) -> None:
    if model.target.task == "ranking" or model.objective.needs_groups:
        raise FieldwiseError("This model's scores only put rows in order, so it has no calibration. Leave it as it is.")
