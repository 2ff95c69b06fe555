"""A fitted model: everything between a raw row and its prediction."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from importlib import import_module
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.features.unseen import counter_for
from fieldwise.models import archive
from fieldwise.models.consistency import background_from, check_optimizer, check_posterior
from fieldwise.models.layout import Layout
from fieldwise.models.migrations import migrated
from fieldwise.models.scorer import Scorer
from fieldwise.objectives import Objective
from fieldwise.objectives.links import Link
from fieldwise.rows import Rows
from fieldwise.tables.table import Batch

# Imported on demand, as some need an extra. A model file can name only these.
_FAMILIES = {
    "factorization": ("factorization", "Factorization"),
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

    @property
    def objective(self) -> Objective:
        return self.target.objective

    def goal(self) -> str:
        """Says in words what the model predicts."""
        target = self.target
        if target.trials:
            return f"the rate of {quoted(target.name)} in {quoted(target.trials)}"
        names = {"target": target.name, "user": self.settings["user"], "item": self.settings["item"]}
        names |= {"positive": target.labels[1]} if target.labels else {}
        return self.objective.goal.format(**{role: quoted(name) for role, name in names.items()})

    def batches(self, data: Any, also: Sequence[str] = ()) -> Iterator[Batch]:
        """The rows of `data`, with the columns that the encoder reads and those in `also`."""
        return self.layout.open(data).batches(list(dict.fromkeys([*self.encoder.sources, *also])))

    def labelled(self, data: Any, y: Any = None, weight: Any = None, trials: Any = None) -> Labelled:
        """Opens `data` as the model reads it. By default its target and trials are the columns of training."""
        table, target = self.layout.open(data), self.target
        implied_target = self.settings["item"] if target.task == "ranking" else None
        if y is None:
            trials = target.trials if trials is None else trials
            if not table.is_sparse and (table.find(target.name) or not implied_target):
                y = target.name
        if weight is None and implied_target and target.weight:
            weight = table.find(target.weight)
        return Labelled.of(table, y, weight, trials, implied_target)

    def scores(self, batch: Batch, n_threads: int = 1) -> np.ndarray:
        """Shape (draws, rows), before the link."""
        rows = self.encoder.encode(batch, n_threads)
        counter_for(self.encoder).warn_if_most(rows)
        scores = self.scorer.score(rows, n_threads)
        if not (finite := np.isfinite(scores).all(0)).all():
            raise FieldwiseError(f"{batch.place(int(finite.argmin()))} has values too large to score. Scale them down.")
        return scores

    def predict(self, batch: Batch, n_threads: int = 1) -> np.ndarray:
        """The positive label's probability, or the predicted value."""
        return self.link.predict(self.scores(batch, n_threads))

    def state(self) -> dict[str, Any]:
        return vars(self) | {
            "format_version": archive.FORMAT_VERSION,
            "encoder": self.encoder.state(),
            "layout": asdict(self.layout),
            "target": self.target.state(),
            "scorer": self.scorer.state(),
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
            "scorer": scorer_from(state["scorer"]),
            "link": Link(**state["link"]),
            "background": state["background"] and background_from(state["background"], *sizes),
        }
        model = cls(**state | parts)
        model.scorer.check(*sizes)
        check_optimizer(model.optimizer, model.scorer, model.chosen)
        check_posterior(model.extras, encoder.updates, *sizes)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return Model.from_state, (self.state(),)

    def save(self, path: str | os.PathLike[str]) -> None:
        archive.write(path, "model", self.state())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        state = archive.read(path, "model")
        try:
            return cls.from_state(state)
        except FieldwiseError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise FieldwiseError(f"{path} does not hold a model that this version can use ({error!r}).") from error
