"""Tries a ranker's settings, by the NDCG of its lists on held-out rows. No trial is made twice, even after a kill."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

from fieldwise.models.factorization import Factorization
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.loop import Run
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Resolved
from fieldwise.training.solvers.ranking.ials import IALSSolver
from fieldwise.training.solvers.ranking.problem import RankingProblem
from fieldwise.training.solvers.ranking.sampled import SampledSolver
from fieldwise.training.solvers.ranking.validation import lists_per_trial

_TRIAL_SWEEPS = 5  # bring iALS within about 1% of where it ends
_PROBE_EPOCHS = 4  # after which the sampled solver gains about twice what it did in the last two
_EARLY_EPOCH = 8  # a sampled model that is at its best by then overfits
_LOOSE_EPOCHS = 2  # with half the penalty: enough for an underfitted model to show it
_LEAST_LOOSE_GAIN = 0.02  # in those, relative; they might have gained half of this anyway


@dataclass(frozen=True)
class Trial:
    settings: Resolved
    ndcg: float
    run: dict[str, Any] | None = None  # its outcome, if it was validated after each epoch as a fit is
    underfits: bool = False  # known only where the Trials test for it

    @property
    def overfits(self) -> bool:
        return self.run is not None and self.run["best"]["epoch"] <= _EARLY_EPOCH


@dataclass(frozen=True)
class Probe:
    """The sampled solver's NDCG after its first epochs, and a guess at its last."""

    ndcg: float
    forecast: float


def _spelled(settings: Resolved) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.reported().items())


class Trials:
    def __init__(self, problem: RankingProblem, checkpoint: Checkpoint, progress: Progress, tests_fit: bool) -> None:
        """With `tests_fit`, a sampled trial also finds whether it underfits, which can spare a whole trial."""
        self._problem, self._checkpoint, self._progress, self._tests_fit = problem, checkpoint, progress, tests_fit
        self._n_lists = lists_per_trial(len(problem.popularity))
        self._probed: dict[str, Run] = {}  # one of which the next sampled trial may go on with
        self._finished: dict[str, Run] = {}  # one of which may be the model

    def trial(self, settings: Resolved) -> Trial:
        stage = _spelled(settings)

        def measure() -> dict[str, Any]:
            result = self._of_ials(settings) if settings.solver == "ials" else self._of_sampled(settings)
            self._progress.detail(f"Tried {stage}: NDCG {result['ndcg']:.4f}")
            return result

        trial = Trial(settings, **self._checkpoint.once(stage, measure))
        self._checkpoint.save(stage, dict)
        return trial

    def probe(self, settings: Resolved) -> Probe:
        def measure() -> dict[str, float]:
            run = self._probed[_spelled(settings)] = self._new_run(settings)
            run.finish(min(settings.max_epochs, _PROBE_EPOCHS), self._progress, Checkpoint(), "probe")
            recent_gain = run.history[(len(run.history) - 1) // 2]["valid_loss"] - run.history[-1]["valid_loss"]
            ndcg = cast(SampledSolver, run.solver).ndcg(self._n_lists)
            return {"ndcg": ndcg, "forecast": ndcg + 2 * max(recent_gain, 0)}

        return Probe(**self._checkpoint.once(f"probe of {_spelled(settings)}", measure))

    def keep_run(self, best: Trial) -> Run | None:
        """Gives the run of `best` if it is at hand, and frees the others."""
        run = self._finished.get(stage := _spelled(best.settings))
        self._finished = {stage: run} if run else {}
        return run

    def _of_ials(self, settings: Resolved) -> dict[str, Any]:
        """Validates only at the end, since that costs as much as a sweep."""
        solver, n_sweeps = IALSSolver(self._problem, settings), min(settings.max_epochs, _TRIAL_SWEEPS)
        self._progress.stage("Trying iALS", n_sweeps * self._problem.train.n_rows)
        for number in range(1, n_sweeps + 1):
            solver.epoch(number, self._progress)
        return {"ndcg": solver.ndcg(self._n_lists)}

    def _new_run(self, settings: Resolved) -> Run:
        self._progress.settings(settings.reported())
        return Run(SampledSolver(self._problem, settings), settings.early_stopping)

    def _of_sampled(self, settings: Resolved) -> dict[str, Any]:
        stage = _spelled(settings)
        run = self._finished[stage] = self._probed.get(stage) or self._new_run(settings)
        self._probed.clear()
        run.finish(settings.max_epochs, self._progress, self._checkpoint, stage)
        assert self._problem.validation
        ndcg = self._problem.validation.ndcg(cast(Factorization, run.scorer()), self._n_lists, settings.n_threads)
        is_tested = self._tests_fit and run.best["epoch"] > _EARLY_EPOCH
        underfits = is_tested and self._loosened(run) > ndcg * (1 + _LEAST_LOOSE_GAIN)
        return {"ndcg": ndcg, "run": run.outcome(), "underfits": underfits}

    def _loosened(self, run: Run) -> float:
        """Gives the NDCG of a copy of the run after a few more epochs with half the penalty."""
        solver = SampledSolver(self._problem, run.solver.settings)
        solver.restore(run.solver.state())
        solver.scale_penalty(0.5)
        for number in range(len(run.history) + 1, len(run.history) + 1 + _LOOSE_EPOCHS):
            solver.epoch(number, self._progress)
        return solver.ndcg(self._n_lists)
