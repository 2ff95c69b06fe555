"""Gibbs sampling and ALS for the FM. One epoch is one sweep. docs/internals/gibbs.md states the model."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtr

from fieldwise.errors import FieldwiseError
from fieldwise.features import kinds
from fieldwise.limits import require_memory
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.objectives import Binary, Objective, SquaredError
from fieldwise.objectives.base import Observed
from fieldwise.rows import Rows
from fieldwise.training.data.dataset import Dataset, Examples
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Resolved, Settings, Stream
from fieldwise.training.solvers.base import Challenge, Solver
from fieldwise.training.solvers.gibbs.budget import FEW_FIELDS, MOST_SWEEPS, N_KEPT_DRAWS, Budget, posterior_mean_rank
from fieldwise.training.solvers.gibbs.chain import Chain
from fieldwise.training.solvers.gibbs.design import Design, TrainingDesign, factorization_of, n_lanes
from fieldwise.training.solvers.gibbs.matching import PROBIT_TO_LOGIT, matching_chances, matching_scores
from fieldwise.training.solvers.gibbs.posterior_mean import PosteriorMean

_CALIBRATION_ROWS = 2**15  # ample for a slope and an offset
_SWEEPS_TO_LEARN_PRIORS = 30  # The priors settle long before the predictions do.
_POINT_ESTIMATE_SHRINKAGE = 4  # one set of factors needs a tighter prior than an average over many


def _priors(problem: Problem, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Gives each feature's prior, which is that of its field, and whether each prior has a mean to learn.

    Only a field with exactly one entry in every row has: elsewhere, a value that was never seen makes no entry,
    and so counts as zero, which must then be a typical value.
    """
    encoder, n_fields = problem.encoder, len(problem.encoder.field_names)
    owners = np.maximum.accumulate(np.where(encoder.tied_fields(), 0, np.arange(n_fields)))
    groups, has_mean = np.full(problem.n_features, -1), np.zeros(n_fields, bool)
    for coder, (_, first) in zip(encoder.coders, encoder.starts().values(), strict=False):
        has_mean[first : first + len(coder.field_names)] = isinstance(coder.kind, kinds.Categorical | kinds.Binned)
    groups[rows.features] = owners[rows.fields]
    for block in rows.blocks:
        groups[block.first_feature :][block.pool.features] = owners[block.first_field :][block.pool.fields]
    # A feature that no row has joins the one before it, if that is of the same coder.
    for feature, (_, field) in dict(zip(problem.column_starts(), encoder.starts().values(), strict=True)).items():
        if feature < len(groups) and groups[feature] < 0:
            groups[feature] = owners[field]
    last_with_a_group = np.maximum.accumulate(np.where(groups < 0, 0, np.arange(len(groups))))
    return groups[last_with_a_group], has_mean


def _in_sweep_order(examples: Examples) -> Examples:
    """Gives the rows that weigh anything, sorted by their first feature so that its field is read in order."""
    kept, rows = np.flatnonzero(examples.weights > 0), examples.rows
    firsts = np.append(rows.features, 0)[rows.offsets[kept]]
    return examples.take(kept[np.argsort(firsts, kind="stable")])


