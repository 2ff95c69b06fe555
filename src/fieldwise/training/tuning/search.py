"""Chooses what the user left open, from the training rows alone. docs/training.md describes the steps.

The budget counts work and not seconds, so the choices are the same on any number of threads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.features.kinds import Cross, kind_as_dict
from fieldwise.training import registry
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.splits import FEWEST_ROWS, is_worth_refitting
from fieldwise.training.loop import as_shown, metrics_in
from fieldwise.training.monitor import loss_of_a_constant
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.solvers.base import Grid
from fieldwise.training.tuning import added_fields, drift
from fieldwise.training.tuning.choice import Choice
from fieldwise.training.tuning.effort import EFFORTS
from fieldwise.training.tuning.folds import folds_of, is_random
from fieldwise.training.tuning.pattern import OPENINGS, Move, PatternSearch, moved, winner
from fieldwise.training.tuning.race import winning_challenger
from fieldwise.training.tuning.trials import WORK_PER_EPOCH, Trials, Tried, lowered
from fieldwise.training.tuning.variants import Variant

_TRIAL_EPOCHS = 70  # The rows are sampled until the budget pays for this many epochs: a dozen trials.
_MOST_EPOCHS = 50  # of one trial
_MOST_ENTRIES = 20_000_000  # in the trials' rows, which are in memory a few times over
_FEWEST_TRIAL_ROWS = 10 * FEWEST_ROWS
_FEWEST_ROWS_FOR_FIELDS = 1000  # In fewer, validation cannot tell a useful field from a lucky one.
_FEWEST_ROWS_TO_CHECK = 500  # of validation; likewise for a deep model's settings
# The shares of the budget for the first descent, and for finding crosses. The last descent has what is left.
_FIRST_SHARE, _FINDING_SHARE, _DENSE_SHARE = 0.35, 0.15, 0.8
# The relative gains for which the model takes on more fields, which cost time and memory for as long as it lives.
_GAIN_FOR_BINS, _GAIN_FOR_CROSSES, _GAIN_FOR_ALL_CROSSES = 3e-4, 2e-3, 5e-3
_LARGE_GAIN = 0.01  # more than tuning, or another solver, is likely to make up
_HUGE_GAIN = 0.05  # more than any tuning of the factors makes up on the linear model
_STRONG_PENALTY = 1000.0
# What to try on all rows. More rows carry more factors and need less of a penalty.
_AFTER_A_SAMPLE: list[Move] = [{"n_factors": 1}, {"l2": -1}, {"learning_rate": -1}, {"dropout": -1}]
_WITHOUT_TRIALS: list[Move] = [
    {name: step} for name in ("l2", "learning_rate", "dropout", "n_factors") for step in (1, -1)
]
_ALL_OPEN: dict[str, Any] = dict.fromkeys(
    ("solver", "n_factors", "learning_rate", "l2", "linear_l2", "dropout", "max_epochs"), AUTO
)


def is_open(settings: Settings) -> bool:
    """Says whether any of the main settings is left to be chosen."""
    return AUTO in (settings.n_factors, settings.learning_rate, settings.l2)


def is_searched(settings: Settings) -> bool:
    return is_open(settings) and bool(registry.solver_class(settings).grids(settings))


def _for_trials(problem: Problem, given: Settings) -> Resolved:
    settings = registry.resolved(problem, given)
    return replace(settings, max_epochs=_MOST_EPOCHS, early_stopping=True) if given.max_epochs == AUTO else settings


def _linear(problem: Problem, settings: Resolved, grids: dict[str, Grid]) -> Resolved:
    """Without pairs, a row's steps partly cancel, as those of centred numbers do. So the rate falls as a root."""
    linear = replace(settings, n_factors=0)
    if "learning_rate" in grids:
        wanted = 0.3 / np.sqrt(max(problem.width, 4)) * (0.2 if settings.solver == "sgd" else 1)
        rate = min(grids["learning_rate"].values, key=lambda rate: abs(np.log(rate / wanted)))
        linear = replace(linear, learning_rate=rate)
    return linear


