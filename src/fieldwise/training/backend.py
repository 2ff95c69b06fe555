"""The steps of a fit that need its rows. Here they are labelled rows in this process.

The ranker, whose rows are interactions, and Ray, where they lie with workers, each replace some of these steps.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.models.model import Model
from fieldwise.rows import Rows
from fieldwise.training import registry
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.data import interactions
from fieldwise.training.data.dataset import Dataset, Examples, Store
from fieldwise.training.data.order import Noticed, is_left_open, notice
from fieldwise.training.data.passes import Passes
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.scaling import Scaling
from fieldwise.training.data.splits import is_worth_refitting
from fieldwise.training.loop import Run, as_shown, metrics_in
from fieldwise.training.monitor import Monitor
from fieldwise.training.progress import QUIET, Progress
from fieldwise.training.settings import AUTO, Resolved, Settings, Stream
from fieldwise.training.solvers.base import Solver, constant_loss
from fieldwise.training.tuning import search
from fieldwise.training.tuning.choice import Choice
from fieldwise.training.tuning.column_kinds import choose_number_kinds

# The sample of training rows that a model keeps to explain against: fewer where rows are long.
BACKGROUND_ROWS, _FEWEST_BACKGROUND_ROWS, _BACKGROUND_ENTRIES = 256, 16, 2**16


def background_of(train: Dataset, settings: Settings) -> Rows:
    """Draws rows without replacement, in proportion to their weights (Efraimidis and Spirakis 2006)."""
    rng = settings.random(Stream.BACKGROUND)
    chunk = next(train.chunks(rng))
    affordable = _BACKGROUND_ENTRIES * train.n_rows / max(train.n_entries, 1)
    n_rows = int(np.clip(affordable, _FEWEST_BACKGROUND_ROWS, BACKGROUND_ROWS))
    keys = rng.exponential(size=len(chunk)) / np.maximum(chunk.weights, 1e-30)
    least = np.flatnonzero(keys <= np.partition(keys, last := min(n_rows, len(keys)) - 1)[last])
    return chunk.rows.take(least[np.argsort(keys[least], kind="stable")[:n_rows]]).flat()


def as_at_prediction(rows: Rows, encoder: Encoder) -> Rows:
    """Gives training rows without the entries of the columns for training alone."""
    fields = [encoder.starts()[coder.name][1] for coder in encoder.training_only]
    return rows.where(~np.isin(rows.fields, fields)) if fields else rows


class Backend:
    finished_run: Run | None = None  # of the choice's settings, if the search kept one that can be the model

    def __init__(self, progress: Progress = QUIET) -> None:
        self.progress, self.passes = progress, Passes(progress)

    def plan(self, data: Labelled, settings: Settings) -> Encoder:
        """Decides the kind of each column, and gives an encoder that has yet to learn."""
        encoder = Encoder.plan(
            data.table, settings.columns, settings.fields, data.not_features, settings.n_threads, data
        )
        if search.is_open(settings):
            encoder.redeclare(choose_number_kinds(encoder, data, settings))
        return encoder

    def read(
        self,
        data: Labelled,
        valid: Labelled | None,
        settings: Settings,
        store: Store,
        target: Target | None = None,
        reasons: dict[str, str] | None = None,
    ) -> Problem:
        """Encodes the rows into `store`, and holds some out unless there are `valid` ones.

        `reasons` says why the columns are left out that the search, and not the user, declared so.
        """
        with self.passes.spooling(data) as data:
            return self._read(data, valid, settings, store, target, reasons)

    def _read(
        self,
        data: Labelled,
        valid: Labelled | None,
        settings: Settings,
        store: Store,
        target: Target | None,
        reasons: dict[str, str] | None,
    ) -> Problem:
        solver_class, is_searched = registry.solver_class(settings), search.is_searched(settings)
        settings = interactions.with_id_columns(settings, data.given)
        encoder = self.plan(data, settings)
        encoder.left_out |= reasons or {}
        noticed = {}
        if is_searched and valid is None and is_left_open(settings, data):
            noticed = self.notice(encoder, data).announced(self.progress)
        settings = replace(settings, **noticed)
        if settings.recency not in (AUTO, 0) and not settings.is_forward:
            raise FieldwiseError('recency needs rows in order of time. Set validation_time, or validation="last".')
        if group := settings.validation_group:
            encoder.leave_out(data.table.find(group) or group, "its groups are held out whole")
        # The search uses a split that is not random even where the fit then does not.
        has_own_split = settings.is_forward or bool(settings.validation_group)
        holds_out = (settings.early_stopping and solver_class.needs_validation) or (is_searched and has_own_split)
        settings = replace(settings, early_stopping=holds_out)
        crosses = partial(solver_class.default_crosses, settings) if settings.crosses else None
        problem = self.passes.problem(encoder, data, valid, settings, store, target, crosses)
        if settings.eval_metric is not None:
            Monitor(problem, settings.eval_metric)  # refuses a metric that this target does not have
        return replace(problem, noticed=noticed)

    def notice(self, encoder: Encoder, data: Labelled) -> Noticed:
        return notice(encoder, data)

    def read_more(
        self, model: Model, encoder: Encoder, data: Labelled, settings: Settings, store: Store, forget_after: int | None
    ) -> Problem:
        """Encodes the rows of an update, and lets `encoder`, a copy of the model's, grow."""
        with self.passes.spooling(data) as data:
            encoder.review(data)
            n_rows, moved = self.passes.learn(encoder, data, [], settings, forget_after=forget_after)
            self.progress.stage("Encoding", n_rows)
            pieces, _, totals = self.passes.encode(encoder, data, model.target, store, None, settings)
        totals.scaling(model.target)  # refuses rows that all weigh nothing
        store.rescale = scaling = Scaling(**model.optimizer["scaling"])
        return Problem(encoder, model.target, Dataset(store, pieces), None, scaling, totals, moved=moved)

    def checkpoint(self, settings: Settings, data_digest: str) -> Checkpoint:
        return Checkpoint.of(settings, data_digest)

    def choose(self, problem: Problem, given: Settings, checkpoint: Checkpoint) -> Choice:
        return search.choose(problem, given, self.progress)

    def solver(self, problem: Problem, settings: Resolved) -> Solver:
        return registry.solver(problem, settings)

    def sample(self, data: Dataset, n_rows: int, settings: Settings) -> Examples:
        """Brings all the rows into memory, or if they are more, about `n_rows` of them."""
        return (data if data.n_rows <= n_rows else data.sample(n_rows, settings.random(Stream.TRIAL_ROWS))).whole

    def needs_held_out_rows(self, problem: Problem, settings: Settings) -> bool:
        """Tells whether they are worth a second fit, on all rows."""
        return is_worth_refitting(problem, settings)

    def constant_loss(self, problem: Problem) -> float:
        return constant_loss(problem)

    def quality(self, problem: Problem, best: dict[str, Any]) -> dict[str, Any]:
        """Says, for the model's summary, how its `best` epoch did beside a baseline."""
        return {
            "n_valid_rows": problem.valid.n_rows if problem.valid else 0,
            "loss": as_shown(best).get("valid_loss", best["train_loss"]),
            "metrics": metrics_in(best),
            "baseline_loss": problem.reported(self.constant_loss(problem)),
        }

    def background(self, problem: Problem, settings: Settings) -> Rows:
        return background_of(problem.train, settings)

    def remember(self, model: Model, problem: Problem, data: Labelled) -> Model:
        """Adds who saw what to a model that has a user and an item column."""
        return interactions.remember(model, data)
