"""A fitted model: everything between a raw row and its prediction."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, quoted, warn
from fieldwise.features.base_scores import read_base_scores
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import ROLES, Labelled, with_column
from fieldwise.features.target import Target
from fieldwise.features.unseen import counter_for
from fieldwise.forks import watched_after_fork
from fieldwise.models import archive, packing
from fieldwise.models.consistency import background_from, check_optimizer, check_pair_weights, check_posterior
from fieldwise.models.layout import Layout
from fieldwise.models.migrations import migrated
from fieldwise.models.scorer import Scorer
from fieldwise.objectives import Objective
from fieldwise.objectives.links import Link
from fieldwise.rows import Rows
from fieldwise.tables.interaction_matrices import InteractionMatrix, ranking_rows
from fieldwise.tables.table import Batch, Table

# Imported on demand, as some need an extra. A model file can name only these.
_FAMILIES = {
    "factorization": ("factorization", "Factorization"),
    "multiclass": ("multiclass", "Multiclass"),
    "foreign": ("foreign", "Foreign"),
    "network": ("network", "NetworkScorer"),
}


def scorer_from(state: dict[str, Any]) -> Scorer:
    module, name = _FAMILIES[state["family"]]
    return getattr(import_module(f"fieldwise.models.{module}"), name).from_state(state)


@dataclass
class Model:
    encoder: Encoder
    layout: Layout
    target: Target
    scorer: Scorer
    link: Link
    settings: dict[str, Any]  # as given, in plain values; "model" names the kind of model
    chosen: dict[str, Any] = field(default_factory=dict)  # what was used where the settings left it open
    history: list[dict[str, float]] = field(default_factory=list)  # each epoch's losses
    summary: dict[str, Any] = field(default_factory=dict)  # counts of rows, the target's mean, the best epoch
    optimizer: dict[str, Any] = field(default_factory=dict)  # what its solver needs to go on
    background: Rows | None = None  # a sample of the training rows
    extras: dict[str, Any] = field(default_factory=dict)  # arrays and plain values that other parts keep here
    calibration: dict[str, Any] | None = None  # how `link` was corrected, and under "link" what it was before
    compaction: dict[str, Any] | None = None  # how the parameters were pruned, and the "bits" that each is saved in

    @property
    def objective(self) -> Objective:
        return self.target.objective

    @property
    def n_outputs(self) -> int:
        """1, or with more than two classes their number."""
        return self.objective.n_outputs

    def goal(self) -> str:
        """Says in words what the model predicts."""
        target = self.target
        if target.trials:
            return f"the rate of {quoted(target.name)} in {quoted(target.trials)}"
        names = {"target": target.name, "user": self.settings["user"], "item": self.settings["item"]}
        names |= {"positive": target.labels[1]} if target.labels else {}
        return self.objective.goal.format(
            **{role: quoted(name) for role, name in names.items()}, **vars(self.objective)
        )

    def uncalibrated(self) -> Model:
        return replace(self, link=Link(**self.calibration["link"]), calibration=None) if self.calibration else self

    @property
    def sources(self) -> list[str]:
        """The columns that a prediction reads."""
        return list(dict.fromkeys([*self.encoder.sources, *self.target.inputs]))

    def reading(self, data: Any, exposure: Any = None, offset: Any = None) -> tuple[Model, Table]:
        """Gives a model and a table to predict with, where these values or columns replace those of training."""
        table, target = self._open_labelled(data), self.target
        for role, column in {"exposure": exposure, "offset": offset}.items():
            if column is not None:
                self._check_role(role)
                table, name = with_column(table, role, column)
                as_values = tuple(other for other in target.as_values if other != role)
                target = replace(target, as_values=as_values, **{role: name})
        return replace(self, target=target), table

    def _check_role(self, role: str) -> None:
        if role == "exposure" and self.link.name != "log":
            raise FieldwiseError("An exposure is for a model of counts or amounts, which this is not. Remove it.")
        if role == "offset" and not (self.target.offset or role in self.target.as_values):
            raise FieldwiseError("This model was fitted without an offset. Remove it, or fit the model with one.")

    def warn_of_absent_roles(self) -> None:
        for role in {"exposure", "offset"}.intersection(self.target.as_values):
            taken = "1" if role == "exposure" else "0"
            warn(
                f"The model was fitted with values of {role}, but these rows have none, so it is taken to be "
                f"{taken}. Give {role}= (--{role})."
            )

    def batches(self, data: Any, also: Sequence[str] = ()) -> Iterator[Batch]:
        """The rows of `data`, with the columns that a prediction reads and those in `also`."""
        return self.layout.open(data).batches(list(dict.fromkeys([*self.sources, *also])))

    def labelled(self, data: Any, y: Any = None, weight: Any = None, trials: Any = None, **roles: Any) -> Labelled:
        """Opens `data` as the model reads it. All but the weight are by default the columns of training."""
        table, target = self._open_labelled(data), self.target
        implied_target = self.settings["item"] if target.task == "ranking" else None
        is_same_target = not isinstance(y, str) or table.find(y) == table.find(target.name)
        if trials is None and target.trials and (y is None or (is_same_target and table.find(target.trials))):
            trials = target.trials
        if y is None and not table.is_sparse and (table.find(target.name) or not implied_target):
            y = target.name
        if weight is None and implied_target and target.weight:
            weight = table.find(target.weight)
        return Labelled.of(table, y, weight, trials, implied_target, **self._roles_in(table, roles))

    def _open_labelled(self, data: Any) -> Table:
        return self.layout.open(ranking_rows(data, self.settings | {"task": self.target.task}))

    def _roles_in(self, table: Table, given: dict[str, Any]) -> dict[str, Any]:
        roles = {role: column for role, column in given.items() if column is not None}
        for role in ROLES:
            column, is_needed = getattr(self.target, role), role != "group" or self.objective.needs_groups
            if role in roles:
                self._check_role(role)
            elif column and (is_needed or table.find(column)):
                roles[role] = column
            elif is_needed and role in self.target.as_values:
                raise FieldwiseError(
                    f"The model was fitted with values of {role}. Give those of these rows too, as {role}= (--{role})."
                )
        return roles

    def labelled_to_update(
        self, data: Any, y: Any = None, weight: Any = None, trials: Any = None, **roles: Any
    ) -> Labelled:
        """As `labelled`, and with the weight column of training too."""
        table, column = self._open_labelled(data), self.target.weight
        has_weights = weight is not None or isinstance(table, InteractionMatrix)
        if not has_weights and column and not (weight := table.find(column)):
            warn(
                f"{table.label} lacks the weight column of training, {quoted(column)}, so its rows all weigh the same."
            )
        return self.labelled(table, y, weight, trials, **roles)

    def with_base_scores(self, scores: np.ndarray, base_scores: np.ndarray | None) -> np.ndarray:
        """Adds them in the units of the scorer, so that the link then gives the whole prediction."""
        return scores if base_scores is None else scores + base_scores.T / self.link.scale

    @watched_after_fork
    def scores(self, batch: Batch, n_threads: int = 1) -> np.ndarray:
        """Gives the shape (draws, rows), or (classes, rows), before the link."""
        rows = self.encoder.encode(batch, n_threads)
        counter_for(self.encoder).warn_if_most(rows)
        scores = self.scorer.score(rows, n_threads)
        if not (finite := np.isfinite(scores).all(0)).all():
            raise FieldwiseError(f"{batch.place(int(finite.argmin()))} has values too large to score. Scale them down.")
        return self.with_base_scores(scores, read_base_scores(batch, self.target))

    def predict(self, batch: Batch, n_threads: int = 1) -> np.ndarray:
        """Gives the positive label's probability, the predicted value, or probabilities of shape (rows, classes)."""
        return self.link.predict(self.scores(batch, n_threads))

    def state(self) -> dict[str, Any]:
        scorer = self.scorer.state()
        return vars(self) | {
            "format_version": archive.FORMAT_VERSION,
            "encoder": self.encoder.state(),
            "layout": asdict(self.layout),
            "target": self.target.state(),
            "scorer": packing.packed(scorer, self.compaction["bits"]) if self.compaction else scorer,
            "link": asdict(self.link),
            "background": None if self.background is None else self.background.state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Model:
        state = migrated(state)
        encoder = Encoder.from_state(state["encoder"])
        sizes = encoder.n_features, len(encoder.field_names)
        parts: dict[str, Any] = {
            "encoder": encoder,
            "layout": Layout(**state["layout"]),
            "target": Target.from_state(state["target"]),
            "scorer": scorer_from(packing.unpacked(state["scorer"]) if state.get("compaction") else state["scorer"]),
            "link": Link(**state["link"]),
            "background": state["background"] and background_from(state["background"], *sizes),
        }
        model = cls(**state | parts)
        if (
            not model.scorer.n_outputs
            == model.n_outputs
            == (len(model.target.labels) if model.link.name == "softmax" else 1)
        ):
            raise ValueError("the parameters, the link and the labels differ in their number of classes")
        model.scorer.check(*sizes)
        check_optimizer(model.optimizer, model.scorer, model.chosen)
        check_pair_weights(model.optimizer, model.extras)
        check_posterior(model.extras, encoder.updates, *sizes)
        model.uncalibrated()  # checks the link that it keeps
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return Model.from_state, (self.state(),)

    def save(self, path: str | os.PathLike[str]) -> None:
        archive.write(path, "model", self.state(), deflates=bool(self.compaction))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        state = archive.read(path, "model")
        try:
            return cls.from_state(state)
        except FieldwiseError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise FieldwiseError(f"{path} does not hold a model that this version can use ({error!r}).") from error
