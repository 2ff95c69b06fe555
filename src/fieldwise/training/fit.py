"""The one pipeline of every fit: read, split, tune, train, refit and assemble. And its short form, an update."""

from __future__ import annotations

from contextlib import closing
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError, warn
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.models.layout import Layout
from fieldwise.models.model import Model
from fieldwise.training import registry
from fieldwise.training.backend import Backend, as_at_prediction
from fieldwise.training.bias import bias_shift
from fieldwise.training.checkpoints import Checkpoint, check_path
from fieldwise.training.compiling import compiling_ahead
from fieldwise.training.data.dataset import Store
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.roles import with_roles_checked
from fieldwise.training.loop import Run, as_shown
from fieldwise.training.progress import QUIET, Progress
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.tuning.checks import best_on_all_rows
from fieldwise.training.tuning.choice import Choice, redeclared


def local_backend(settings: Settings, progress: Progress) -> Backend:
    if settings.task == "ranking":
        from fieldwise.training.solvers.ranking.backend import RankingBackend

        return RankingBackend(progress)
    return Backend(progress)


def checked(settings: Settings) -> Settings:
    """Refuses all that can be refused before any data is read."""
    settings = registry.checked(settings)
    if settings.checkpoint is not None:
        check_path(Path(settings.checkpoint))
    return settings


def fit(
    data: Labelled,
    given: Settings,
    valid: Labelled | None = None,
    progress: Progress = QUIET,
    target: Target | None = None,
    backend: Backend | None = None,
) -> Model:
    """Fits a new model. Unless the `target` is given, its task and labels come from the data."""
    given = registry.rewritten(checked(given), data)
    data, valid = with_roles_checked(data, given), valid and with_roles_checked(valid, given)
    backend = backend or local_backend(given, progress)
    with compiling_ahead(given, data), closing(Store()) as store, closing(Store()) as second_store:
        problem = backend.read(data, valid, given, store, target)
        noticed = problem.noticed
        asked = replace(given, **noticed)
        checkpoint = backend.checkpoint(given, store.digest.hexdigest())
        choice = Choice(**checkpoint.once("choice", lambda: asdict(backend.choose(problem, asked, checkpoint))))
        if choice.changes_rows:
            # Read as a fit that is given these columns reads, which is why such a fit has the same bits.
            columns, reasons = redeclared(problem.encoder, choice, backend.progress)
            del problem
            store.close()
            again = replace(replace(asked, **choice.values), columns=columns, early_stopping=given.early_stopping)
            problem = backend.read(data, valid, again, second_store, target, reasons)
        model = solve(problem, Layout.of(data), asked, choice, backend, checkpoint)
        model = replace(model, settings=given.plain() | {"task": problem.target.task}, chosen=model.chosen | noticed)
        return backend.remember(model, problem, data)


def solve(
    problem: Problem, layout: Layout, given: Settings, choice: Choice, backend: Backend, checkpoint: Checkpoint
) -> Model:
    """Trains with what was chosen, and assembles the model."""
    if problem.is_split and (choice.quality or not given.early_stopping):
        problem.train.release()
        problem = problem.unsplit()
    settings = registry.resolved(problem, replace(given, **choice.values))
    backend.progress.settings(settings.reported())
    trained = _train(problem, settings, choice, backend, checkpoint)
    settings = trained.settings

    solver, best_epoch = trained.run.solver, trained.best["epoch"]
    chosen = settings.reported() | {"max_epochs": best_epoch}
    if solver.problem.valid is None:
        chosen["early_stopping"] = False
    summary = {
        "n_rows": problem.totals.n_rows,
        "target_mean": problem.totals.mean,
        "best_epoch": best_epoch,
        "refitted": trained.is_refitted,
    }
    summary |= choice.quality if choice.quality and not problem.valid else backend.quality(problem, trained.best)
    background = as_at_prediction(backend.background(solver.problem, settings), problem.encoder)
    solver.problem.train.release()  # The scorer may be a second copy of the parameters.
    scorer, link = trained.run.scorer(), problem.link(solver.link, settings.negative_sampling_rate)
    link = link.shifted(bias_shift(scorer, solver.problem, replace(settings, max_epochs=best_epoch), backend))
    return Model(
        encoder=problem.encoder,
        layout=layout,
        target=problem.target,
        scorer=scorer,
        link=link,
        settings=given.plain(),
        chosen=chosen,
        history=list(map(as_shown, trained.history)),
        summary=summary,
        optimizer=solver.optimizer() | {"scaling": asdict(problem.scaling)},
        background=background,
        extras=solver.extras(),
    )


