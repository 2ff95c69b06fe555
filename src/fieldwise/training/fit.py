"""A whole fit, and an update of a fitted model."""

from __future__ import annotations

from contextlib import closing
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.files import check_writable
from fieldwise.models.layout import Layout
from fieldwise.models.model import Model
from fieldwise.rows import Rows
from fieldwise.training import registry
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.data import interactions
from fieldwise.training.data.dataset import Dataset, Store
from fieldwise.training.data.problem import Passes, Problem, Scaling, encode, learn, prepare
from fieldwise.training.loop import Run
from fieldwise.training.progress import QUIET, Progress
from fieldwise.training.settings import AUTO, Settings, check_number
from fieldwise.training.solvers.base import Solver, constant_loss
from fieldwise.training.tuning import search
from fieldwise.training.tuning.column_kinds import choose_number_kinds

CHOICES = ("solver", "n_factors", "learning_rate", "l2", "linear_l2", "dropout")
_MOST_ROWS_TO_REFIT = 500_000  # beyond these, the rows held out at random are too few to miss
_BACKGROUND_ROWS, _BACKGROUND_ENTRIES = 256, 2**16


class Site(Passes):
    """Where the rows of a fit are, with every step that needs them."""

    def plan(self, data: Labelled, settings: Settings) -> Encoder:
        encoder = super().plan(data, settings)
        if search.is_open(settings):
            encoder.redeclare(choose_number_kinds(encoder, data, settings))
        return encoder

    def choose(self, problem: Problem, settings: Settings, progress: Progress) -> dict[str, Any]:
        return search.choose(problem, settings, progress)

    def solver(self, problem: Problem, settings: Settings) -> Solver:
        return registry.solver_class(settings)(problem, settings)

    def constant_loss(self, problem: Problem) -> float:
        return constant_loss(problem)

    def background(self, train: Dataset, settings: Settings) -> Rows:
        return _background(train, settings)

    def checkpoint(self, settings: Settings, data_digest: str) -> Checkpoint:
        return Checkpoint.of(settings, data_digest)

    def remember(self, model: Model, data: Labelled) -> Model:
        return interactions.remember(model, data)


HERE = Site()


def fit(
    data: Labelled,
    settings: Settings,
    valid: Labelled | None = None,
    progress: Progress = QUIET,
    target: Target | None = None,
    positive: Any = None,
    site: Site = HERE,
) -> Model:
    settings = registry.checked(settings)
    if settings.checkpoint is not None:
        check_writable(Path(settings.checkpoint))
    layout = Layout.of(data.given, data.columns)
    with closing(Store()) as store:
        solver_class = registry.solver_class(settings)
        reading = replace(settings, early_stopping=settings.early_stopping and solver_class.needs_validation)
        reading = interactions.with_id_columns(reading, data.given)
        crosses = partial(solver_class.default_crosses, settings)
        problem = prepare(data, valid, reading, store, progress, target, positive, crosses, site)
        return site.remember(solve(problem, layout, settings, progress, site), data)


