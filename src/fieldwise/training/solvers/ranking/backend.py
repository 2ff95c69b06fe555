"""The steps that a ranker supplies to the fit pipeline. Each row is an interaction, unless its target is 0 or less."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed, quoted, warn
from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.models.model import Model
from fieldwise.objectives import ItemRanking
from fieldwise.rows import Rows, side_by_side
from fieldwise.training.backend import BACKGROUND_ROWS, Backend
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.data.dataset import Dataset, Store
from fieldwise.training.data.interactions import KEY, Interactions, check_columns, with_id_columns
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.scaling import Totals
from fieldwise.training.data.side_roles import SideRoles
from fieldwise.training.data.splits import Split
from fieldwise.training.settings import Settings, Stream
from fieldwise.training.solvers.ranking import search
from fieldwise.training.solvers.ranking.choices import Positives
from fieldwise.training.solvers.ranking.holdout import UserSplit, split_by_user, time_column
from fieldwise.training.solvers.ranking.ials import obstacle
from fieldwise.training.solvers.ranking.problem import RankingProblem, encode
from fieldwise.training.solvers.ranking.sides import FIRST_CONTEXT, Sides
from fieldwise.training.tuning.choice import Choice

_SHARE_TO_DO_WITHOUT = 0.02  # of rows held out at random: they cost about 1% of NDCG, and a second fit half the time


def _positives(data: Labelled, settings: Settings) -> Positives:
    if data.trials:
        raise FieldwiseError("Trials do not apply to ranking. Use weights.")
    check_columns(data.given, settings.user, settings.item)
    return Positives(data, str(settings.user), str(settings.item))


def _as_labelled(table: Positives) -> Labelled:
    return Labelled(table, table, table.data.target)


def _check_columns_for_ials(sides: Sides) -> None:
    if reason := obstacle(sides):
        raise FieldwiseError(reason)
    unused = np.array(sides.encoder.field_names)[sides.history_fields | (sides.groups >= FIRST_CONTEXT)]
    if len(unused):
        warn(f"iALS learns nothing from a context or a history, so {listed(unused.tolist())} will have no effect.")


class RankingBackend(Backend):
    def plan(self, data: Labelled, settings: Settings) -> Encoder:
        """Each user and item gets a vector of its own, however rare."""
        table = _positives(data, settings)
        columns = with_id_columns(settings, table, min_count=1).columns
        for name, kind in kinds.kinds_from(columns).items():
            if isinstance(kind, kinds.History) and kind.mode == "all":
                raise FieldwiseError(
                    f"{quoted(name)} holds each row's own item, which a ranker is to find. Use the mode 'earlier'."
                )
        return Encoder.plan(table, columns, None, data.not_features, settings.n_threads)

    def read(
        self,
        data: Labelled,
        valid: Labelled | None,
        settings: Settings,
        store: Store,
        target: Target | None = None,
        reasons: dict[str, str] | None = None,
    ) -> RankingProblem:
        table, encoder, progress = _positives(data, settings), self.plan(data, settings), self.progress
        split = Split(settings) if valid is None and settings.early_stopping else None
        n_rows = self.passes.learn(encoder, _as_labelled(table), [split] if split else [], settings).n_rows
        progress.columns(encoder)
        interactions = Interactions.of(
            table, str(settings.user), str(settings.item), encoder, SideRoles.of(vars(settings))
        )
        progress.note(f"Roles: {interactions.describe(encoder)}")
        sides = Sides(encoder, interactions, settings.n_threads)
        target = data.naming(Target(data.target, ItemRanking()))
        if table.target not in data.given.names:
            target = replace(target, name=interactions.items.name)

        def encoded(rows: Positives, split: Split | UserSplit | None = None) -> tuple[Dataset, Dataset]:
            progress.stage("Encoding", n_rows)
            return encode(sides, rows, store, split, settings, progress)

        by_user = split_by_user(table, sides, settings) if split and not split.columns else None
        if by_user and by_user.time:
            progress.note(f"Validating on each user's latest rows, by {quoted(by_user.time)}.")
        train, held_out = encoded(table, by_user or split)
        if valid is not None:
            held_out = encoded(_positives(valid, settings))[0]
        problem = RankingProblem(
            encoder,
            target,
            train,
            held_out,
            totals=Totals(n_rows),
            is_split=bool(split and held_out.n_rows),
            sides=sides,
            all_rows=lambda: encoded(table)[0],
            eval_metric=settings.eval_metric,  # type: ignore[arg-type]
        )
        if train.n_rows and problem.validation:
            return problem
        if valid is not None:
            raise FieldwiseError("No validation row has an item of training that is new to its user. Give others.")
        if split and split.columns:
            warn(f"The split by {quoted(split.columns[0])} leaves nothing to validate on, so it is not made.")
        return problem.unsplit() if split else replace(problem, valid=None)

    def read_more(
        self, model: Model, encoder: Encoder, data: Labelled, settings: Settings, store: Store, forget_after: int | None
    ) -> RankingProblem:
        """All items so far serve as negatives."""
        table = _positives(data, settings)
        n_rows, moved = self.passes.learn(encoder, _as_labelled(table), [], settings, forget_after=forget_after)
        sides = Sides(encoder, Interactions.from_state(model.extras[KEY]).extended(table, encoder), settings.n_threads)
        self.progress.stage("Encoding", n_rows)
        train = encode(sides, table, store, None, settings, self.progress)[0]
        return RankingProblem(
            encoder, model.target, train, None, totals=Totals(n_rows), moved=moved, sides=sides, all_rows=lambda: train
        )

    def choose(self, problem: Problem, given: Settings, checkpoint: Checkpoint) -> Choice:
        assert isinstance(problem, RankingProblem)
        if given.solver == "ials":
            _check_columns_for_ials(problem.sides)
        choice, run = search.choose(problem, given, checkpoint, self.progress)
        if run and not (problem.is_split and self.needs_held_out_rows(problem, run.solver.settings)):
            self.finished_run = run
        if choice.values.get("solver") == "ials" != given.solver and problem.sides.has_context:
            self.progress.note('iALS did best, so the context has no effect. To use it, give solver="adagrad".')
        return choice

    def needs_held_out_rows(self, problem: Problem, settings: Settings) -> bool:
        """A pair that is held out is not merely missed: it is learnt as one that the user did not choose."""
        assert isinstance(problem, RankingProblem) and problem.valid
        is_chosen = settings.validation_time or settings.validation_group or time_column(problem.sides)
        are_few = problem.valid.n_rows <= _SHARE_TO_DO_WITHOUT * problem.train.n_rows
        return settings.solver == "ials" or settings.effort == "high" or bool(is_chosen) or not are_few

    def quality(self, problem: Problem, best: dict[str, Any]) -> dict[str, Any]:
        assert isinstance(problem, RankingProblem)
        if not problem.valid or not problem.validation:
            return {"n_valid_rows": 0}
        ndcgs = {"ndcg": 1 - best["valid_loss"], "popularity_ndcg": problem.validation.popularity_ndcg()}
        return {
            "n_valid_rows": problem.valid.n_rows,
            "metric": problem.validation.metric,
            "top": problem.validation.top,
        } | ndcgs

    def background(self, problem: Problem, settings: Settings) -> Rows:
        assert isinstance(problem, RankingProblem)
        rng = settings.random(Stream.BACKGROUND)
        chunk = next(problem.chunks(rng))
        some = chunk.take(rng.permutation(len(chunk))[:BACKGROUND_ROWS])
        rows = side_by_side([(some.queries, 0, 0), (problem.sides.items.take(some.items), 0, 0)])
        return rows.sorted_by(rows.fields)

    def remember(self, model: Model, problem: Problem, data: Labelled) -> Model:
        assert isinstance(problem, RankingProblem)
        return replace(model, extras=model.extras | {KEY: problem.sides.interactions.state()})
