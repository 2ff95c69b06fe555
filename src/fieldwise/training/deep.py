"""The solver for every PyTorch model. docs/deep.md states the objective."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fieldwise.errors import needing

with needing("deep"):
    import torch
    from torch import Tensor, nn

from fieldwise.features.encoder import Encoder
from fieldwise.features.kinds import Cross
from fieldwise.limits import require_memory
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.network import NetworkScorer, batches_of
from fieldwise.models.scorer import Scorer
from fieldwise.networks.entries import TensorRows
from fieldwise.networks.network import Network
from fieldwise.networks.runtime import seeded, threads
from fieldwise.rows import Rows
from fieldwise.training import deep_devices, deep_plan, deep_starts
from fieldwise.training.dataset import Dataset
from fieldwise.training.deep_devices import Batch, Feed
from fieldwise.training.deep_plan import option
from fieldwise.training.deep_updates import Layers, LazyVectors, Slopes, Vectors, Weights, array_of
from fieldwise.training.gradient import Diverged
from fieldwise.training.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings
from fieldwise.training.solver import Solver

_TABLE_RATE = 100  # AdaGrad's and FTRL's rate, as a multiple of Adam's
_FIRST_SPREAD = 0.03  # of a new vector's components
_CUT = 0.1
_WORTHWHILE = 1e-3  # a smaller relative gain in an epoch is a plateau
_FEWEST_ROWS_TO_NORMALIZE = 8
_STEPS_TO_SETTLE = 20  # that batch norm's statistics average over
_LARGEST_SANE_LOSS = 1e4
_SEED_STREAM, _ORDER_STREAM = 40, 41


class Gradients(NamedTuple):
    """Of the summed loss of a batch, so those of several batches add up."""

    layers: list[Tensor]
    weights: Slopes
    vectors: Slopes
    n_rows: int
    loss: Tensor


class DeepSolver(Solver):
    """A step is `apply(gradients(batch))`, for each of `batches(epoch)`."""

    patience = 2

    def __init__(self, problem: Problem, settings: Settings, start: Model | None = None) -> None:
        super().__init__(problem, settings)
        self.device = deep_devices.device_named(option(settings, "device") if start is None else self._device(start))
        old = start and start.scorer
        if isinstance(old, NetworkScorer):
            self.architecture, self.module_class = old.network.architecture, old.module_class
        else:
            self.architecture = deep_plan.architecture(problem.encoder, settings)
            self.module_class = option(settings, "network") if settings.model == "custom" else None
        self.batch_size = deep_plan.batch_size(problem, settings)
        self.n_steps, self.n_rows_before, self.is_update = 0, 0, start is not None
        self.valid_losses: list[float] = []
        self.rate_share = self.layers_share = 1.0

        n_features = problem.encoder.n_features
        crosses = problem.encoder.pairs if self.architecture.n_embedded < self.architecture.n_fields else []
        n_vectors = n_features - sum(pair.size for pair in crosses)
        self._require_memory(n_features, n_vectors)
        with seeded(int(settings.random(_SEED_STREAM).integers(2**63))):
            self.network = Network(self.architecture, settings.dropout, self.module_class).to(self.device)
        self.layers = Layers(self.network.parameters())
        self._norms = [module for module in self.network.modules() if isinstance(module, nn.BatchNorm1d)]
        self._make_tables(n_features, n_vectors, start)
        self.feed = Feed(problem.train, self.architecture.n_fields, self.device)

    def _device(self, start: Model) -> str | None:
        """A model that was trained on a GPU can be updated without one."""
        name = option(self.settings, "device")
        return name if torch.cuda.is_available() else "cpu"

    def _require_memory(self, n_features: int, n_vectors: int) -> None:
        n_floats = 8 * n_features + 3 * n_vectors * self.architecture.vector_length
        n_floats += 6 * min(self.batch_size, self.problem.train.n_rows) * self.architecture.width
        if self.module_class is None:
            with torch.device("meta"):
                n_floats += 6 * sum(parameter.numel() for parameter in Network(self.architecture).parameters())
        require_memory(
            4 * n_floats,
            f"{self.settings.model} with {n_features:,} features in {self.architecture.n_fields:,} fields",
            "Use fewer factors, fewer hidden units, smaller batches, or a higher min_count on its largest columns.",
        )

    def _make_tables(self, n_features: int, n_vectors: int, start: Model | None) -> None:
        problem, settings = self.problem, self.settings
        counts = problem.train.counts(n_features, self.architecture.n_fields)[:n_vectors]
        weights, duals = np.zeros((2, n_features), np.float32)
        vectors = np.zeros((n_vectors, self.architecture.vector_length), np.float32)
        weight_squares, vector_squares = np.ones(n_features, np.float32), np.ones(n_vectors, np.float32)
        mean = np.clip(problem.mean, 1e-6, 1 - 1e-6)
        bias = 0.0 if problem.is_regression else float(np.log(mean / (1 - mean)))
        if start is not None:
            assert problem.moved is not None
            old, state = start.scorer, start.optimizer
            if isinstance(old, Factorization):
                bias, old_weights, old_vectors = deep_starts.tables_of(old)
            else:
                assert isinstance(old, NetworkScorer)
                bias, old_weights, old_vectors = float(old.parameters["bias"][0]), old.weights, old.vectors
                self.network.load(old.parameters)
            for table, saved in (
                (weights, old_weights),
                (duals, state["duals"]),
                (weight_squares, state["weight_squares"]),
                (vectors, old_vectors),
                (vector_squares, state["vector_squares"]),
            ):
                moved = problem.moved[: len(saved)]
                table[moved[moved >= 0]] = saved[moved >= 0]
            self.layers.restore(state["layers"])
            self.n_steps, self.n_rows_before = state["n_steps"], start.summary["n_rows"]
            self.layers_share = state["layers_share"]
        elif (init := option(settings, "init")) is not None:
            at, bias, known_weights, known_vectors = deep_starts.matched(
                init, problem, settings, problem.link(self.link, settings)
            )
            weights[at], vectors[at] = known_weights, known_vectors
        # A feature that training never meets keeps a zero vector.
        fresh = np.flatnonzero((counts > 0) & (vector_squares == 1) & ~vectors.any(1))
        draws = settings.random(_SEED_STREAM, self.n_steps).standard_normal((len(fresh), vectors.shape[1]), np.float32)
        vectors[fresh] = settings.options.get("_spread", _FIRST_SPREAD) * draws
        nn.init.constant_(self.network.bias, bias)

        def placed(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(self.device)

        is_small = n_vectors <= self.batch_size * problem.train.n_entries / problem.train.n_rows
        self.vectors = (Vectors if is_small else LazyVectors)(placed(vectors), placed(vector_squares))
        self.weights = Weights(
            placed(duals),
            placed(weight_squares),
            self.settings.options.get("_wr", _TABLE_RATE) * settings.learning_rate,
            settings.l1,
        )
        self.weights.assign(placed(weights))

    @classmethod
    def check(cls, settings: Settings) -> None:
        deep_plan.check(settings)

    @classmethod
    def default_crosses(cls, settings: Settings, encoder: Encoder) -> dict[str, Cross]:
        return deep_plan.default_crosses(encoder) if settings.model == "widedeep" else {}

    @classmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        return deep_plan.defaults(problem, settings)

    def _rate_share(self, epoch: int) -> float:
        """A tenth for each earlier epoch that was a plateau. Without validation, a tenth in the last fifth."""
        if self.is_update:
            return 1.0
        if self.problem.valid is None:
            return _CUT if epoch > 0.8 * self.settings.max_epochs + 0.5 else 1.0
        losses = np.array(self.valid_losses[: epoch - 1])
        n_plateaus = np.count_nonzero(losses[1:] > np.minimum.accumulate(losses)[:-1] * (1 - _WORTHWHILE))
        return _CUT ** min(n_plateaus, 2)

    def batches(self, epoch: int) -> Iterator[Batch]:
        return self.feed.batches(self.batch_size, self.settings.random(_ORDER_STREAM, epoch))

    def epoch(self, number: int, progress: Progress) -> float:
        self.rate_share = self._rate_share(number)
        self.network.train()
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        with threads(self.settings.n_threads):
            for batch in self.batches(number):
                gradients = self.gradients(batch)
                self.apply(gradients)
                totals += torch.stack([gradients.loss, batch.weights.sum()])
                progress.advance(batch.entries.n_rows)
                if self.n_steps % 64 == 0:  # seldom, as the answer makes the CPU wait for a GPU
                    self._check_sane(float(totals[0] / totals[1]))
        loss = float(totals[0] / totals[1]) * (2 if self.problem.is_regression else 1)
        self._check_sane(loss)
        tables = [self.vectors.vectors, self.weights.duals, *self.layers.parameters]
        self._check_sane(0.0 if all(table.sum().isfinite() for table in tables) else np.nan)
        return loss

    def _check_sane(self, loss: float) -> None:
        if not loss < _LARGEST_SANE_LOSS:
            raise Diverged(
                f"Training diverged at learning_rate={self.settings.learning_rate:g}. Lower it (--learning-rate), "
                "or scale down any large numbers that are used as they are."
            )

    def _set_norms(self, n_rows: int) -> None:
        """A few rows, or those of an update, may not be typical, so they use the statistics as they stand."""
        is_frozen = n_rows < _FEWEST_ROWS_TO_NORMALIZE or (self.is_update and self.n_steps > 10 * _STEPS_TO_SETTLE)
        for norm in self._norms:
            norm.training, norm.momentum = not is_frozen, 1 / min(self.n_steps / 2 + 1, _STEPS_TO_SETTLE)

    @torch.enable_grad()
    def gradients(self, batch: Batch) -> Gradients:
        read: list[Slopes] = []

        def reader(table: Weights | Vectors) -> Any:
            def look_up(features: Tensor) -> Tensor:
                read.append(Slopes(features, table.read(features).requires_grad_()))
                return read[-1].terms

            return look_up

        self._set_norms(batch.entries.n_rows)
        with seeded(int(self.settings.random_state) * 1_000_003 + self.n_steps, self.device):
            fields = self.network.embed(batch.entries, reader(self.weights), reader(self.vectors))
            with torch.autocast(self.device.type, torch.bfloat16, deep_devices.has_mixed_precision(self.device)):
                scores = self.network(fields).float()
        if self.problem.is_regression:
            loss = (batch.weights * (scores - batch.targets).square()).sum() / 2
        else:
            loss = nn.functional.binary_cross_entropy_with_logits(scores, batch.targets, batch.weights, reduction="sum")
        weights, vectors = read
        *layers, by_weight, by_vector = torch.autograd.grad(
            loss, [*self.layers.parameters, weights.terms, vectors.terms], materialize_grads=True
        )
        slopes = Slopes(weights.features, by_weight), Slopes(vectors.features, by_vector)
        return Gradients(layers, *slopes, batch.entries.n_rows, loss.detach())

    def apply(self, gradients: Gradients) -> None:
        o = self.settings.options
        rate = self.settings.learning_rate * self.rate_share
        share = gradients.n_rows / (self.n_rows_before + self.problem.train.n_rows)
        self.layers.step(gradients.layers, rate * self.layers_share, o.get("_wd", 0.0))
        self.vectors.step(gradients.vectors, rate * o.get("_vr", _TABLE_RATE), share * self.settings.l2)
        if self.network.body.has_linear:
            self.weights.step(gradients.weights, rate * o.get("_wr", _TABLE_RATE), share * self.settings.linear_l2)
        self.n_steps += 1

    @torch.no_grad()
    def score(self, rows: Rows) -> np.ndarray:
        self.network.eval()
        scores = [np.empty(0)]
        with threads(self.settings.n_threads):
            for batch in batches_of(rows, self.architecture):
                entries = TensorRows(batch, self.architecture.n_fields, self.device).whole()
                scores.append(array_of(self.network(self.network.embed(entries, self.weights.read, self.vectors.read))))
        return np.concatenate(scores)[None]

    def validate(self, valid: Dataset) -> float:
        loss = super().validate(valid)
        self._check_sane(0.0 if np.isfinite(loss) else loss)
        self.valid_losses.append(self.shown(loss))
        return loss

    def scorer(self) -> Scorer:
        weights, vectors = array_of(self.weights.whole()), array_of(self.vectors.whole())
        if self.settings.model in deep_plan.FACTORIZED:
            n_fields = self.architecture.n_fields if self.settings.model == "torch-ffm" else None
            return deep_starts.factorization_of(self.network.bias.item(), weights, vectors, n_fields)
        return NetworkScorer(self.architecture, weights, vectors, self.network.arrays(), self.module_class)

    def optimizer(self) -> dict[str, Any]:
        return {
            "layers": self.layers.state(),
            "layers_share": max(self.layers_share * self.rate_share, _CUT),
            "duals": array_of(self.weights.duals),
            "weight_squares": array_of(self.weights.squares),
            "vector_squares": array_of(self.vectors.squares),
            "n_steps": self.n_steps,
        }

    def state(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state() for name in ("layers", "weights", "vectors")}
        plain = {name: getattr(self, name) for name in ("n_steps", "valid_losses", "rate_share")}
        return parts | plain | {"network": self.network.arrays()}

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load(state["network"])
        for name in ("layers", "weights", "vectors"):
            getattr(self, name).restore(state[name])
        self.n_steps, self.valid_losses, self.rate_share = (
            state["n_steps"],
            list(state["valid_losses"]),
            state["rate_share"],
        )