@dataclass(frozen=True)
class _Trained:
    settings: Resolved
    run: Run  # the last one, which has the parameters
    history: list[dict[str, Any]]  # of the run that was validated
    best: dict[str, Any]
    is_refitted: bool


def _train(problem: Problem, settings: Resolved, choice: Choice, backend: Backend, checkpoint: Checkpoint) -> _Trained:
    """Finds the best epoch, and then fits on all rows for that many if the held-out ones are worth it."""
    progress, refits = backend.progress, problem.is_split and backend.needs_held_out_rows(problem, settings)

    def new_run(tried: Resolved) -> Run:
        return Run(backend.solver(problem, tried), tried.early_stopping, keeps_best=not refits)

    def first_run() -> Run:
        return new_run(settings).finish(
            settings.max_epochs, progress, checkpoint, "first", callbacks=progress.callbacks
        )

    first, run = choice.first_run, backend.finished_run
    if choice.checks:
        finalist = best_on_all_rows(settings, choice.checks, new_run, progress, checkpoint)
        settings, first, run = finalist.settings, finalist.outcome, finalist.run
    if progress.callbacks:  # They follow the run that makes the history, so one that the search made is repeated.
        first = run = finalist = None  # type: ignore[assignment]
    if not refits:
        run = run or first_run()
        return _Trained(settings, run, run.history, run.best, is_refitted=False)

    first = first or checkpoint.once("first", lambda: first_run().outcome())
    n_epochs = first["best"]["epoch"]
    problem.train.release()
    progress.detail(f"Fitting on all rows, for {n_epochs} epoch{'s' * (n_epochs > 1)}.")
    run = Run(backend.solver(problem.unsplit(), replace(settings, max_epochs=n_epochs)), stops_early=False)
    run.finish(n_epochs, progress, checkpoint, "refit")
    return _Trained(settings, run, first["history"], first["best"], is_refitted=True)


def update(
    model: Model, data: Labelled, forget_after: int | None = None, progress: Progress = QUIET, **changes: Any
) -> Model:
    """Gives a new model that goes on from `model` with `data`. If this fails, `model` is as it was.

    `changes` are settings for this update alone. By default it is one epoch.
    """
    if forget_after is not None:
        check_number("forget_after", forget_after, 1, whole=True)
    if model.compaction:
        raise FieldwiseError("A compact model cannot be updated. Update the full model, and make that compact.")
    if model.calibration:
        warn("An update drops the model's calibration, which was for the old parameters. Calibrate it again.")
        model = model.uncalibrated()
    if not model.optimizer:
        raise FieldwiseError("This model has no optimiser state, so it cannot be updated. Train a new one.")
    as_trained = model.settings | model.chosen | model.optimizer.get("settings", {}) | {"init": None, "max_epochs": 1}
    given = Settings(**as_trained | {name: value for name, value in changes.items() if value not in (None, AUTO)})
    backend = local_backend(given, progress)
    with closing(Store()) as store:
        problem = backend.read_more(model, deepcopy(model.encoder), data, given, store, forget_after)
        settings = registry.resolved(problem, given)
        run = Run(registry.solver(problem, settings, model), stops_early=False)
        for _ in range(settings.max_epochs):
            run.step(progress, first_epoch=len(model.history) + 1)
        updated = replace(
            model,
            encoder=problem.encoder,
            scorer=run.scorer(),
            link=model.link.covering(problem.totals.lowest.value, problem.totals.highest.value),
            history=model.history + run.history,
            summary=model.summary | {"n_rows": model.summary["n_rows"] + problem.totals.n_rows},
            optimizer=model.optimizer | run.solver.optimizer(),
            background=as_at_prediction(backend.background(problem, settings), problem.encoder),
        )
        return backend.remember(updated, problem, data)
