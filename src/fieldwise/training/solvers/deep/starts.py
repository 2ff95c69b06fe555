"""Where a deep model's tables start: from nothing, from a fitted FM, or from the model that is updated."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features.target import as_label
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.multiclass import Multiclass
from fieldwise.models.network import NetworkScorer, weights_shape
from fieldwise.training.data.problem import Problem
from fieldwise.training.settings import AUTO, Settings

_LOGISTIC_PER_PROBIT = 1.702  # σ(1.702 x) is within 0.01 of Φ(x)
_FIRST_SPREAD = 0.03  # of a new vector's components
_FROZEN = 1e24  # an accumulator with which no step moves a vector
_SQUARES_PER_ROW = 0.01  # what each row is taken to have added to a fitted FM's accumulators


def _tables_of(scorer: Factorization | Multiclass) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray | None]:
    """Gives the bias, weights, vectors and readout. They are the last draw's, as factors cannot be averaged."""
    k = scorer.n_factors
    if isinstance(scorer, Multiclass):
        head, vectors = scorer.head[:, : scorer.n_classes], scorer.factors[..., :k].reshape(scorer.n_features, -1)
        return head[0], scorer.weights[:, : scorer.n_classes], vectors, head[1 : 1 + k].T
    return float(scorer.bias[-1]), scorer.weights[-1], scorer.factors[-1, ..., :k].reshape(scorer.n_features, -1), None


def multiclass_of(
    bias: np.ndarray, weights: np.ndarray, vectors: np.ndarray, readout: np.ndarray, n_fields: int | None
) -> Multiclass:
    factors = vectors.reshape(len(weights), n_fields or 1, -1)
    head = np.vstack([bias, readout.T])
    return Multiclass.from_state({"head": head, "weights": weights, "factors": factors, "field_aware": bool(n_fields)})


def factorization_of(bias: float, weights: np.ndarray, vectors: np.ndarray, n_fields: int | None) -> Factorization:
    n_factors = vectors.shape[1] // (n_fields or 1)
    scorer = Factorization.zeros(len(weights), n_factors, n_fields)
    scorer.bias[0], scorer.weights[0] = bias, weights
    scorer.factors[0, ..., :n_factors] = vectors.reshape(len(weights), n_fields or 1, n_factors)
    return scorer


def initial_fm(settings: Settings) -> tuple[Model, Factorization | Multiclass]:
    """Gives the FM that `init` is or names, if the settings can start from it."""
    init = settings.init
    model = Model.load(init) if isinstance(init, str | os.PathLike) else init
    scorer = model.scorer if isinstance(model, Model) else None
    if not isinstance(scorer, Factorization | Multiclass) or scorer.field_aware:
        raise FieldwiseError("init must be a fitted FM, or the path of its file.")
    if scorer.n_factors and settings.n_factors not in (AUTO, scorer.n_factors):
        raise FieldwiseError(
            f"n_factors is {settings.n_factors}, but the FM in init has {scorer.n_factors}. Leave n_factors unset."
        )
    return model, scorer


@dataclass
class Tables:
    """Each feature's parameters and optimiser state, on the CPU."""

    bias: Any
    weights: np.ndarray
    duals: np.ndarray
    weight_squares: np.ndarray
    vectors: np.ndarray
    vector_squares: np.ndarray
    readout: np.ndarray | None = None  # of an FM for several classes; else the network keeps its own

    @classmethod
    def blank(cls, problem: Problem, n_vectors: int, vector_length: int) -> Tables:
        """They predict the mean."""
        shape = weights_shape(problem.encoder.n_features, problem.objective.n_outputs)
        by_feature = np.zeros(shape, np.float32), np.zeros(shape, np.float32), np.ones(shape, np.float32)
        return cls(
            problem.constant,
            *by_feature,
            np.zeros((n_vectors, vector_length), np.float32),
            np.ones(n_vectors, np.float32),
        )

    def adopt(self, model: Model, moved: np.ndarray) -> None:
        """Go on from a deep model, whose features now have the numbers `moved`."""
        old = model.scorer
        if isinstance(old, Factorization | Multiclass):
            self.bias, weights, vectors, self.readout = _tables_of(old)
        else:
            assert isinstance(old, NetworkScorer)
            self.bias, weights, vectors = old.parameters["bias"], old.weights, old.vectors
        state = {name: model.optimizer[name] for name in ("duals", "weight_squares", "vector_squares")}
        for name, saved in (state | {"weights": weights, "vectors": vectors}).items():
            at = moved[: len(saved)]
            getattr(self, name)[at[at >= 0]] = saved[at >= 0]

    def copy_fm(self, problem: Problem, settings: Settings, counts: np.ndarray) -> None:
        """Take an FM's parameters, in this fit's units, for the features that it has under the same name."""
        model, scorer = initial_fm(settings)
        theirs, ours = model.target, problem.target
        if theirs.objective != ours.objective or list(map(as_label, theirs.labels)) != list(map(as_label, ours.labels)):
            goals = [
                f"the labels {listed(list(target.labels))}" if target.labels else f"the loss {target.objective.name}"
                for target in (theirs, ours)
            ]
            raise FieldwiseError(f"The FM in init is for {goals[0]}, but this fit is for {goals[1]}. Fit both alike.")
        numbers = {name: feature for feature, name in enumerate(model.encoder.feature_names())}
        sources = np.array([numbers.get(name, -1) for name in problem.encoder.feature_names()], int)
        at = np.flatnonzero(sources >= 0)
        if not len(at):
            raise FieldwiseError("The FM in init has none of this table's features. Fit it on the same columns.")
        bias, weights, vectors, readout = _tables_of(scorer)
        link = problem.link(problem.objective.link, settings.negative_sampling_rate)
        unit = _LOGISTIC_PER_PROBIT if model.link.name == "probit" else 1.0
        scale = unit * model.link.scale / link.scale
        self.bias = scale * bias + (unit * np.array(model.link.offset) - link.offset) / link.scale
        self.weights[at] = scale * weights[sources[at]]
        # Steps at the full rate would undo what the FM has learnt.
        self.weight_squares.T[..., at] = squares = 1 + _SQUARES_PER_ROW * counts[at]
        if scorer.n_factors:  # A default FM may have none, and the vectors then start at random.
            self.vectors[at], self.vector_squares[at] = scale**0.5 * vectors[sources[at]], squares
            self.readout = readout

    def freeze(self, features: np.ndarray) -> None:
        self.vectors[features], self.vector_squares[features] = 0, _FROZEN

    def draw_new(self, counts: np.ndarray, rng: np.random.Generator) -> None:
        """A feature that training never meets keeps a zero vector."""
        new = np.flatnonzero((counts[: len(self.vectors)] > 0) & (self.vector_squares == 1) & ~self.vectors.any(1))
        self.vectors[new] = _FIRST_SPREAD * rng.standard_normal((len(new), self.vectors.shape[1]), np.float32)
