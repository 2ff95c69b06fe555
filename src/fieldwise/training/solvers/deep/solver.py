"""The solver for every PyTorch model. docs/internals/networks.md states the objective."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil, isfinite
from typing import Any, NamedTuple

import numpy as np

from fieldwise.errors import needing
from fieldwise.networks.bodies import body_class
from fieldwise.training.settings import Resolved, Stream, names_in
from fieldwise.training.settings.groups import NetworkSettings

with needing("deep"):
    import torch
    from torch import Tensor, nn

from fieldwise.features.encoder import Encoder
from fieldwise.features.kinds import Cross
from fieldwise.limits import require_memory
from fieldwise.models.model import Model
from fieldwise.models.network import NetworkScorer, batches_of, by_output
from fieldwise.models.scorer import Scorer
from fieldwise.networks.entries import TensorRows
from fieldwise.networks.network import Network
from fieldwise.networks.runtime import explaining_gpu_memory, seeded, threads
from fieldwise.rows import Rows
from fieldwise.training.data.dataset import Dataset
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings
from fieldwise.training.solvers.base import Diverged, Grid, Solver
from fieldwise.training.solvers.deep import devices, plan, starts
from fieldwise.training.solvers.deep.feed import Batch, Feed
from fieldwise.training.solvers.deep.schedule import CUT, Schedule
from fieldwise.training.solvers.deep.updates import (
    Layers,
    LazyVectors,
    SparseGradient,
    Vectors,
    Weights,
    array_of,
    totals,
)

_FEWEST_ROWS_TO_NORMALIZE = 8  # The variance of fewer is mostly noise.
_STEPS_TO_AVERAGE = 20  # that batch norm's statistics average over
_LARGEST_SANE_LOSS = 1e4  # A constant's loss is below 1, so a mean beyond this has diverged.
_STEPS_BETWEEN_CHECKS = 64  # on the CPU. On a GPU a look at the loss is a wait, so it comes after the epoch.
_READOUT = "body.readout.weight"  # each class's weights for the factors, in the bodies that hold an FM or FFM


class Gradients(NamedTuple):
    """Of the summed loss of a batch, so those of several batches add up."""

    layers: list[Tensor]
    weights: SparseGradient
    vectors: SparseGradient
    n_rows: int
    loss: Tensor
    weight: Tensor


class DeepSolver(Solver):
    """A step is `apply(gradients(batch))`, for each of `batches(epoch)`."""

    parallelism, has_quick_trials = "all-reduce", False

    @explaining_gpu_memory()
    def __init__(self, problem: Problem, settings: Resolved, start: Model | None = None) -> None:
        super().__init__(problem, settings)
        self.is_update = start is not None
        self.device = devices.device_named(settings.device, or_any=self.is_update)
        self.keeps_shapes = self.device.type != "cpu"  # so that no step waits for the device
        old = start.scorer if start else None
        if isinstance(old, NetworkScorer):
            self.architecture, self.module_class = old.network.architecture, old.module_class
        else:
            self.architecture = plan.architecture(problem.encoder, settings, problem.objective.n_outputs)
            self.module_class = settings.network
        self.batch_size = settings.batch_size
        self.table_rate = start.optimizer["table_rate"] if start else plan.table_rate(problem)
        self.schedule = Schedule(ceil(problem.totals.n_rows / self.batch_size), settings.max_epochs)
        self.n_rows = problem.train.n_rows + (start.summary["n_rows"] if start else 0)  # that share the L2 penalty
        self.n_steps = 0
        self.valid_losses: list[float] = []
        self.rate_share = self.layers_share = 1.0  # of the rate: for everything, and for the layers besides

        crosses = problem.encoder.pairs if self.architecture.n_embedded < self.architecture.n_fields else []
        n_vectors = problem.encoder.n_features - sum(pair.size for pair in crosses)
        self._require_memory(problem.encoder.n_features, n_vectors)
        with seeded(int(settings.random(Stream.LAYERS).integers(2**63))):
            self.network = Network(self.architecture, settings.dropout, self.module_class)
        self.network.to(self.device, torch.float32)
        self.layers = Layers(self.network.parameters())
        self._norms = [module for module in self.network.modules() if isinstance(module, nn.BatchNorm1d)]
        if isinstance(old, NetworkScorer):
            self.network.load(old.parameters)
        if start is not None:
            self.layers.restore(start.optimizer["layers"])
            self.n_steps, self.layers_share = start.optimizer["n_steps"], start.optimizer["layers_share"]
        self._place(self._first_tables(n_vectors, start))
        self.feed = Feed(problem.train, self.architecture.n_fields, self.device)

    @property
    def patience(self) -> int:  # type: ignore[override]
        return self.schedule.patience(self.valid_losses)

    def _require_memory(self, n_features: int, n_vectors: int) -> None:
        n_floats = 8 * n_features * self.architecture.n_outputs + 3 * n_vectors * self.architecture.vector_length
        n_floats += 6 * min(self.batch_size, self.problem.train.n_rows) * self.architecture.width
        if self.module_class is None:
            with torch.device("meta"):
                n_floats += 6 * sum(parameter.numel() for parameter in Network(self.architecture).parameters())
        require_memory(
            4 * n_floats,
            f"{self.settings.model} with {n_features:,} features in {self.architecture.n_fields:,} fields",
            "Use fewer factors, fewer hidden units, smaller batches, or a higher min_count on its largest columns.",
        )

    def _first_tables(self, n_vectors: int, start: Model | None) -> starts.Tables:
        problem, settings = self.problem, self.settings
        counts = problem.train.counts(problem.encoder.n_features, self.architecture.n_fields)
        tables = starts.Tables.blank(problem, n_vectors, self.architecture.vector_length)
        if start is not None:
            assert problem.moved is not None
            tables.adopt(start, problem.moved)
        elif settings.init is not None:
            tables.copy_fm(problem, settings, counts)
        tables.freeze(problem.vectorless_features())
        tables.draw_new(counts, settings.random(Stream.TABLES, self.n_steps))
        return tables

    def _place(self, tables: starts.Tables) -> None:
        def placed(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(self.device)

        train, settings = self.problem.train, self.settings
        with torch.no_grad():
            self.network.bias.copy_(torch.tensor(tables.bias))
            if tables.readout is not None:
                self.network.get_parameter(_READOUT).copy_(torch.tensor(tables.readout))
        is_small = len(tables.vectors) * train.n_rows <= self.batch_size * train.n_entries
        self.vectors = (Vectors if is_small else LazyVectors)(placed(tables.vectors), placed(tables.vector_squares))
        rate = self.table_rate * settings.learning_rate
        self.weights = Weights(placed(tables.duals), placed(tables.weight_squares), rate, settings.l1)
        self.weights.assign(placed(tables.weights))

    @classmethod
    def applicable(cls, settings: Settings) -> set[str]:
        return (super().applicable(settings) | names_in(NetworkSettings) | {"init", "network"}) - plan.unused(settings)

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        plan.check(settings)

    @classmethod
    def default_crosses(cls, settings: Settings, encoder: Encoder) -> dict[str, Cross]:
        return {} if body_class(settings.model).embeds_crosses else plan.default_crosses(encoder)

    @classmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        return plan.defaults(problem, settings)

    @classmethod
    def grids(cls, given: Settings) -> dict[str, Grid]:
        return plan.grids(given)

    def batches(self, epoch: int) -> Iterator[Batch]:
        return self.feed.batches(self.batch_size, self.settings.random(Stream.BATCHES, epoch))

    @explaining_gpu_memory()
    def epoch(self, number: int, progress: Progress) -> float:
        if not self.is_update:
            self.rate_share = self.schedule.share(number, None if self.problem.valid is None else self.valid_losses)
        self.network.train()
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        with threads(self.settings.n_threads):
            for batch in self.batches(number):
                gradients = self.gradients(batch)
                self.apply(gradients)
                sums += torch.stack([gradients.loss, gradients.weight])
                progress.advance(gradients.n_rows)
                is_due = not self.keeps_shapes and self.n_steps % _STEPS_BETWEEN_CHECKS == 0
                if is_due and not sums[0] <= _LARGEST_SANE_LOSS * sums[1]:
                    raise Diverged.at(self.settings.learning_rate)
            changed = [self.vectors.vectors, self.weights.duals, *self.layers.parameters]
            if not (sums[0] <= _LARGEST_SANE_LOSS * sums[1] and all(isfinite(x.detach().sum()) for x in changed)):
                raise Diverged.at(self.settings.learning_rate)
        return float(sums[0] / (sums[1] or 1))

    def _set_norms(self, n_rows: int) -> None:
        """A few rows, or those of an update, may not be typical, so they use the statistics as they stand."""
        is_frozen = n_rows < _FEWEST_ROWS_TO_NORMALIZE or (self.is_update and self.n_steps > 10 * _STEPS_TO_AVERAGE)
        for norm in self._norms:
            norm.training, norm.momentum = not is_frozen, 1 / min(self.n_steps / 2 + 1, _STEPS_TO_AVERAGE)

    @torch.enable_grad()
    def gradients(self, batch: Batch) -> Gradients:
        read: list[SparseGradient] = []

        def reader(table: Weights | Vectors) -> Any:
            def look_up(features: Tensor) -> Tensor:
                read.append(SparseGradient(features, table.read(features).requires_grad_()))
                return read[-1].terms

            return look_up

        self._set_norms(batch.entries.n_rows)
        with seeded(int(self.settings.random_state) * 1_000_003 + self.n_steps, self.device):
            fields = self.network.embed(batch.entries, reader(self.weights), reader(self.vectors))
            with devices.mixed_precision(self.device):
                scores = self.network(fields).float()
        scores = scores if batch.base_scores is None else scores + batch.base_scores
        loss = self.problem.objective.tensor_loss(scores, batch.targets, batch.weights, batch.groups)
        weights, vectors = read
        *layers, by_weight, by_vector = torch.autograd.grad(
            loss, [*self.layers.parameters, weights.terms, vectors.terms], materialize_grads=True
        )
        sparse = SparseGradient(weights.features, by_weight), SparseGradient(vectors.features, by_vector)
        return Gradients(layers, *sparse, batch.entries.n_rows, loss.detach(), batch.weights.sum())

    def apply(self, gradients: Gradients) -> None:
        settings = self.settings
        rate, share = settings.learning_rate * self.rate_share, gradients.n_rows / self.n_rows
        weights, vectors = totals(gradients.weights, gradients.vectors, keeps_shape=self.keeps_shapes)
        self.layers.step(gradients.layers, rate * self.layers_share)
        self.vectors.step(vectors, rate * self.table_rate, share * settings.l2)
        if self.network.body.has_linear or self.architecture.training_only:
            self.weights.step(weights, rate * self.table_rate, share * settings.linear_l2)
        self.n_steps += 1

    @explaining_gpu_memory()
    @torch.no_grad()
    def score(self, rows: Rows) -> np.ndarray:
        self.network.eval()
        scores = []
        with threads(self.settings.n_threads):
            for batch in batches_of(rows, self.architecture):
                entries = TensorRows(batch, self.architecture.n_fields, self.device).whole()
                scores.append(array_of(self.network(self.network.embed(entries, self.weights.read, self.vectors.read))))
        return by_output(scores, self.architecture.n_outputs)

    def validate(self, valid: Dataset) -> float:
        loss = super().validate(valid)
        if not isfinite(loss):
            raise Diverged.at(self.settings.learning_rate)
        self.valid_losses.append(self.problem.reported(loss))
        return loss

    @explaining_gpu_memory()
    def scorer(self) -> Scorer:
        weights, vectors = array_of(self.weights.whole()), array_of(self.vectors.whole())
        vectors[self.problem.vectorless_features()] = 0
        if self.network.body.is_factorization:
            n_fields = self.architecture.n_fields if self.architecture.field_aware else None
            if self.architecture.n_outputs > 1:
                layers = self.network.arrays()
                return starts.multiclass_of(layers["bias"], weights, vectors, layers[_READOUT], n_fields)
            return starts.factorization_of(self.network.bias.item(), weights, vectors, n_fields)
        return NetworkScorer(self.architecture, weights, vectors, self.network.arrays(), self.module_class)

    def optimizer(self) -> dict[str, Any]:
        return {
            "layers": self.layers.state(),
            "layers_share": max(self.layers_share * self.rate_share, CUT),
            "table_rate": self.table_rate,
            "duals": array_of(self.weights.duals),
            "weight_squares": array_of(self.weights.accumulators),
            "vector_squares": array_of(self.vectors.accumulators),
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
