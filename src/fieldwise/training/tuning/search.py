"""Chooses what the user left open, from the training rows alone. docs/internals/search.md describes the steps.

The budget counts work and not seconds, so the choices are the same on any number of threads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.features.kinds import Cross, Kind, kind_as_dict
from fieldwise.training import registry
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.splits import FEWEST_ROWS, is_worth_refitting
from fieldwise.training.loop import as_shown, metrics_in
from fieldwise.training.monitor import loss_of_a_constant
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.tuning import added_fields, checks, drift, starts
from fieldwise.training.tuning.choice import Choice
from fieldwise.training.tuning.effort import EFFORTS
from fieldwise.training.tuning.folds import FOLDS, folds_of, is_random
from fieldwise.training.tuning.pattern import LARGE_GAIN, PatternSearch, winner
from fieldwise.training.tuning.race import winning_challenger
from fieldwise.training.tuning.trials import WORK_PER_EPOCH, Trials, Tried, lowered
from fieldwise.training.tuning.variants import Variant

_TRIAL_EPOCHS = 60  # The rows are sampled until the budget pays for this many epochs: a dozen trials.
_MOST_ENTRIES = 20_000_000  # in the trials' rows, which are in memory a few times over
_FEWEST_TRIAL_ROWS = 10 * FEWEST_ROWS
_ROWS_FOR_ONE_FOLD = 30_000  # A smaller table is cross-validated, so that each epoch of a trial is several.
_FEWEST_ROWS_FOR_FIELDS = 1000  # In fewer, validation cannot tell a useful field from a lucky one.
# The shares of the budget for each descent. The last has what is left, and is spared where another solver wins.
_LINEAR_SHARE, _FACTORS_SHARE, _SECOND_SHARE = 0.1, 0.35, 0.2
_HUGE_GAIN = 0.05  # more than any tuning of the factors makes up on the linear model
_LIKE_A_CONSTANT = {"learning_rate": 1e-4, "l2": 1000.0, "linear_l2": 1000.0}  # the ends of their grids


def is_open(settings: Settings) -> bool:
    """Says whether any of the main settings is left to be chosen."""
    return AUTO in (settings.n_factors, settings.learning_rate, settings.l2)


def is_searched(settings: Settings) -> bool:
    return is_open(settings) and bool(registry.solver_class(settings).grids(settings))


def _constant_loss(variant: Variant, metric: Any = None) -> float:
    return float(np.mean([loss_of_a_constant(fold, metric) for fold in variant.folds]))


def _values(settings: Resolved, given: Settings) -> dict[str, Any]:
    values = settings.reported()
    if not settings.n_factors:  # They then change nothing, and should not seem to.
        idle = {"l2": settings.linear_l2, "dropout": 0.0}
        values |= {name: value for name, value in idle.items() if getattr(given, name) == AUTO}
    return values


class _Search:
    def __init__(self, problem: Problem, given: Settings, progress: Progress) -> None:
        self.problem, self.given, self.effort = problem, given, EFFORTS[given.effort]
        solver_class, n_rows = registry.solver_class(given), problem.totals.n_rows
        self.grids = solver_class.grids(given)
        self.start = starts.for_trials(problem, given if solver_class.has_quick_trials else starts.default_fm(given))

        row_work = registry.solver_class(self.start).row_work(problem, self.start)
        self.epoch_work = n_rows * row_work + WORK_PER_EPOCH
        budget = self.effort.budget(self.epoch_work * np.clip(_ROWS_FOR_ONE_FOLD / n_rows, 1, FOLDS))
        most_rows = min(budget / row_work / _TRIAL_EPOCHS, _MOST_ENTRIES / (problem.width + 1))
        self.folds = folds_of(problem, given, int(max(most_rows, _FEWEST_TRIAL_ROWS)))
        self.share_seen = max((fold.train.n_rows / n_rows for fold in self.folds), default=0)
        self.is_sampled = self.share_seen < 0.5
        # After a sample, the checks on all rows take the other half.
        self.trials = Trials(budget / 2 if self.is_sampled else budget, given.n_threads, progress)
        self.pattern = PatternSearch(self.trials, self.grids)
        self.are_alike = is_random(problem, given)
        self.left_out: dict[str, str] = {}

    def as_in_use(self) -> Variant:
        if self.are_alike or self.problem.totals.n_rows < _FEWEST_ROWS_FOR_FIELDS:
            return Variant(self.folds)
        variant, self.left_out = drift.carrying_over(self.trials, self.folds, self.given)
        self.trials.spent /= 2  # The settings keep most of their budget.
        return variant

    @property
    def may_be_linear(self) -> bool:
        """Recommending needs vectors. So do later updates, and the one epoch of a first one cannot show their worth."""
        given = self.given
        return given.n_factors == AUTO and not (given.user and given.item) and given.max_epochs != 1

    @property
    def may_add_fields(self) -> bool:
        given, encoder = self.given, self.problem.encoder
        is_wanted = given.crosses == AUTO and given.n_factors != 0 and self.effort.most_crosses > 0
        # An FM recommends by vectors of users and of items, which a cross of the two would not have.
        needs_vectors = given.model == "fm" and given.user and given.item
        is_possible = not (encoder.crosses or encoder.sparse or needs_vectors)
        return is_wanted and is_possible and self.problem.totals.n_rows >= _FEWEST_ROWS_FOR_FIELDS

    def first_descents(self, variant: Variant) -> tuple[Tried, Tried, Tried | None]:
        """Gives the best trial with the given fields, that of the defaults, and the best linear one if it may win."""
        trials, start, linear = self.trials, self.start, None
        if not start.n_factors or "linear_l2" in self.grids or self.may_be_linear:
            linear = trials.one(variant, starts.linear(variant.compact[0], start, self.grids))
            linear = self.pattern.descend(linear, _LINEAR_SHARE if start.n_factors else 1)
            if not start.n_factors:
                return linear, linear, None
            start = replace(start, linear_l2=linear.settings.linear_l2)
        openings = starts.openings(start, linear.settings if linear else None, self.grids)
        linear = linear if self.may_be_linear else None
        far_behind = lowered(linear.loss, -_HUGE_GAIN) if linear else np.inf
        best = first = trials.one(variant, start, far_behind)
        others = trials.run(variant, openings, min(best.loss, far_behind), _FACTORS_SHARE * trials.budget)
        best = winner(best, others, self.grids)
        if best.loss <= far_behind:
            best = self.pattern.descend(best, max(_LINEAR_SHARE + _FACTORS_SHARE - trials.share_spent, 0.1))
        return winner(best, [linear] if linear else [], {}), first, linear

    def challenger(self, variant: Variant, best: Tried) -> Choice | None:
        won = winning_challenger(variant, best, self.given, self.effort.allowance(self.epoch_work))
        if won is None:
            return None
        values, result = won
        n_valid_rows = sum(fold.valid.n_rows for fold in variant.folds if fold.valid)
        loss = float(np.mean([as_shown(record)["valid_loss"] for record in result.records]))
        by_fold = [found for found in map(metrics_in, result.records) if found]
        metrics = {name: float(np.mean([found[name] for found in by_fold])) for name in (by_fold or [{}])[0]}
        quality = {
            "loss": loss,
            "metrics": metrics,
            "baseline_loss": _constant_loss(variant),
            "n_valid_rows": n_valid_rows,
        }
        return replace(self.choice(variant, values), quality=quality)

    def no_worse_than_a_constant(self, best: Tried) -> Tried:
        if best.loss <= _constant_loss(best.variant, self.given.eval_metric):
            return best
        changes: dict[str, Any] = {name: value for name, value in _LIKE_A_CONSTANT.items() if name in self.grids}
        return winner(best, [self.trials.one(best.variant, replace(best.settings, **changes))], {})

    def _for_all_rows(self, kind: Kind) -> Kind:
        """A cross keeps about as many combinations of all rows as it had, and paid for, in a sample."""
        if not (self.is_sampled and isinstance(kind, Cross)):
            return kind
        return Cross(*kind.fields, order=kind.order, min_count=int(1 / self.share_seen) + 1)

    def choice(self, variant: Variant, values: dict[str, Any]) -> Choice:
        added = {name: kind_as_dict(self._for_all_rows(kind)) for name, kind in variant.added.items()}
        recency = {"recency": variant.recency} if variant.recency else {}
        return Choice(values | recency, added=added, left_out=self.left_out)

    def after_a_sample(self, best: Tried, first: Tried, linear: Tried | None) -> Choice:
        """Interactions may show only in more rows, and the settings that a sample chose would then stifle them.

        So where it showed none, the `first` trial's settings lead unless they did far worse, and its choice is a check.
        """
        given, leader, others = self.given, best.settings, []
        without_pairs = min(_constant_loss(best.variant, given.eval_metric), linear.loss if linear else np.inf)
        if first.settings.n_factors and best is not first and best.loss > lowered(without_pairs, LARGE_GAIN):
            in_order = (best, first) if best.gains(first, _HUGE_GAIN) else (first, best)
            leader, others = in_order[0].settings, [_values(in_order[1].settings, given)]
        changes = others + checks.changes(leader, checks.AFTER_A_SAMPLE if leader.n_factors else [], self.grids)
        most = self.effort.n_checks if checks.are_possible(self.problem, given) else 0
        return replace(self.choice(best.variant, _values(leader, given)), checks=changes[:most])

    def without_trials(self) -> Choice:
        """Chooses for a solver whose epochs are too dear for trials. Its few settings are compared in the fit."""
        changes = checks.changes(registry.resolved(self.problem, self.given), checks.WITHOUT_TRIALS, self.grids)
        most = self.effort.n_deep_checks if checks.are_possible(self.problem, self.given) else 0
        if not is_worth_refitting(self.problem, self.given):  # The fit is then half as long, and so are its checks.
            most //= 2
        return replace(self.choice(self.as_in_use(), {}), checks=changes[:most])

    def with_trials(self) -> Choice:
        given, pattern = self.given, self.pattern
        best, first, linear = self.first_descents(self.as_in_use())
        for_challenger = best.variant
        if self.may_add_fields:
            plain = best.variant
            best, for_challenger = added_fields.with_few(pattern, best, self.are_alike, self.effort.most_crosses)
            if linear and given.model == "fm" and not self.is_sampled:
                best = added_fields.with_all_crosses(pattern, best, plain, linear.settings)
        best = pattern.descend(best, _SECOND_SHARE)
        if choice := self.challenger(for_challenger, best):
            return choice
        best = self.no_worse_than_a_constant(pattern.descend(best, 1 - self.trials.share_spent))

        if self.is_sampled:
            return self.after_a_sample(best, first, linear)
        values = _values(best.settings, given)
        if given.max_epochs == AUTO and (is_worth_refitting(self.problem, given) or not self.problem.valid):
            values |= {"max_epochs": best.result.best_epoch, "early_stopping": False}
        return self.choice(best.variant, values)


def choose(problem: Problem, given: Settings, progress: Progress) -> Choice:
    settings = registry.resolved(problem, given)
    defaults = settings.reported() | {"max_epochs": settings.max_epochs}
    if not is_searched(given) or problem.unsplit().train.n_rows < FEWEST_ROWS:
        return Choice(defaults)
    progress.stage("Choosing settings")
    search = _Search(problem, given, progress)
    if not search.folds:
        return Choice(defaults)
    choice = search.with_trials() if registry.solver_class(given).has_quick_trials else search.without_trials()
    return choice if choice.quality else replace(choice, values=defaults | choice.values)
