"""Chooses a ranker's solver and settings, by the NDCG of its lists on held-out rows.

Each solver is tried at its defaults. One that may yet win then has its settings searched, one after another, each for
as long as a further step pays. `effort` says which settings; on many rows, short probes stand in for some trials.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fieldwise.training import registry
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.loop import Run
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.solvers.ranking.base import loss_of
from fieldwise.training.solvers.ranking.ials import obstacle, rounded
from fieldwise.training.solvers.ranking.problem import RankingProblem
from fieldwise.training.solvers.ranking.sampled import MANY_ROWS
from fieldwise.training.solvers.ranking.trials import Trial, Trials
from fieldwise.training.tuning.choice import Choice

_LEAST_EARLY_GAIN = 0.03  # for twice the factors in a probe; about half of such a lead is left at the end
_LEAD_AT_LOW = 0.05  # at low effort, a close race is not worth a whole run of the slower solver
_FEWEST_FACTORS = 16  # the kernels take no less time with fewer
# What a search may add to a solver's first NDCG. iALS gains much from more factors.
_HEADROOM = {"ials": 1.25, "adagrad": 1.05}
# The relative gain for which the search moves. The sampled solver's trials are the noisier, and the dearer.
_LEAST_GAIN = {"ials": 0.003, "adagrad": 0.01}


@dataclass(frozen=True)
class _Plan:
    """The settings to search, in order; the most steps along each; and the most factors."""

    names: tuple[str, ...]
    most_steps: int
    most_factors: int


_ALL_OF_IALS = ("l2", "confidence", "n_factors", "l2", "l2_exponent")
_ALL_OF_SAMPLED = ("n_factors", "l2", "l2_exponent", "learning_rate")
_PLANS = {
    ("ials", "low"): _Plan(("l2", "n_factors"), 4, 128),
    ("ials", "normal"): _Plan(_ALL_OF_IALS, 8, 256),
    ("ials", "high"): _Plan(_ALL_OF_IALS * 2, 12, 1024),
    ("adagrad", "low"): _Plan((), 0, 64),
    ("adagrad", "normal"): _Plan(("n_factors", "l2"), 4, 128),
    ("adagrad", "high"): _Plan(_ALL_OF_SAMPLED * 2, 8, 512),
}


_Move = Callable[[Resolved], dict[str, Any]]  # gives the changes of one step


def _scaling(**factors: float) -> _Move:
    return lambda old: {name: rounded(getattr(old, name) * factor) for name, factor in factors.items()}


def _resizing(factor: float, l2_factor: float = 1) -> _Move:
    return lambda old: {"n_factors": int(old.n_factors * factor), "l2": rounded(old.l2 * l2_factor)}


def _shifting_exponent(step: float) -> _Move:
    return lambda old: {"l2_exponent": min(max(old.l2_exponent + step, 0.0), 1.0)}


# For each setting, the ways to move, the likeliest first. A step is about the least that changes NDCG by 1%.
# iALS needs more penalty with more factors, and with the root of the confidence.
_IALS_MOVES = {
    "l2": [_scaling(l2=1.25), _scaling(l2=1 / 1.25)],
    "confidence": [_scaling(confidence=1 / 2.25, l2=1 / 1.5), _scaling(confidence=2.25, l2=1.5)],
    "n_factors": [_resizing(2), _resizing(2, 1.25), _resizing(1 / 2)],
    "l2_exponent": [_shifting_exponent(0.5), _shifting_exponent(-0.5)],
}
_SAMPLED_MOVES = {
    "l2": [_scaling(l2=1 / 1.4), _scaling(l2=1.4)],
    "n_factors": [_resizing(2), _resizing(1 / 2)],
    "l2_exponent": [_shifting_exponent(-0.125), _shifting_exponent(0.125)],
    "learning_rate": [_scaling(learning_rate=1 / 1.6), _scaling(learning_rate=1.6)],
}


def solvers_for(problem: RankingProblem, given: Settings) -> list[str]:
    """Names the solvers that `given` leaves open. A given l2 is the sampled solver's, as its scale differs in iALS."""
    if given.solver != AUTO:
        return [given.solver]
    is_sampled = given.l2 != AUTO or given.learning_rate != AUTO or loss_of(given) != "softmax"
    if is_sampled or given.n_factors == 0 or problem.sides.has_history or obstacle(problem.sides):
        return ["adagrad"]
    return ["adagrad", "ials"]


