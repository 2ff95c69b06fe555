"""Chooses a ranker's solver and settings, by the NDCG of its lists on held-out rows.

Each solver is tried at its defaults. One that may yet win then has its settings searched, one after another, each for
as long as a further step pays. How many trials that takes depends on `effort`, and hardly on the number of rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from fieldwise.models.factorization import Factorization
from fieldwise.training import registry
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.loop import Run
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.solvers.ranking.base import loss_of
from fieldwise.training.solvers.ranking.ials import IALSSolver, obstacle, rounded
from fieldwise.training.solvers.ranking.problem import RankingProblem
from fieldwise.training.solvers.ranking.sampled import MANY_ROWS, SampledSolver
from fieldwise.training.solvers.ranking.validation import lists_per_trial
from fieldwise.training.tuning.choice import Choice

_TRIAL_SWEEPS = 5  # bring iALS within about 1% of where it ends
_PROBE_EPOCHS = 4  # after which the sampled solver gains about twice what it did in the last two
_LOOSE_EPOCHS = 2  # with half the penalty: enough for an underfitted model to show it
_LEAST_EARLY_GAIN = 0.03  # for twice the factors in a probe; about half of such a lead is left at the end
_EARLY_EPOCH = 8  # a sampled model that is at its best by then overfits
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


@dataclass(frozen=True)
class _Trial:
    settings: Resolved
    ndcg: float
    run: dict[str, Any] | None = None  # its outcome, if it was validated after each epoch as a fit is
    wants_less_penalty: bool = False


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


def _spelled(settings: Resolved) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.reported().items())


class _Search:
    def __init__(self, problem: RankingProblem, given: Settings, checkpoint: Checkpoint, progress: Progress) -> None:
        self.problem, self.given, self.checkpoint, self.progress = problem, given, checkpoint, progress
        assert problem.validation
        self.validation, self._n_lists = problem.validation, lists_per_trial(len(problem.popularity))
        is_small = problem.train.n_rows < MANY_ROWS
        self.is_thorough = given.effort == "high" or (is_small and given.effort == "normal")
        self.runs: dict[str, Run] = {}  # of the best sampled trial and the newest, either of which may be the model
        self._probes: dict[str, Run] = {}  # one of which the sampled solver's first trial goes on with

    def start(self, solver: str) -> Resolved:
        return registry.resolved(self.problem, replace(self.given, solver=solver))

    def has_choices(self, solver: str) -> bool:
        return any(self._searches(solver, name) for name in _PLANS[solver, self.given.effort].names)

    def _searches(self, solver: str, name: str) -> bool:
        return name in _PLANS[solver, self.given.effort].names and getattr(self.given, name) == AUTO

    def trial(self, settings: Resolved) -> _Trial:
        stage = _spelled(settings)

        def measure() -> dict[str, Any]:
            result = self._swept(settings) if settings.solver == "ials" else self._stepped(settings, stage)
            self.progress.detail(f"Tried {stage}: NDCG {result['ndcg']:.4f}")
            return result

        trial = _Trial(settings, **self.checkpoint.once(stage, measure))
        self.checkpoint.save(stage, dict)
        return trial

    def _swept(self, settings: Resolved) -> dict[str, Any]:
        """Validates only at the end, since that costs as much as a sweep."""
        solver, n_sweeps = IALSSolver(self.problem, settings), min(settings.max_epochs, _TRIAL_SWEEPS)
        self.progress.stage("Trying iALS", n_sweeps * self.problem.train.n_rows)
        for number in range(1, n_sweeps + 1):
            solver.epoch(number, self.progress)
        return {"ndcg": solver.ndcg(self._n_lists)}

    def _sampled_run(self, settings: Resolved) -> Run:
        self.progress.settings(settings.reported())
        return Run(SampledSolver(self.problem, settings), settings.early_stopping)

    def _stepped(self, settings: Resolved, stage: str) -> dict[str, Any]:
        run = self._probes.get(stage) or self._sampled_run(settings)
        self._probes.clear()
        self.runs[stage] = run
        run.finish(settings.max_epochs, self.progress, self.checkpoint, stage)
        ndcg = self.validation.ndcg(cast(Factorization, run.scorer()), self._n_lists, settings.n_threads)
        result = {"ndcg": ndcg, "run": run.outcome()}
        if not self.is_thorough and self._searches("adagrad", "l2") and run.best["epoch"] > _EARLY_EPOCH:
            result["wants_less_penalty"] = self._loosened(run) > ndcg * (1 + 2 * _LEAST_GAIN["adagrad"])
        return result

    def _loosened(self, run: Run) -> float:
        """Gives the NDCG after a few more epochs with half the penalty, which spares a whole trial if it is no gain."""
        solver = SampledSolver(self.problem, run.solver.settings)
        solver.restore(run.solver.state())
        solver.scale_penalty(0.5)
        for number in range(len(run.history) + 1, len(run.history) + 1 + _LOOSE_EPOCHS):
            solver.epoch(number, self.progress)
        return solver.ndcg(self._n_lists)

    def _probed(self, settings: Resolved) -> dict[str, float]:
        """Gives the sampled solver's "ndcg" after its first epochs, and a hopeful "forecast" of its last."""

        def measure() -> dict[str, float]:
            run = self._probes[_spelled(settings)] = self._sampled_run(settings)
            run.finish(min(settings.max_epochs, _PROBE_EPOCHS), self.progress, Checkpoint(), "probe")
            recent_gain = run.history[(len(run.history) - 1) // 2]["valid_loss"] - run.history[-1]["valid_loss"]
            ndcg = cast(SampledSolver, run.solver).ndcg(self._n_lists)
            return {"ndcg": ndcg, "forecast": ndcg + 2 * max(recent_gain, 0)}

        return self.checkpoint.once(f"probe of {_spelled(settings)}", measure)

    def first_trial(self, solver: str) -> _Trial:
        """On many rows, the sampled solver's factors are chosen first, by probes in place of whole trials."""
        settings, most_factors = self.start(solver), _PLANS[solver, self.given.effort].most_factors
        while self._probes_for_factors(solver) and 2 * settings.n_factors <= most_factors:
            larger = replace(settings, n_factors=2 * settings.n_factors)
            if not self._probed(settings)["ndcg"] * (1 + _LEAST_EARLY_GAIN) < self._probed(larger)["ndcg"]:
                break
            settings = larger
        return self.trial(settings)

    def _probes_for_factors(self, solver: str) -> bool:
        return solver == "adagrad" and not self.is_thorough and self.given.n_factors == AUTO

    def _moves(self, best: _Trial, name: str) -> list[_Move]:
        solver = best.settings.solver
        if not self._searches(solver, name) or (name == "n_factors" and self._probes_for_factors(solver)):
            return []
        if best.run is None:
            return _IALS_MOVES[name]
        if name != "l2":
            return _SAMPLED_MOVES[name]
        (less, more), overfits = _SAMPLED_MOVES[name], best.run["best"]["epoch"] <= _EARLY_EPOCH
        if self.is_thorough:
            return [more, less] if overfits else [less, more]
        return [more, less] if overfits else [less] * best.wants_less_penalty

    def tuned(self, best: _Trial) -> _Trial:
        """Takes each setting in turn the first way that pays, and then on in that way."""
        plan = _PLANS[best.settings.solver, self.given.effort]
        for name in plan.names:
            before = best
            for move in self._moves(best, name):
                best = self._walked(best, move, plan)
                if best is not before:
                    break
        return best

    def _walked(self, best: _Trial, move: _Move, plan: _Plan) -> _Trial:
        for _ in range(plan.most_steps):
            changes = {name: value for name, value in move(best.settings).items() if getattr(self.given, name) == AUTO}
            if not _FEWEST_FACTORS <= changes.get("n_factors", _FEWEST_FACTORS) <= plan.most_factors:
                break
            trial = self.trial(replace(best.settings, **changes))
            is_better = trial.ndcg > best.ndcg * (1 + _LEAST_GAIN[trial.settings.solver])
            best = trial if is_better else best
            if best.run:
                self.runs = {stage: run for stage, run in self.runs.items() if stage == _spelled(best.settings)}
            if not is_better:
                break
        return best

    def _tuned_if_hopeful(self, trial: _Trial, other_ndcg: float) -> _Trial:
        is_cheap = self.is_thorough and trial.settings.solver == "ials"
        may_win = trial.ndcg * _HEADROOM[trial.settings.solver] >= other_ndcg
        return self.tuned(trial) if may_win or is_cheap or self.given.effort == "high" else trial

    def race(self) -> _Trial:
        """iALS goes first, since its trials are the quicker. One that is asked for twice is made once."""
        first_ials = self.first_trial("ials")
        if not self.is_thorough:
            forecast = self._probed(self.start("adagrad"))["forecast"]
            if (ials := self._tuned_if_hopeful(first_ials, forecast)).ndcg > forecast:
                return ials
        sampled = self.first_trial("adagrad")
        ials = self._tuned_if_hopeful(first_ials, sampled.ndcg)
        if self.is_thorough or sampled.ndcg >= ials.ndcg:  # On many rows, its trials are too dear to spend on a hope.
            sampled = self._tuned_if_hopeful(sampled, ials.ndcg)
        return ials if ials.ndcg > sampled.ndcg else sampled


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
    return Choice(best.settings.reported(), first_run=best.run), search.runs.get(_spelled(best.settings))
