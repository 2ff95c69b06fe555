"""Tries fields that the user did not declare: bins beside numbers, a few crosses, and all crosses of a few ids."""

from __future__ import annotations

from dataclasses import replace
from math import comb

import numpy as np
import xxhash

from fieldwise.features import kinds
from fieldwise.features.coders.base import Coder
from fieldwise.features.vocabulary import KeyIndex
from fieldwise.training.settings import Resolved
from fieldwise.training.tuning import starts
from fieldwise.training.tuning.crosses import CrossFinder
from fieldwise.training.tuning.pattern import LARGE_GAIN, PatternSearch, moved, winner
from fieldwise.training.tuning.trials import Trials, Tried, derivatives_of, lowered
from fieldwise.training.tuning.variants import Variant, entries_of, parts_of

_N_BINS = 8  # The number itself gives the fine detail, and few bins leave a cross's cells many rows.
_MOST_BINNED = 40  # More numbers are a vector of measurements, for which bins double the cost and seldom pay.
_MOST_CROSSED_FIELDS = 64  # They have 2,016 pairs.
_MOST_DENSE_CROSSES = 130  # all pairs and triples of 9 fields, or all pairs of 16
_WORK_PER_CROSS_ENTRY = 150  # to count and encode it
_DENSE_EPOCHS = 30  # that the work must pay for: a few trials
_ROW_IN_ENTRIES = 6  # what a row costs beside its entries
_BINS_SHARE, _FINDING_SHARE, _DENSE_SHARE = 0.75, 0.15, 0.8  # of the budget: the most that each step may take
# The relative gains for which the model takes on more fields, which cost time and memory for as long as it lives.
_GAIN_FOR_BINS, _GAIN_FOR_CROSSES, _GAIN_FOR_ALL_CROSSES = 3e-4, 2e-3, 5e-3
_ONE_OF_MANY = (kinds.Categorical, kinds.Binned, kinds.Timestamp)  # each of their fields has one entry, of value 1


def _usable(variant: Variant, coder: Coder) -> list[str]:
    is_for_training = coder in variant.encoder.training_only
    return [name for name in coder.field_names if name not in variant.left_out and not is_for_training]


def _with_bins(variant: Variant) -> Variant | None:
    """Adds bins of each inferred number that has none, so that its effect can bend, and it can be crossed."""
    encoder, rows = variant.encoder, variant.folds[0].train.whole.rows
    has_features = {coder.source for coder in encoder.coders if isinstance(coder.kind, _ONE_OF_MANY)}
    numbers = [
        coder
        for coder in encoder.coders
        if isinstance(coder.kind, kinds.Numeric) and coder.name in encoder.inferred and _usable(variant, coder)
        if coder.source not in has_features
    ]
    if len(numbers) > _MOST_BINNED:
        return None
    binned = {
        variant.free_name(f"{coder.name}.bins"): (coder.name, kinds.Binned(source=coder.source, n_bins=_N_BINS))
        for coder in numbers
        if len(np.unique(entries_of(rows, encoder.starts()[coder.name][1]).values)) > 2
    }
    return variant.with_bins(binned) if binned else None


def _codes(variant: Variant, with_valid: bool) -> dict[str, np.ndarray]:
    """Numbers from 0 the values of each field that can be crossed, in the first fold's rows.

    A field that splits the rows just as an earlier one does, such as a name beside its code, is left out.
    """
    encoder, parts = variant.encoder, parts_of(variant.folds[0])[: 1 + with_valid]
    coders = sorted((c for c in encoder.coders if isinstance(c.kind, _ONE_OF_MANY)), key=lambda coder: coder.size)
    names = {name for coder in coders[:_MOST_CROSSED_FIELDS] for name in _usable(variant, coder)}
    codes, seen = {}, set()
    for number, name in enumerate(encoder.field_names):
        if name in names:
            features = np.concatenate([part.rows.features[part.rows.fields == number] for part in parts])
            index = KeyIndex()
            own = index.add(features.astype(np.uint64))  # in order of first appearance, so that twins are equal
            if index.size > 1 and (digest := xxhash.xxh3_128_digest(own.data)) not in seen:
                seen.add(digest)
                codes[name] = own
    return codes


