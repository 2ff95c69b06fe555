"""A whole fit of a ranker, and an update of one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from fieldwise.errors import FieldwiseError, quoted, warn
from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.files import check_writable
from fieldwise.models.layout import Layout
from fieldwise.models.model import Model
from fieldwise.models.scorer import Link
from fieldwise.rows import Rows, side_by_side
from fieldwise.tables.sources import open_table
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.data.dataset import Store
from fieldwise.training.data.interactions import KEY, Interactions, check_columns, with_id_columns
from fieldwise.training.data.problem import learn
from fieldwise.training.data.splits import Split
from fieldwise.training.loop import Run
from fieldwise.training.progress import QUIET, Progress
from fieldwise.training.settings import AUTO, Settings, check_number
from fieldwise.training.solvers.ranking.problem import Positives, RankingProblem, Sides
from fieldwise.training.solvers.ranking.solver import VALIDATION_TOP, RankingSolver, loss_of, popularity_ndcg

_MOST_ROWS_TO_SEARCH = 500_000  # and to fit again with the rows that were held out at random
_MOST_STEPS, _WORTHWHILE = 4, 0.02  # of the search for l2; a smaller relative gain in NDCG may be chance
_SOON = 10  # epochs
_BACKGROUND_ROWS = 256

Trial = dict[str, Any]  # a run's "l2", "history" and "best" record


def labelled_like(layout: Layout, target: Target, item: str, data: Any, y: Any = None, weight: Any = None) -> Labelled:
    """Further rows. Their target and weights are by default the columns of training, where they have those."""
    table = layout.open(data)
    if weight is None and target.weight:
        weight = table.find(target.weight)
    return Labelled.of(table, (table.find(target.name) or item) if y is None else y, weight)


def fit_ranker(
    data: Any, given: Settings, valid: Any = None, progress: Progress = QUIET, weight: Any = None, target: Any = None
) -> Model:
    """Each row of `data` is an interaction; with a `target`, each in which that is above zero."""
    RankingSolver.check(given)
    if given.checkpoint is not None:
        check_writable(Path(given.checkpoint))
    own, user, item = open_table(data), str(given.user), str(given.item)
    check_columns(own, given.user, given.item)
    table = Positives(Labelled.of(own, item if target is None else target, weight), user, item)
    roles = [name for name in (table.target, table.data.weight) if name]
    layout = Layout.of(own, roles)
    split = Split(given) if valid is None and given.early_stopping else None
    encoder = _plan(table, given, roles)
    _, n_rows = learn(encoder, _as_labelled(table), [split] if split else [], given, progress)
    progress.columns(encoder)
    sides = Sides(encoder, Interactions.of(table, user, item, encoder), given.n_threads)
    target, weight = (name if name in own.names else None for name in (table.target, table.data.weight))
    goal = Target(target or sides.interactions.items.name, "ranking", weight=weight)
    with closing(Store()) as store:
        progress.stage("Encoding", n_rows)
        train, held = sides.encode(table, store, split, given, progress)
        if valid is not None:
            rows = labelled_like(layout, goal, item, *(valid if isinstance(valid, tuple) else [valid]))
            held = sides.encode(Positives(rows, user, item), store, None, given, progress)[0]
        problem = RankingProblem(sides, train, held, is_split=bool(split and held.n_rows))

        def unsplit() -> RankingProblem:
            """Encoded anew, so that a fit without early stopping gives the same bits."""
            train.release()
            progress.stage("Encoding", n_rows)
            return RankingProblem(sides, sides.encode(table, store, None, given, progress)[0])

        if not (train.n_rows and problem.exams):
            if valid is not None:
                raise FieldwiseError("No validation row has an item of training that is new to its user. Give others.")
            if split and split.columns:
                warn(f"The split by {quoted(split.columns[0])} leaves nothing to validate on, so it is not made.")
            problem = unsplit() if split else replace(problem, valid=None)
        run, settings, history, summary = _solve(problem, unsplit, given, progress)
        return Model(
            encoder,
            layout,
            goal,
            run.scorer(),
            Link("identity"),
            replace(given, options={"loss": loss_of(given)}).plain() | {"task": "ranking"},
            _choices(settings) | {"max_epochs": summary["best_epoch"]},
            history,
            {"n_rows": n_rows} | summary,
            run.solver.optimizer(),
            _background(problem, given),
            {KEY: sides.interactions.state()},
        )


def _as_labelled(table: Positives) -> Labelled:
    return Labelled(table, table, table.data.target)


def _plan(table: Positives, settings: Settings, roles: list[str]) -> Encoder:
    """Each user and item gets a vector of its own, however rare."""
    columns = with_id_columns(settings, table, min_count=1).columns
    for name, kind in kinds.kinds_from(columns).items():
        if isinstance(kind, kinds.History) and kind.mode == "all":
            raise FieldwiseError(
                f"{quoted(name)} holds each row's own item, which a ranker is to find. Use the mode 'earlier'."
            )
    return Encoder.plan(table, columns, None, roles, settings.n_threads)


def _choices(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in ("n_factors", "learning_rate", "l2")}


def _solve(
    problem: RankingProblem, unsplit: Callable[[], RankingProblem], given: Settings, progress: Progress
) -> tuple[Run, Settings, list[dict[str, Any]], dict[str, Any]]:
    """The last run, its settings, and the history and summary of the run that chose them."""
    checkpoint = Checkpoint.of(given, problem.train.store.digest.hexdigest())
    defaults = RankingSolver.defaults(problem, given)
    settings = replace(given, **{name: value for name, value in defaults.items() if getattr(given, name) == AUTO})
    is_small = problem.train.n_rows <= _MOST_ROWS_TO_SEARCH
    refits = problem.is_split and (is_small or bool(given.validation_time or given.validation_group))

    def attempt(l2: float, keeps_best: bool) -> Run:
        tried = replace(settings, l2=l2)
        progress.note("Settings: " + ", ".join(f"{name}={value}" for name, value in _choices(tried).items()))
        run = Run(RankingSolver(problem, tried), given.early_stopping, keeps_best)
        return run.finish(settings.max_epochs, progress, checkpoint, f"l2={l2}, {keeps_best}")

    def trial(l2: float) -> Trial:
        return checkpoint.once(
            f"l2={l2}", lambda: {"l2": l2, "history": (run := attempt(l2, False)).history, "best": run.best}
        )

    if given.l2 == AUTO and problem.valid and is_small:
        settings = replace(settings, l2=_walk(trial, settings.l2))
    if refits:
        history, best = (trial(settings.l2)[part] for part in ("history", "best"))
        progress.note(f"Fitting on all rows, for {best['epoch']} epoch{'s' * (best['epoch'] > 1)}.")
        run = Run(RankingSolver(unsplit(), settings), stops_early=False)
        run.finish(best["epoch"], progress, checkpoint, "refit")
    else:
        run = attempt(settings.l2, True)
        history, best = run.history, run.best
    summary = {"n_valid_rows": problem.valid.n_rows if problem.valid else 0, "best_epoch": best["epoch"]}
    if problem.valid:
        summary |= {"top": VALIDATION_TOP, "ndcg": 1 - best["valid_loss"], "popularity_ndcg": popularity_ndcg(problem)}
    return run, settings, history, summary | {"refitted": refits}


def _walk(trial: Callable[[float], Trial], l2: float) -> float:
    """Double l2 if the model soon overfits, and otherwise halve it, for as long as that pays."""

    def ndcg(l2: float) -> float:
        return 1 - trial(l2)["best"]["valid_loss"]

    factor = 2.0 if trial(l2)["best"]["epoch"] <= _SOON else 0.5
    for _ in range(_MOST_STEPS):
        if not ndcg(l2) * (1 + _WORTHWHILE) < ndcg(l2 * factor):
            break
        l2 *= factor
    return l2


def _background(problem: RankingProblem, settings: Settings) -> Rows:
    rng = settings.random(5)
    chunk = next(problem.chunks(rng))
    some = chunk.take(rng.permutation(len(chunk))[:_BACKGROUND_ROWS])
    rows = side_by_side([(some.queries, 0, 0), (problem.sides.items.take(some.items), 0, 0)])
    return rows.sorted_by(rows.fields)


def update_ranker(
    model: Model, data: Labelled, forget_after: int | None = None, progress: Progress = QUIET, **changes: Any
) -> Model:
    """As `fit.update`. All items so far serve as rivals."""
    check_number("forget_after", forget_after, 1, whole=True)
    changes = {"max_epochs": 1} | {name: value for name, value in changes.items() if value not in (None, AUTO)}
    settings = replace(Settings(**model.settings | model.chosen), **changes)
    if data.trials:
        raise FieldwiseError("Trials do not apply to ranking. Use weights.")
    table, encoder = Positives(data, str(settings.user), str(settings.item)), deepcopy(model.encoder)
    moved, n_rows = learn(encoder, _as_labelled(table), [], settings, progress, forget_after)
    sides = Sides(encoder, Interactions.from_state(model.extras[KEY]).extended(table, encoder), settings.n_threads)
    with closing(Store()) as store:
        progress.stage("Encoding", n_rows)
        problem = RankingProblem(sides, sides.encode(table, store, None, settings, progress)[0], moved=moved)
        run = Run(RankingSolver(problem, settings, model), stops_early=False)
        for _ in range(settings.max_epochs):
            run.step(progress, first_epoch=len(model.history) + 1)
        return replace(
            model,
            encoder=encoder,
            scorer=run.scorer(),
            history=model.history + run.history,
            summary=model.summary | {"n_rows": model.summary["n_rows"] + n_rows},
            optimizer=run.solver.optimizer(),
            background=_background(problem, settings),
            extras=model.extras | {KEY: sides.interactions.state()},
        )