class _Search:
    def __init__(self, problem: RankingProblem, given: Settings, checkpoint: Checkpoint, progress: Progress) -> None:
        self.problem, self.given = problem, given
        is_small = problem.train.n_rows < MANY_ROWS
        self.is_thorough = given.effort == "high" or (is_small and given.effort == "normal")
        self.trials = Trials(problem, checkpoint, progress, not self.is_thorough and self._searches("adagrad", "l2"))

    def start(self, solver: str) -> Resolved:
        return registry.resolved(self.problem, replace(self.given, solver=solver))

    def has_choices(self, solver: str) -> bool:
        return any(self._searches(solver, name) for name in _PLANS[solver, self.given.effort].names)

    def _searches(self, solver: str, name: str) -> bool:
        return name in _PLANS[solver, self.given.effort].names and getattr(self.given, name) == AUTO

    def first_trial(self, solver: str) -> Trial:
        """On many rows, the sampled solver's factors are chosen first, by probes in place of whole trials."""
        settings, most_factors = self.start(solver), _PLANS[solver, self.given.effort].most_factors
        while self._probes_for_factors(solver) and 2 * settings.n_factors <= most_factors:
            larger = replace(settings, n_factors=2 * settings.n_factors)
            if not self.trials.probe(settings).ndcg * (1 + _LEAST_EARLY_GAIN) < self.trials.probe(larger).ndcg:
                break
            settings = larger
        return self.trials.trial(settings)

    def _probes_for_factors(self, solver: str) -> bool:
        return solver == "adagrad" and not self.is_thorough and self.given.n_factors == AUTO

    def _moves(self, best: Trial, name: str) -> list[_Move]:
        solver = best.settings.solver
        if not self._searches(solver, name) or (name == "n_factors" and self._probes_for_factors(solver)):
            return []
        if best.run is None:
            return _IALS_MOVES[name]
        if name != "l2":
            return _SAMPLED_MOVES[name]
        less, more = _SAMPLED_MOVES[name]
        if best.overfits:
            return [more, less]
        return [less, more] if self.is_thorough else [less] * best.underfits

    def tuned(self, best: Trial) -> Trial:
        """Takes each setting in turn the first way that pays, and then on in that way."""
        plan = _PLANS[best.settings.solver, self.given.effort]
        for name in plan.names:
            before = best
            for move in self._moves(best, name):
                best = self._walked(best, move, plan)
                if best is not before:
                    break
        return best

    def _walked(self, best: Trial, move: _Move, plan: _Plan) -> Trial:
        for _ in range(plan.most_steps):
            changes = {name: value for name, value in move(best.settings).items() if getattr(self.given, name) == AUTO}
            if not _FEWEST_FACTORS <= changes.get("n_factors", _FEWEST_FACTORS) <= plan.most_factors:
                break
            trial = self.trials.trial(replace(best.settings, **changes))
            is_better = trial.ndcg > best.ndcg * (1 + _LEAST_GAIN[trial.settings.solver])
            best = trial if is_better else best
            if best.run:
                self.trials.keep_run(best)
            if not is_better:
                break
        return best

    def _tuned_if_hopeful(self, trial: Trial, other_ndcg: float) -> Trial:
        is_cheap = self.is_thorough and trial.settings.solver == "ials"
        may_win = trial.ndcg * _HEADROOM[trial.settings.solver] >= other_ndcg
        return self.tuned(trial) if may_win or is_cheap or self.given.effort == "high" else trial

    def _bar_set_by(self, ials: Trial) -> float:
        """Gives the NDCG that the sampled solver must beat: that of iALS, and a margin of chance.

        Its own is flattered, as the best of many epochs. The margin is the relative noise of a count of hits.
        """
        assert self.problem.valid
        return ials.ndcg + (ials.ndcg / self.problem.valid.n_rows) ** 0.5

    def race(self) -> Trial:
        """Starts with iALS, whose trials are the quicker."""
        first_ials = self.first_trial("ials")
        if not self.is_thorough:
            forecast = self.trials.probe(self.start("adagrad")).forecast
            ials, lead = self._tuned_if_hopeful(first_ials, forecast), _LEAD_AT_LOW * (self.given.effort == "low")
            if self._bar_set_by(ials) * (1 + lead) > forecast:
                return ials
        sampled = self.first_trial("adagrad")
        ials = self._tuned_if_hopeful(first_ials, sampled.ndcg)
        bar = self._bar_set_by(ials)
        if self.is_thorough or sampled.ndcg >= bar:  # On many rows, its trials are too dear to spend on a hope.
            sampled = self._tuned_if_hopeful(sampled, bar)
        return sampled if sampled.ndcg >= bar else ials


def choose(
    problem: RankingProblem, given: Settings, checkpoint: Checkpoint, progress: Progress
) -> tuple[Choice, Run | None]:
    """Gives the choice, and its run if that is at hand. With no held-out rows or nothing open, defaults stand."""
    if not problem.validation:
        return Choice({}), None
    solvers, search = solvers_for(problem, given), _Search(problem, given, checkpoint, progress)
    if len(solvers) > 1:
        best = search.race()
    elif search.has_choices(solvers[0]):
        best = search.tuned(search.first_trial(solvers[0]))
    else:
        return Choice({}), None
    return Choice(best.settings.reported(), first_run=best.run), search.trials.keep_run(best)