def _found_crosses(
    trials: Trials, best: Tried, source: Variant, are_alike: bool, most: int, work: float
) -> list[kinds.Cross]:
    """Finds crosses of the fields of `source` that would help `best`, which has the same rows."""
    codes = _codes(source, with_valid=not are_alike)
    if len(codes) < 2:
        return []
    solver, parts = trials.solver_after(best), parts_of(best.variant.compact[0])[: 1 if are_alike else 2]
    gradients, curvatures = map(np.hstack, zip(*(derivatives_of(solver, part) for part in parts), strict=True))
    names, sizes = list(codes), [int(own.max()) + 1 for own in codes.values()]
    finder = CrossFinder(list(codes.values()), sizes, gradients, curvatures, len(parts[0]), trials.n_threads)
    found = finder.find(most, work)
    trials.spent += finder.spent
    return [kinds.Cross(*(names[number] for number in members), order=len(members)) for members in found]


def _with_found(best: Variant, source: Variant, crosses: list[kinds.Cross]) -> Variant:
    """Adds the crosses to the fields of `best`, with any of the bins of `source` that they need."""
    needed = {name for cross in crosses for name in cross.fields}
    unused = source.added.keys() - best.added.keys() - needed
    base = replace(source.without(unused), left_out=best.left_out) if unused else source
    base = replace(base, added={name: kind for name, kind in source.added.items() if name not in unused})
    return base.with_crosses({base.free_name("×".join(cross.fields)): cross for cross in crosses})


def with_few(pattern: PatternSearch, best: Tried, are_alike: bool, most_crosses: int) -> tuple[Tried, Variant]:
    """Tries bins, and then the crosses that are found. Gives the best trial, and the fields to offer another solver.

    That solver learns a prior for each field, so bins do it no harm. Crosses cost it many sweeps, and must matter.
    """
    trials, settings = pattern.trials, best.settings
    binned, offered = _with_bins(best.variant), best.variant
    if binned and len(best.result.losses) * trials.epoch_work(binned, settings) < _BINS_SHARE * trials.budget:
        tried, offered = trials.one(binned, settings, best.loss), binned
        best = tried if tried.gains(best, _GAIN_FOR_BINS) else best
    source = binned or best.variant
    crosses = _found_crosses(trials, best, source, are_alike, most_crosses, _FINDING_SHARE * trials.budget)
    if not crosses:
        return best, offered
    crossed = _with_found(best.variant, source, crosses)
    tried = trials.one(crossed, settings, best.loss)
    if not tried.gains(best, _GAIN_FOR_CROSSES):
        # More fields make each step larger, and give more to overfit.
        calmer = moved(settings, {"l2": 1, "learning_rate": -1}, pattern.grids)
        tried = trials.one(crossed, calmer, best.loss)
        if tried.gains(best, _GAIN_FOR_CROSSES):
            best = winner(best, [trials.one(best.variant, calmer, best.loss)], {})
    if not tried.gains(best, _GAIN_FOR_CROSSES):
        return best, offered
    return tried, crossed if tried.gains(best, LARGE_GAIN) else offered


def with_all_crosses(pattern: PatternSearch, best: Tried, plain: Variant, linear: Resolved) -> Tried:
    """Tries the linear model on all pairs of the `plain` fields, and if they are few, on all triples too.

    Where ids are sparse and nested, each cross knows a little and none stands out, but their sum is hard to beat.
    """
    trials, names = pattern.trials, list(_codes(plain, with_valid=False))
    crosses, n_crosses = {}, 0
    for name, order in ("pairs", 2), ("triples", 3):
        if len(names) > order and n_crosses + comb(len(names), order) <= _MOST_DENSE_CROSSES:
            crosses[plain.free_name(name)] = kinds.Cross(*names, order=order)
            n_crosses += comb(len(names), order)
    encoding = _WORK_PER_CROSS_ENTRY * n_crosses * plain.n_rows
    epoch_work = trials.epoch_work(plain, linear) * (1 + n_crosses / (plain.compact[0].width + _ROW_IN_ENTRIES))
    if not crosses or encoding + _DENSE_EPOCHS * epoch_work > _DENSE_SHARE * trials.budget:
        return best
    trials.spent += encoding
    dense = plain.with_crosses(crosses)
    # More terms share the same signal, so each starts with a firmer penalty.
    start = moved(starts.linear(dense.compact[0], linear, pattern.grids), {"linear_l2": 1}, pattern.grids)
    tried = trials.one(dense, start, lowered(best.loss, -LARGE_GAIN))
    if not best.gains(tried, LARGE_GAIN):
        tried = pattern.descend(tried, _DENSE_SHARE / 2)
    return tried if tried.gains(best, _GAIN_FOR_ALL_CROSSES) else best
