"""Train several kinds of model on the same rows, and measure them on rows that none of them has seen."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import polars as pl

from fieldwise.checks import check_choice, check_number
from fieldwise.errors import FieldwiseError, listed
from fieldwise.evaluation.comparison.split import split, target_of
from fieldwise.evaluation.confidence import Estimate, estimates
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.features.vocabulary import keys_of
from fieldwise.models.model import Model
from fieldwise.training import registry
from fieldwise.training.data.order import is_left_open, notice
from fieldwise.training.data.roles import with_roles_checked
from fieldwise.training.data.scaling import Scaling, Totals
from fieldwise.training.fit import fit
from fieldwise.training.progress import QUIET, Progress
from fieldwise.training.settings import Settings
from fieldwise.training.tuning.search import is_open

DEFAULT_MODELS = ("linear", "poly2", "fm", "ffm", "widedeep", "deepfm")
MODELS = tuple(name for name in registry.MODELS if name != "custom")


class _BarOnly(Progress):
    """Passes on how far a fit is, but not what it says."""

    def __init__(self, progress: Progress, name: str) -> None:
        self.progress, self.name = progress, name

    def stage(self, name: str, total: int | None = None) -> None:
        self.progress.stage(f"{self.name}: {name}", total)

    def advance(self, n_rows: int) -> None:
        self.progress.advance(n_rows)


@dataclass(frozen=True)
class _Entry:
    name: str
    metrics: dict[str, Estimate | None] = field(default_factory=dict)
    settings: Settings | None = None  # as passed to the fit
    facts: dict[str, Any] = field(default_factory=dict)  # its further cells in the table

    @property
    def loss(self) -> Estimate:
        loss = next(iter(self.metrics.values()))
        assert loss is not None
        return loss


def _settings_for(name: str, given: Mapping[str, Any], data: Labelled) -> Settings:
    """Each model takes those of the given settings that apply to it."""
    spec = registry.spec_of(name)
    values = {key: value for key, value in given.items() if key not in spec.fixed}
    values["model"] = name
    if values.get("solver") not in spec.solvers:
        values.pop("solver", None)
    everything = Settings(**values)
    applicable = registry.solver_class(everything).applicable(everything)
    settings = registry.settings_from({key: value for key, value in values.items() if key in applicable})
    return registry.rewritten(registry.checked(settings), data)


def _file_size(model: Model) -> int:
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model"))
        return path.stat().st_size


@dataclass(frozen=True)
class _Contest:
    train: Labelled
    target: Target
    values: Mapping[str, Any]  # the settings that were given
    given: Settings
    progress: Progress

    def fit(self, name: str, settings: Settings, data: Labelled, valid: Labelled | None = None) -> Model:
        return fit(data, settings, valid, _BarOnly(self.progress, name), self.target)

    def outcomes(self, model: Model, data: Labelled, is_sampled: bool = True) -> Outcomes:
        """Rows weigh what they do in training: by their class, and for the negatives that sampling left out."""
        given = self.given
        groups = [given.validation_group] if given.validation_group and data.table.find(given.validation_group) else []
        outcomes = Outcomes.of(model, data, groups, given.n_threads)
        targets, weights = outcomes.targets, outcomes.weights
        if self.target.labels:
            totals = Totals.of(outcomes.observed, 1, self.target.objective.n_outputs)
            targets, weights = totals.scaling(self.target, given.class_weight)(targets, weights)
            if is_sampled and given.negative_sampling_rate != 1:
                targets, weights = Scaling(class_weights=(1 / given.negative_sampling_rate, 1))(targets, weights)
        return replace(outcomes, targets=targets, weights=weights)

    def trained(self, name: str, n_trials: int) -> tuple[Model, Settings, float]:
        settings = _settings_for(name, self.values, self.train)
        started = time.perf_counter()
        model = self.fit(name, settings, self.train)
        if n_trials and (better := self._search(name, model, settings, n_trials)):
            del model
            model, settings = self.fit(name, better, self.train), better
        return model, settings, time.perf_counter() - started

    def _search(self, name: str, model: Model, settings: Settings, n_trials: int) -> Settings | None:
        """Trials stop on, and are judged by, a part of the training rows."""
        from fieldwise.evaluation.comparison.search import search

        train, valid = split(self.train, self.target, settings)

        def loss_of(trial: Settings) -> Estimate:
            outcomes = self.outcomes(self.fit(f"{name}, tuning", trial, train, valid), valid)
            return _Entry(name, estimates(outcomes, self.target.objective)).loss

        return search(model, settings, n_trials, loss_of)


def _table(entries: list[_Entry], groups: Any) -> pl.DataFrame:
    """The best first, and the skipped last."""
    ranked = sorted((entry for entry in entries if entry.metrics), key=lambda entry: entry.loss.value)
    lines = []
    for entry in ranked:
        line: dict[str, Any] = {"model": entry.name}
        for name, estimate in (entry.metrics | {"gap": entry.loss - ranked[0].loss}).items():
            line |= {name: estimate and estimate.value, f"{name}_margin": estimate and estimate.margin(groups)}
        lines.append(line | entry.facts)
    lines += [{"model": entry.name} | entry.facts for entry in entries if not entry.metrics]
    schema: dict[str, Any] = dict.fromkeys([*lines[0], "skipped"], pl.Float64) | {"bytes": pl.Int64}
    return pl.from_dicts(lines, schema | dict.fromkeys(("model", "settings", "skipped"), pl.String))


def _in_order(models: Sequence[str] | str | None) -> list[str]:
    """From the simplest, which then wins a tie."""
    models = DEFAULT_MODELS if models is None else [models] if isinstance(models, str) else list(models)
    for name in models:
        check_choice("Each of models (--models)", name, MODELS)
    if not models:
        raise FieldwiseError(f"models is empty. Choose from {listed(list(MODELS), 30)}.")
    return [name for name in MODELS if name in models]


def compare(
    data: Labelled,
    values: Mapping[str, Any],
    test: Labelled | None = None,
    models: Sequence[str] | None = None,
    n_trials: int = 0,
    progress: Progress = QUIET,
    refits: bool = True,
) -> tuple[pl.DataFrame, Model]:
    """Gives the table of results and the best model, for the settings `values`.

    Without `test` rows some are held out, which `refits` gives back."""
    names, given = _in_order(models), registry.with_task(Settings(**values))
    check_number("tune", n_trials, 0, whole=True)
    if n_trials:
        import_module("fieldwise.evaluation.comparison.search")  # A missing extra shows before any work.
    if given.task == "ranking" or given.workers or given.checkpoint:
        raise FieldwiseError(
            "compare does without ranking, workers and checkpoints. Remove that setting, or use train."
        )
    data, test = with_roles_checked(data, given), test and with_roles_checked(test, given)
    target = target_of(data, given)
    if test is None and is_open(given) and is_left_open(given, data):
        encoder = Encoder.plan(data.table, given.columns, given.fields, data.not_features, given.n_threads, data)
        noticed = notice(encoder, data).announced(progress)
        values, given = {**values, **noticed}, replace(given, **noticed)
    train, held_out = (data, test) if test else split(data, target, given)
    contest = _Contest(train, target, {**values, "random_state": given.random_state}, given, progress)
    entries: list[_Entry] = []
    best: tuple[_Entry, Model] | None = None
    for name in names:
        try:
            model, settings, seconds = contest.trained(name, n_trials)
        except (FieldwiseError, MemoryError) as error:
            if best is None and name in ("linear", names[-1]):  # Then the rows or settings are at fault.
                raise
            reason = str(error) if isinstance(error, FieldwiseError) else "It ran out of memory."
            entries.append(_Entry(name, facts={"skipped": reason}))
            progress.note(f"{name}: skipped. {reason}")
            continue
        outcomes = contest.outcomes(model, held_out, is_sampled=test is None)
        chosen = ", ".join(f"{key}={value}" for key, value in model.chosen.items())
        facts = {"seconds": seconds, "bytes": _file_size(model), "settings": chosen}
        entries.append(entry := _Entry(name, estimates(outcomes, target.objective), settings, facts))
        progress.note(
            f"{name}: {next(iter(entry.metrics))} {entry.loss.value:#.5g} on {len(outcomes.targets):,} rows; {chosen}"
        )
        if best is None or entry.loss.value < best[0].loss.value:
            best = entry, model
        del model
    assert best is not None and best[0].settings is not None
    table = _table(entries, next(map(keys_of, outcomes.columns.values()), outcomes.groups))
    if test is not None or not refits:
        return table, best[1]
    name, settings, best = best[0].name, best[0].settings, None
    progress.note(f"Fitting {name} again, on all rows.")
    return table, contest.fit(name, settings, data)