def _constant_loss(variant: Variant, metric: Any = None) -> float:
    return float(np.mean([loss_of_a_constant(fold, metric) for fold in variant.folds]))


class _Search:
    def __init__(self, problem: Problem, given: Settings, progress: Progress) -> None:
        self.problem, self.given, self.effort = problem, given, EFFORTS[given.effort]
        self.solver_class = registry.solver_class(given)
        self.grids = self.solver_class.grids(given)
        # The FM at its defaults judges columns for every model.
        self.plain = replace(given, **_ALL_OPEN, model="fm", l1=0.0)
        self.start = _for_trials(problem, given if self.solver_class.has_quick_trials else self.plain)

        self.n_rows = problem.totals.n_rows
        row_work = registry.solver_class(self.start).row_work(problem, self.start)
        self.epoch_work = self.n_rows * row_work + WORK_PER_EPOCH
        n_folds = 5 if self.n_rows < 10_000 else 1
        budget = self.effort.budget(self.epoch_work * n_folds)
        most_rows = min(budget / row_work / _TRIAL_EPOCHS, _MOST_ENTRIES / (problem.width + 1))
        self.folds = folds_of(problem, given, int(max(most_rows, _FEWEST_TRIAL_ROWS)))
        self.share_seen = max((fold.train.n_rows / self.n_rows for fold in self.folds), default=0)
        self.is_sampled = self.share_seen < 0.5
        # After a sample, the checks on all rows take the other half.
        self.trials = Trials(budget / 2 if self.is_sampled else budget, given.n_threads, progress)
        self.descend = PatternSearch(self.trials, self.grids).from_
        self.are_alike = is_random(problem, given)
        self.left_out: dict[str, str] = {}

    def _share(self, share: float) -> float:
        return share * self.trials.budget

    def as_in_use(self) -> Variant:
        """Leaves out what does not carry over to the validation rows, and weighs recent rows more if that does."""
        given, problem, trials = self.given, self.problem, self.trials
        if self.are_alike or self.n_rows < _FEWEST_ROWS_FOR_FIELDS:
            return Variant(self.folds)
        # Two quick models judge for all, with smaller steps and firmer penalties than the defaults, for less noise.
        grids = registry.solver_class(self.plain).grids(self.plain)
        fm = moved(_for_trials(problem, self.plain), {"learning_rate": -1, "l2": 1, "linear_l2": 1}, grids)
        linear = moved(_linear(problem, fm, grids), {"learning_rate": -1}, grids)
        variant, self.left_out = drift.without_short_lived(trials, self.folds, linear)
        if not (given.is_forward and problem.is_split and len(self.folds) > 1):  # One period alone may be chance.
            return variant
        if given.recency == AUTO:
            variant = drift.with_recency(trials, variant, linear if given.n_factors == 0 else fm)
        if not problem.objective.needs_groups:  # whose loss no level changes
            variant = drift.levelled(trials, variant, linear)
        variant, harmful = drift.without_harmful(trials, variant, linear, fm)
        self.left_out |= harmful
        trials.spent /= 2  # The settings keep most of their budget.
        return variant

    @property
    def may_be_linear(self) -> bool:
        """Recommending needs vectors. So do later updates, and the one epoch of a first one cannot show their worth."""
        given = self.given
        return given.n_factors == AUTO and not (given.user and given.item) and given.max_epochs != 1

    def first_descents(self, variant: Variant) -> tuple[Tried, Tried | None]:
        """Gives the best model with the given fields, and the best linear one if that was open."""
        trials, start = self.trials, self.start
        linear = None
        if not start.n_factors or "linear_l2" in self.grids or self.may_be_linear:
            linear = trials.one(variant, _linear(self.problem, start, self.grids))
            linear = self.descend(linear, self._share(_FIRST_SHARE / 4 if start.n_factors else 1))
            if not start.n_factors:
                return linear, None
            start = replace(start, linear_l2=linear.settings.linear_l2)
        far_behind = lowered(linear.loss, -_HUGE_GAIN) if linear and self.may_be_linear else np.inf
        best = trials.one(variant, start, far_behind)
        openings = [moved(start, move, self.grids) for move in OPENINGS]
        best = winner(
            best, trials.run(variant, openings, min(best.loss, far_behind), self._share(_FIRST_SHARE)), self.grids
        )
        if linear and best.loss > far_behind:
            return best, self.descend(linear, self._share(_FIRST_SHARE))
        best = self.descend(best, trials.left_of(_FIRST_SHARE) + self._share(0.1))
        return best, linear if self.may_be_linear else None

    @property
    def may_add_fields(self) -> bool:
        given, encoder = self.given, self.problem.encoder
        # An FM recommends by vectors of users and of items, which a cross of the two would not have.
        has_vectors = given.model == "fm" and given.user and given.item
        is_wanted = given.crosses == AUTO and given.n_factors != 0 and self.effort.most_crosses > 0
        is_possible = not (encoder.crosses or encoder.sparse or has_vectors) and self.n_rows >= _FEWEST_ROWS_FOR_FIELDS
        return is_wanted and is_possible

    def _affords(self, variant: Variant, best: Tried) -> bool:
        return len(best.result.losses) * self.trials.epoch_work(variant, best.settings) < self._share(0.75)

    def more_fields(self, best: Tried) -> tuple[Tried, Tried]:
        """Gives the best model without crosses, and the best with or without."""
        trials, settings = self.trials, best.settings
        binned = added_fields.with_bins(best.variant)
        if binned and self._affords(binned, best):
            tried = trials.one(binned, settings, best.loss)
            best = tried if tried.gains(best, _GAIN_FOR_BINS) else best
        source, work = binned or best.variant, self._share(_FINDING_SHARE)
        if crosses := added_fields.found_crosses(trials, best, source, self.are_alike, self.effort.most_crosses, work):
            crossed = added_fields.with_found(best.variant, source, crosses)
            tried = trials.one(crossed, settings, best.loss)
            if not tried.gains(best, _GAIN_FOR_CROSSES):
                # More fields make each step larger, and give more to overfit.
                calmer = moved(settings, {"l2": 1, "learning_rate": -1}, self.grids)
                tried = trials.one(crossed, calmer, best.loss)
                if tried.gains(best, _GAIN_FOR_CROSSES):
                    best = winner(best, [trials.one(best.variant, calmer, best.loss)], {})
            if tried.gains(best, _GAIN_FOR_CROSSES):
                return best, tried
        return best, best

    def all_crosses(self, best: Tried, linear: Tried) -> Tried:
        trials = self.trials
        dense = added_fields.with_all_crosses(trials, linear.variant, linear.settings, self._share(_DENSE_SHARE))
        if dense is None:
            return best
        tried = trials.one(dense, _linear(dense.compact[0], linear.settings, self.grids), best.loss)
        if not best.gains(tried, _LARGE_GAIN):
            tried = self.descend(tried, self._share(_DENSE_SHARE / 2))
        return tried if tried.gains(best, _GAIN_FOR_ALL_CROSSES) else best

    def challenger(self, uncrossed: Tried, best: Tried) -> Choice | None:
        """Another solver gets the crosses only if they matter much, as they cost it many of its epochs."""
        are_few = len(best.variant.encoder.pairs) <= self.effort.most_crosses
        variant = best.variant if are_few and best.gains(uncrossed, _LARGE_GAIN) else uncrossed.variant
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
        still = {"learning_rate": 1e-4, "l2": _STRONG_PENALTY, "linear_l2": _STRONG_PENALTY}
        changes: dict[str, Any] = {name: value for name, value in still.items() if name in self.grids}
        return winner(best, [self.trials.one(best.variant, replace(best.settings, **changes))], {})

    def choice(self, variant: Variant, values: dict[str, Any]) -> Choice:
        added = dict(variant.added)
        if self.is_sampled:  # So that the model has about as many combinations as the trials had, and paid for.
            min_count = int(1 / self.share_seen) + 1
            added |= {
                n: Cross(*k.fields, order=k.order, min_count=min_count)
                for n, k in added.items()
                if isinstance(k, Cross)
            }
        recency = {"recency": variant.recency} if variant.recency else {}
        plain = {name: kind_as_dict(kind) for name, kind in added.items()}
        return Choice(values | recency, added=plain, left_out=self.left_out)

    def checks(self, settings: Resolved, moves: list[Move]) -> list[dict[str, Any]]:
        """Gives the changes that the moves make, if the fit has validation rows to judge them by."""
        given, valid = self.given, self.problem.valid
        if not (given.early_stopping and given.max_epochs == AUTO and valid and valid.n_rows >= _FEWEST_ROWS_TO_CHECK):
            return []
        others = [(move, moved(settings, move, self.grids)) for move in moves]
        changes = [
            {name: getattr(other, name) for name in move}
            for move, other in others
            if other.reported() != settings.reported()
        ]
        # Without a refit the fit itself is half as long, and so must its checks be.
        return changes[: self.effort.n_checks // (1 if is_worth_refitting(self.problem, given) else 2)]

    def without_trials(self) -> Choice:
        """Chooses for a solver whose epochs are too dear for trials. Its few settings are compared in the fit."""
        variant = self.as_in_use()
        return replace(
            self.choice(variant, {}), checks=self.checks(registry.resolved(self.problem, self.given), _WITHOUT_TRIALS)
        )

    def with_trials(self) -> Choice:
        given, trials = self.given, self.trials
        with_factors, linear = self.first_descents(self.as_in_use())
        best = uncrossed = winner(with_factors, [linear] if linear else [], {})
        if self.may_add_fields:
            uncrossed, best = self.more_fields(best)
            if linear and given.model == "fm" and not self.is_sampled:
                best = self.all_crosses(best, replace(linear, variant=uncrossed.variant))
        best = self.descend(best, max(trials.left_of(0.7), self._share(0.2)))
        if choice := self.challenger(uncrossed, best):
            return choice
        best = self.no_worse_than_a_constant(self.descend(best, trials.left_of(1)))

        values = _values(best.settings, given)
        if self.is_sampled:
            checks = self.checks(best.settings, _AFTER_A_SAMPLE if best.settings.n_factors else [])
            without_pairs = min(_constant_loss(best.variant, given.eval_metric), linear.loss if linear else np.inf)
            if best.loss > lowered(without_pairs, _LARGE_GAIN) and self.checks(self.start, _AFTER_A_SAMPLE):
                # Interactions may show only in more rows, and then settings that the sample chose would stifle them.
                start = _values(replace(self.start, linear_l2=best.settings.linear_l2), given)
                checks = [start, *checks[:-1]] if start != values else checks
            return replace(self.choice(best.variant, values), checks=checks)
        if given.max_epochs == AUTO and (is_worth_refitting(self.problem, given) or not self.problem.valid):
            values |= {"max_epochs": best.result.best_epoch, "early_stopping": False}
        return self.choice(best.variant, values)


def _values(settings: Resolved, given: Settings) -> dict[str, Any]:
    values = settings.reported()
    if not settings.n_factors:  # They then change nothing, and should not seem to.
        idle = {"l2": settings.linear_l2, "dropout": 0.0}
        values |= {name: value for name, value in idle.items() if getattr(given, name) == AUTO}
    return values


def choose(problem: Problem, given: Settings, progress: Progress) -> Choice:
    settings = registry.resolved(problem, given)
    defaults = settings.reported() | {"max_epochs": settings.max_epochs}
    if not is_searched(given) or problem.unsplit().train.n_rows < FEWEST_ROWS:
        return Choice(defaults)
    progress.stage("Choosing settings")
    search = _Search(problem, given, progress)
    if not search.folds:
        return Choice(defaults)
    choice = search.with_trials() if search.solver_class.has_quick_trials else search.without_trials()
    return choice if choice.quality else replace(choice, values=defaults | choice.values)