class SweepSolver(Solver):
    """Gibbs sampling and ALS both hold all rows in memory, by feature."""

    name: str
    not_applicable: tuple[str, ...] = ("learning_rate", "l1", "dropout")

    def __init__(self, problem: Problem, settings: Resolved, start: Model | None = None) -> None:
        super().__init__(problem, settings)
        if start is not None:
            raise FieldwiseError(
                f"A model fitted by {self.name} cannot be updated, as each sweep needs all rows. "
                "Fit it again on all of them, or use another solver."
            )
        self.is_probit = problem.objective.link == "logistic"  # for two labels, as only the probit is conjugate
        train, n_features = problem.train, problem.n_features
        require_memory(
            6 * train.n_bytes + 4 * self._floats(train.n_rows, n_features),
            f"The {self.name} solver, on {train.n_rows:,} rows and {n_features:,} features,",
            "Use fewer factors, or the adagrad solver, which reads rows from disk.",
        )
        examples = _in_sweep_order(train.whole)
        groups, has_mean = _priors(problem, examples.rows)
        design = TrainingDesign(examples.rows, groups, settings.n_factors, settings.n_threads)
        self.chain = Chain(examples, design, has_mean, not self.is_probit, settings.random(Stream.GIBBS))
        self._valid: Design | None = None
        self._prepare(examples)

    def _floats(self, n_rows: int, n_features: int) -> int:
        """Estimates the most floats that it holds at once, beside the rows' entries."""
        return n_lanes(self.settings.n_factors) * (2 * n_rows + 8 * n_features)

    def _prepare(self, examples: Examples) -> None:
        """Sets up what a subclass adds to the chain."""

    @classmethod
    def title(cls, settings: Settings) -> str:
        return f"the {cls.name} solver"

    @classmethod
    def lacks(cls, settings: Settings, objective: Objective, has_base_scores: bool, has_vectorless: bool) -> str | None:
        """Each conditional must be normal, as it is under the squared error and, with a probit, for two labels."""
        if not isinstance(objective, SquaredError | Binary):
            return "several classes" if objective.n_outputs > 1 else f"the loss {objective.name}"
        if has_base_scores:
            return "an offset in log odds, as its scores are probits"
        return "columns for training only" if has_vectorless else None

    @classmethod
    def applicable(cls, settings: Settings) -> set[str]:
        """A rate or a penalty of zero is honoured by having none."""
        return super().applicable(settings) - {name for name in cls.not_applicable if getattr(settings, name) != 0}

    def _predictions(self, scores: np.ndarray) -> np.ndarray:
        return ndtr(scores, dtype=float) if self.is_probit else scores.astype(float)

    def _loss(self, predictions: np.ndarray, rows: Examples | Chain) -> float:
        loss = float((rows.weights * self.problem.objective.losses(predictions, rows.targets)).sum())
        return loss / float(rows.weights.sum(dtype=float) or 1)

    def _valid_predictions(self, valid: Dataset) -> np.ndarray:
        """Predicts the validation rows from the chain's current parameters."""
        train = self.chain.design
        self._valid = self._valid or Design(valid.whole.rows, train.n_features, train.n_factors, train.n_threads)
        self._valid.parameters[:] = self.chain.parameters()
        scores = self._valid.score(np.ones(valid.n_rows, np.float32)) + self.chain.bias
        if (level := valid.whole.base_scores) is not None:  # which only a search gives it
            scores += level / PROBIT_TO_LOGIT if self.is_probit else level
        return self._predictions(scores)

    def state(self) -> dict[str, Any]:
        return {"chain": self.chain.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.chain.restore(state["chain"])


class ALSSolver(SweepSolver):
    """Finds the most probable parameters. Where `l2` is "auto", the priors are those that a short chain ends with."""

    name = "als"
    not_applicable = ("negative_sampling_rate", *SweepSolver.not_applicable)  # which shifts log odds, not probits

    @property
    def link(self) -> str:
        return "probit" if self.is_probit else super().link

    @classmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        return {"solver": cls.name, "n_factors": 8, "dropout": 0.0, "max_epochs": 50}

    def epoch(self, number: int, progress: Progress) -> float:
        chain = self.chain
        if number == 1:
            self._set_priors()
        chain.draw_parameters(None)
        progress.advance(self.problem.train.n_rows)
        return self._loss(self._predictions(chain.scores), chain)

    def _set_priors(self) -> None:
        chain, l2, linear_l2 = self.chain, self.settings.l2, self.settings.linear_l2
        if "l2" in self.settings.blank:
            for sweep in range(_SWEEPS_TO_LEARN_PRIORS):
                chain.step(self.settings.random(Stream.GIBBS, 1, sweep))
            chain.precisions[:, 1:] *= _POINT_ESTIMATE_SHRINKAGE
        else:
            chain.precisions[:] = l2
        if "linear_l2" not in self.settings.blank:
            chain.precisions[:, 0], chain.means[:, 0] = linear_l2 / chain.noise_variance, 0

    def validate(self, valid: Dataset) -> float:
        return self._loss(self._valid_predictions(valid), valid.whole)

    def scorer(self) -> Factorization:
        return factorization_of(self.chain.bias, self.chain.parameters()[None])

    def optimizer(self) -> dict[str, Any]:
        return {}


class PosteriorMeanSolver(SweepSolver):
    """Gives the posterior mean as one FM, which AdaGrad can update. A classifier's link is logistic.

    The draw of sweep t counts t times. The first sweeps then hardly count, and the fit can stop after any.
    """

    name, patience, needs_validation = "gibbs", None, False
    not_applicable = ("l2", "linear_l2", *SweepSolver.not_applicable)

    @classmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        n_factors = 32 if len(problem.encoder.field_names) <= FEW_FIELDS else 16
        return {"solver": cls.name, "n_factors": n_factors, "dropout": 0.0, "max_epochs": MOST_SWEEPS}

    def _floats(self, n_rows: int, n_features: int) -> int:
        mean = n_lanes(posterior_mean_rank(self.settings.n_factors)) * (2 * n_rows + 9 * n_features)
        return super()._floats(n_rows, n_features) + mean

    def _prepare(self, examples: Examples) -> None:
        settings = self.settings
        self.posterior_mean = PosteriorMean(
            self.chain.squared_norms, posterior_mean_rank(settings.n_factors), settings.n_threads
        )
        self._sampled = np.arange(0, len(examples), len(examples) // _CALIBRATION_ROWS + 1)
        self._sample = examples.take(self._sampled)
        self._examples, self._n_sweeps = examples, 0
        self._scorer: Factorization | None = None
        # Running means: of the training rows' scores, and of the predictions for the sample and the validation rows.
        self._means = {name: np.zeros(1, np.float32) for name in ("scores", "sample", "valid")}

    def _average(self, name: str, predictions: np.ndarray) -> np.ndarray:
        self._means[name] = self._means[name] + (predictions - self._means[name]) * (2 / (self._n_sweeps + 1))
        return self._means[name]

    def epoch(self, number: int, progress: Progress) -> float:
        chain, self._n_sweeps, self._scorer = self.chain, number, None
        chain.step(self.settings.random(Stream.GIBBS, number))
        parameters = chain.parameters()
        self.posterior_mean.add(chain.bias, parameters[:, 0], parameters[:, 1:], number)
        self._average("scores", chain.scores)
        progress.advance(self.problem.train.n_rows)
        return self._loss(self._average("sample", self._predictions(chain.scores[self._sampled])), self._sample)

    def validate(self, valid: Dataset) -> float:
        """Gives the loss of the draws' mean prediction; after the last sweep, that of the model itself."""
        mean = self._average("valid", self._valid_predictions(valid))
        return super().validate(valid) if self._n_sweeps == self.settings.max_epochs else self._loss(mean, valid.whole)

    def validated(self, valid: Dataset) -> tuple[np.ndarray, Observed]:
        is_last = self._n_sweeps == self.settings.max_epochs
        return super().validated(valid) if is_last else (self._means["valid"], valid.whole.observed)

    def scorer(self) -> Factorization:
        """A classifier is rescaled to give the draws' mean probabilities, which allows for their spread."""
        if self._scorer is None:
            n_threads, model = self.settings.n_threads, self.posterior_mean.mean()
            if self.posterior_mean.rank:
                model = matching_scores(model, self._examples, self._means["scores"], n_threads)
            if self.is_probit:
                model = matching_chances(model, self._sample, self._means["sample"], n_threads)
            self._scorer = model
        return self._scorer

    def optimizer(self) -> dict[str, Any]:
        """Gives what AdaGrad would have after a pass over the same rows, so that its steps are as careful."""
        chain, rank = self.chain, self.posterior_mean.rank
        squared_gradient = self.problem.objective.curvature * chain.noise_variance
        sums = (1 + squared_gradient * chain.squared_norms).astype(np.float32)
        rate = min(0.8 / max(self.problem.width, 1), 0.1)
        return {
            "counts": chain.counts.astype(np.float32),
            "weight_sums": sums,
            "factor_sums": [sums],
            "bias_sum": 1 + squared_gradient * float(chain.weights.sum(dtype=float)),
            "duals": np.zeros((0, 2), np.float32),
            "n_steps": self.problem.train.n_rows,
            "settings": {
                "solver": "adagrad",
                "n_factors": rank,
                "learning_rate": rate,
                "l2": 0.3,
                "linear_l2": 3.0,
                "dropout": 0.0,
            },
        }

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "posterior_mean": self.posterior_mean.state(),
            "means": self._means,
            "n_sweeps": self._n_sweeps,
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.posterior_mean.restore(state["posterior_mean"])
        self._means, self._n_sweeps = state["means"], state["n_sweeps"]


class GibbsSolver(PosteriorMeanSolver):
    """A regression also keeps a few draws, evenly spaced over the chain's second half, for intervals."""

    @classmethod
    def challenges(cls, folds: list[Problem], given: Settings, rival: Resolved, work: float) -> list[Challenge]:
        """A number of factors that is given rules it out too, since the posterior mean has more than the draws."""
        if {"solver", "n_factors", "max_epochs", "workers", *cls.not_applicable}.intersection(given.given()):
            return []
        return Budget(folds, work).challenges(cls.name, rival)

    def _floats(self, n_rows: int, n_features: int) -> int:
        draws = 3 * N_KEPT_DRAWS * (self.settings.n_factors + 1) * n_features
        return super()._floats(n_rows, n_features) + (0 if self.is_probit else draws)

    def _prepare(self, examples: Examples) -> None:
        super()._prepare(examples)
        self._draws: list[dict[str, Any]] = []
        last = self.settings.max_epochs
        self._kept_sweeps = set(np.linspace(last, last // 2 + 1, 0 if self.is_probit else N_KEPT_DRAWS, dtype=int))

    def epoch(self, number: int, progress: Progress) -> float:
        loss, chain = super().epoch(number, progress), self.chain
        if number in self._kept_sweeps:
            parameters = chain.parameters(self.settings.random(Stream.GIBBS, 2, number))
            self._draws.append({"bias": chain.bias, "parameters": parameters, "noise": chain.noise_variance})
        return loss

    def extras(self) -> dict[str, Any]:
        if not self._draws:
            return {}
        biases, parameters, noise = (np.array([draw[name] for draw in self._draws]) for name in self._draws[0])
        draws, updates = factorization_of(biases, parameters).state(), self.problem.encoder.updates
        return {"posterior": {"draws": draws, "noise_variance": float(noise.mean()), "updates": updates}}

    def state(self) -> dict[str, Any]:
        return super().state() | {"draws": self._draws}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._draws = [{name: draw[name] for name in ("bias", "parameters", "noise")} for draw in state["draws"]]
