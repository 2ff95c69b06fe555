"""What to do where the validation rows are unlike the training rows, as later rows and other sessions are.

A date, a session or a news item explains much of the training rows and nothing of later ones. Worse, it takes over
effects from the columns that would carry forward, and its unseen values bias every later score.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.training.data.dataset import Dataset
from fieldwise.training.data.problem import Problem
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.tuning import starts
from fieldwise.training.tuning.folds import across_a_gap, with_unseen_as_rare
from fieldwise.training.tuning.trials import Trials, Tried, derivatives_of, full_scores, lowered
from fieldwise.training.tuning.variants import Variant, entries_of, parts_of

# A model stays in use for longer than the latest tenth lasts, so values are looked for across this share of the rows.
_GAP = 0.4
_SELDOM = 0.5  # A field is short-lived if its values recur less than half as often as they do among the training rows.
_GAIN_TO_STAY = 3e-3  # for a short-lived field, whose worth only falls as the model ages
_GAIN_TO_GO = 1e-3  # for fields that do recur, which users expect to see in the model
_RECENCIES = (2.0, 5.0, 12.0)  # from a mild tilt to little but the latest fifth
_GAIN_FOR_RECENCY = 1e-3  # in every fold; the weights cost rows, and less may be chance
_MOST_RETRIED = 8  # short-lived fields that each get a trial


def _open_fields(encoder: Encoder) -> dict[str, kinds.Kind]:
    """Gives the fields that may be left out: those that nothing declared asks for."""
    crossed: set[str] = set()
    for name, cross in encoder.crosses.items():
        if name not in encoder.inferred:
            crossed.update(cross.fields)
    inferred = [coder for coder in encoder.coders if coder.name in encoder.inferred]
    return {name: coder.kind for coder in inferred for name in coder.field_names if name not in crossed}


def _recurrence(fold: Problem, name: str, kind: kinds.Kind) -> float:
    """Gives how often a field's validation values were seen in training, relative to its training values."""
    number = fold.encoder.field_names.index(name)
    train, valid = (entries_of(part.rows, number) for part in parts_of(fold))
    if not (len(train.features) and len(valid.features)):
        return 1.0
    if isinstance(kind, kinds.Numeric):  # Any number within the range counts as seen.
        return float(np.mean((valid.values >= train.values.min()) & (valid.values <= train.values.max())))
    counts = np.bincount(train.features, minlength=fold.n_features)
    return float(np.mean(counts[valid.features] > 0) / max(np.mean(counts[train.features] > 1), 1e-9))


def _harmful(trials: Trials, linear: Tried, names: list[str]) -> list[str]:
    """Names the fields without whose terms the loss would be lower in every fold, to second order."""
    for number, fold in enumerate(linear.variant.compact):
        solver, valid = trials.solver_after(linear, number), parts_of(fold)[1]
        scores, (gradients, curvatures) = solver.score(valid.rows), derivatives_of(solver, valid)
        shares = curvatures / np.maximum(curvatures.sum(1, keepdims=True), 1e-30)
        harmful = []
        for name in names:
            is_other = valid.rows.fields != fold.encoder.field_names.index(name)
            terms = scores - solver.score(valid.rows.where(is_other))
            terms -= (shares * terms).sum(1, keepdims=True)  # The bias would take over their mean.
            if (terms * (curvatures * terms / 2 - gradients)).sum() < 0:
                harmful.append(name)
        names = harmful
    return names