def solve(problem: Problem, layout: Layout, given: Settings, progress: Progress = QUIET, site: Site = HERE) -> Model:
    """Choose what the settings leave open, find the best epoch, and fit on all rows if that pays."""
    checkpoint = site.checkpoint(given, problem.train.store.digest.hexdigest())
    choices = dict(checkpoint.once("choices", lambda: site.choose(problem, given, progress)))
    held_out = choices.pop("held_out", None)  # how the choice did, if it needs no more validation
    if held_out and problem.is_split:
        problem.train.release()
        problem = problem.unsplit()
    settings = replace(given, **choices)
    chosen = {name: value for name in CHOICES if (value := getattr(settings, name)) != AUTO}
    progress.note("Settings: " + ", ".join(f"{name}={value}" for name, value in chosen.items()))
    solver_class = registry.solver_class(settings)
    is_by_column = bool(settings.validation_time or settings.validation_group)
    refits = problem.is_split and solver_class.refits and (is_by_column or problem.train.n_rows <= _MOST_ROWS_TO_REFIT)

    def first_run(keeps_best: bool) -> Run:
        run = Run(site.solver(problem, settings), settings.early_stopping, keeps_best)
        return run.finish(settings.max_epochs, progress, checkpoint, "first")

    if refits:
        history, best = checkpoint.once("first", lambda: ((first := first_run(False)).history, first.best))
        problem.train.release()
        progress.note(f"Fitting on all rows, for {best['epoch']} epoch{'s' * (best['epoch'] > 1)}.")
        run = Run(site.solver(problem.unsplit(), replace(settings, max_epochs=best["epoch"])), stops_early=False)
        run.finish(best["epoch"], progress, checkpoint, "refit")
    else:
        run = first_run(True)
        history, best = run.history, run.best
    summary = {
        "n_rows": problem.totals.n_rows,
        "target_mean": problem.totals.mean,
        "best_epoch": best["epoch"],
        "refitted": refits,
    }
    if held_out and not problem.valid:
        summary |= held_out
    else:
        summary["n_valid_rows"] = problem.valid.n_rows if problem.valid else 0
        summary["loss"] = best.get("valid_loss", best["train_loss"])
        summary["baseline_loss"] = problem.shown(site.constant_loss(problem))
    background = site.background(run.solver.problem.train, settings)
    run.solver.problem.train.release()
    return Model(
        problem.encoder,
        layout,
        problem.target,
        run.scorer(),
        problem.link(run.solver.link, settings),
        given.plain() | {"task": problem.target.task},
        chosen | {"max_epochs": best["epoch"]} | ({"early_stopping": False} if refits or not problem.valid else {}),
        history,
        summary,
        run.solver.optimizer() | {"scaling": asdict(problem.scaling)},
        background,
        run.solver.extras(),
    )


def _background(train: Dataset, settings: Settings) -> Rows:
    rng = settings.random(5)
    chunk = next(train.chunks(rng))
    n_rows = int(np.clip(_BACKGROUND_ENTRIES * train.n_rows / max(train.n_entries, 1), 16, _BACKGROUND_ROWS))
    order = np.argsort(rng.exponential(size=len(chunk)) / np.maximum(chunk.weights, 1e-30), kind="stable")
    return chunk.rows.take(order[:n_rows]).flat()


def update(
    model: Model, data: Labelled, forget_after: int | None = None, progress: Progress = QUIET, **changes: Any
) -> Model:
    """A new model that goes on from `model` with `data`. If this fails, `model` is as it was.

    `changes` are settings for this update alone. By default it is one epoch.
    """
    check_number("forget_after", forget_after, 1, whole=True)
    if model.target.task == "ranking":
        from fieldwise.training.solvers.ranking.steps import update_ranker

        return update_ranker(model, data, forget_after, progress, **changes)
    if not model.optimizer:
        raise FieldwiseError("This model has no optimiser state, so it cannot be updated. Train a new one.")
    changes = {name: value for name, value in changes.items() if value not in (None, AUTO)}
    settings = Settings(
        **model.settings | model.chosen | model.optimizer.get("settings", {}) | {"max_epochs": 1} | changes
    )
    encoder, scaling = deepcopy(model.encoder), Scaling(**model.optimizer["scaling"])
    with closing(Store()) as store:
        moved, n_rows = learn(encoder, data, [], settings, progress, forget_after)
        progress.stage("Encoding", n_rows)
        pieces, _, totals = encode(encoder, data, model.target, store, None, settings, progress)
        totals.scaling(model.target, None)  # refuses rows that all weigh nothing
        store.rescale = scaling
        problem = Problem(encoder, model.target, Dataset(store, pieces), None, scaling, totals, moved=moved)
        run = Run(registry.solver_class(settings)(problem, settings, model), stops_early=False)
        for _ in range(settings.max_epochs):
            run.step(progress, first_epoch=len(model.history) + 1)
        updated = replace(
            model,
            encoder=encoder,
            scorer=run.scorer(),
            history=model.history + run.history,
            summary=model.summary | {"n_rows": model.summary["n_rows"] + n_rows},
            optimizer=model.optimizer | run.solver.optimizer(),
            background=_background(problem.train, settings),
        )
        return interactions.remember(updated, data)
