"""The steps that a ranker supplies to the fit pipeline. Each row is an interaction, unless its target is 0 or less."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fieldwise.errors import FieldwiseError, quoted, warn
from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.models.model import Model
from fieldwise.objectives import ItemRanking
from fieldwise.rows import Rows, side_by_side
from fieldwise.training import registry
from fieldwise.training.backend import BACKGROUND_ROWS, Backend
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.data.dataset import Dataset, Store
from fieldwise.training.data.interactions import KEY, Interactions, check_columns, with_id_columns
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.scaling import Totals
from fieldwise.training.data.splits import Split
from fieldwise.training.loop import Run
from fieldwise.training.settings import AUTO, Settings, Stream
from fieldwise.training.solvers.ranking.problem import Positives, RankingProblem, Sides
from fieldwise.training.solvers.ranking.sampled import VALIDATION_TOP, popularity_ndcg
from fieldwise.training.tuning.choice import Choice

_MOST_ROWS_TO_SEARCH = 500_000
_MOST_STEPS, _LEAST_GAIN = 4, 0.02  # of the search for l2; a smaller relative gain in NDCG may be chance
_EARLY_EPOCH = 10  # a model that is at its best by then overfits


def _positives(data: Labelled, settings: Settings) -> Positives:
    if data.trials:
        raise FieldwiseError("Trials do not apply to ranking. Use weights.")
    check_columns(data.given, settings.user, settings.item)
    return Positives(data, str(settings.user), str(settings.item))


def _as_labelled(table: Positives) -> Labelled:
    return Labelled(table, table, table.data.target)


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
        self, data: Labelled, valid: Labelled | None, settings: Settings, store: Store, target: Target | None = None
    ) -> RankingProblem:
        table, encoder, progress = _positives(data, settings), self.plan(data, settings), self.progress
        split = Split(settings) if valid is None and settings.early_stopping else None
        n_rows = self.passes.learn(encoder, _as_labelled(table), [split] if split else [], settings).n_rows
        progress.columns(encoder)
        interactions = Interactions.of(table, str(settings.user), str(settings.item), encoder)
        sides = Sides(encoder, interactions, settings.n_threads)
        target = data.naming(Target(data.target, ItemRanking()))
        if table.target not in data.given.names:
            target = replace(target, name=interactions.items.name)

        def encoded(rows: Positives, split: Split | None = None) -> tuple[Dataset, Dataset]:
            progress.stage("Encoding", n_rows)
            return sides.encode(rows, store, split, settings, progress)

        train, held_out = encoded(table, split)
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
        )
        if train.n_rows and problem.validation_lists:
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
        train = sides.encode(table, store, None, settings, self.progress)[0]
        return RankingProblem(
            encoder, model.target, train, None, totals=Totals(n_rows), moved=moved, sides=sides, all_rows=lambda: train
        )

    def choose(self, problem: Problem, given: Settings, checkpoint: Checkpoint) -> Choice:
        """Doubles l2 if the model soon overfits, and otherwise halves it, for as long as that pays."""
        settings = registry.resolved(problem, given)
        if given.l2 != AUTO or not problem.valid or problem.train.n_rows > _MOST_ROWS_TO_SEARCH:
            return Choice({})

        def run(l2: float) -> Run:
            tried = replace(settings, l2=l2)
            self.progress.settings(tried.reported())
            trial = Run(self.solver(problem, tried), given.early_stopping, keeps_best=False)
            return trial.finish(settings.max_epochs, self.progress, checkpoint, f"l2={l2}")

        def outcome(l2: float) -> dict[str, Any]:
            return checkpoint.once(f"l2={l2}", lambda: run(l2).outcome())

        def ndcg(l2: float) -> float:
            return 1 - outcome(l2)["best"]["valid_loss"]

        l2 = settings.l2
        factor = 2.0 if outcome(l2)["best"]["epoch"] <= _EARLY_EPOCH else 0.5
        for _ in range(_MOST_STEPS):
            if not ndcg(l2) * (1 + _LEAST_GAIN) < ndcg(l2 * factor):
                break
            l2 *= factor
        return Choice({"l2": l2}, first_run=outcome(l2))

    def quality(self, problem: Problem, best: dict[str, Any]) -> dict[str, Any]:
        assert isinstance(problem, RankingProblem)
        if not problem.valid:
            return {"n_valid_rows": 0}
        ndcgs = {"ndcg": 1 - best["valid_loss"], "popularity_ndcg": popularity_ndcg(problem)}
        return {"n_valid_rows": problem.valid.n_rows, "top": VALIDATION_TOP} | ndcgs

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