def _short_lived(trials: Trials, folds: list[Problem], linear: Resolved) -> list[str]:
    """Names the fields whose values hardly recur, less any that pay even so."""
    fields, distant = _open_fields(folds[0].encoder), across_a_gap(folds[0], _GAP)
    recurrences = {name: _recurrence(distant, name, kind) for name, kind in fields.items()}
    seldom = sorted((name for name in fields if recurrences[name] < _SELDOM), key=recurrences.__getitem__, reverse=True)
    if not seldom or len(seldom) == len(folds[0].encoder.field_names):
        return []
    # A later time counts as the last one in training, and no trial would show that. So such fields just go.
    retried = [name for name in seldom if not isinstance(fields[name], kinds.Timestamp | kinds.Binned | kinds.Numeric)]
    whole = Variant([with_unseen_as_rare(distant)])
    bare = trials.one(whole.without(seldom), linear)
    to_beat = lowered(bare.loss, _GAIN_TO_STAY)
    staying = [
        name
        for name in retried[:_MOST_RETRIED]
        if trials.one(whole.without(set(seldom) - {name}), linear, to_beat).loss < to_beat
    ]
    return [name for name in seldom if name not in staying]


def _with_recency(trials: Trials, variant: Variant, judge: Resolved) -> Variant:
    """Weighs recent rows more and more, for as long as that lowers the loss in every period, and across a gap too."""
    with_gap = replace(variant, folds=[*variant.folds, across_a_gap(variant.folds[0], _GAP)])
    best = trials.one(with_gap, judge).result
    chosen = 0.0
    for recency in _RECENCIES:
        result = trials.one(with_gap.with_recency(recency), judge, best.loss).result
        to_beat = [lowered(loss, _GAIN_FOR_RECENCY) for loss in best.by_fold]
        if not (result.by_fold and to_beat and np.less(result.by_fold, to_beat).all()):
            break
        best, chosen = result, recency
    return variant.with_recency(chosen) if chosen else variant


def _levelled(trials: Trials, variant: Variant, linear: Resolved) -> Variant:
    """Tells every model the overall level of each validation period, as an offset.

    No setting can foresee that a week has more clicks. But one whose noise happens to lean that way would win.
    """
    tried, folds = trials.one(variant, linear), []
    for number, fold in enumerate(variant.folds):
        valid = parts_of(fold)[1]
        scores = full_scores(trials.solver_after(tried, number), parts_of(variant.compact[number])[1])
        shift = fold.objective.best_shift(scores, valid.observed)
        base_scores = np.zeros(scores.shape) + shift + (0 if valid.base_scores is None else valid.base_scores)
        folds.append(replace(fold, valid=Dataset.of(replace(valid, base_scores=base_scores.astype(np.float32)))))
    return replace(variant, folds=folds)


def _without_harmful(
    trials: Trials, variant: Variant, linear: Resolved, fm: Resolved
) -> tuple[Variant, dict[str, str]]:
    """Leaves out the fields whose values recur but whose effects do not, such as the day of the month.

    A field may be worth having for its interactions alone, so the `fm` must agree with the `linear` model.
    """
    names = [name for name in _open_fields(variant.encoder) if name not in variant.left_out]
    harmful = _harmful(trials, trials.one(variant, linear), names)
    if 0 < len(harmful) < len(variant.encoder.field_names) - len(variant.left_out):
        fewer = variant.without(harmful)
        if all(trials.one(fewer, judge).gains(trials.one(variant, judge), _GAIN_TO_GO) for judge in (linear, fm)):
            return fewer, dict.fromkeys(harmful, "its effect does not carry over to later rows")
    return variant, {}


def carrying_over(trials: Trials, folds: list[Problem], given: Settings) -> tuple[Variant, dict[str, str]]:
    """Gives the folds with only what carries over to their validation rows, and why each other field is left out."""
    linear, fm = starts.judges(folds[0], given)
    reasons = dict.fromkeys(_short_lived(trials, folds, linear), "its values do not recur in the validation rows")
    variant = Variant([with_unseen_as_rare(fold) for fold in folds]).without(reasons)
    if len(folds) < 2:  # Only periods make several folds, and what one of them shows may be chance.
        return variant, reasons
    if given.recency == AUTO:
        variant = _with_recency(trials, variant, linear if given.n_factors == 0 else fm)
    if not folds[0].objective.needs_groups:  # whose loss no level changes
        variant = _levelled(trials, variant, linear)
    variant, harmful = _without_harmful(trials, variant, linear, fm)
    return variant, reasons | harmful
