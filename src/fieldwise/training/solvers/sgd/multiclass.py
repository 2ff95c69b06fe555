"""The gradient solver for several classes. It takes its groups from the FM's solver or from the FFM's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fieldwise.kernels import hashing
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.sgd import multiclass
from fieldwise.kernels.sgd.updates import FACTOR_ACCUMULATOR, Step, TrainingRows
from fieldwise.kernels.simd import Lanes
from fieldwise.models.multiclass import Multiclass, padded_classes
from fieldwise.models.scorer import Scorer
from fieldwise.training.data.dataset import Examples
from fieldwise.training.settings import Stream
from fieldwise.training.solvers.sgd.solver import INITIAL_LENGTH, Features, GradientSolver

# The root mean square over the classes of a factor's weights starts at this, and may not exceed it. Otherwise they
# could grow while the vectors shrink, and so escape the vectors' penalty.
_HEAD_SIZE = 1.0


class MulticlassSolver(GradientSolver):
    """Here `bias` holds the whole head, flat."""

    @property
    def _n_classes(self) -> int:
        return self.problem.objective.n_outputs

    @property
    def _head(self) -> np.ndarray:
        return self.bias[0].reshape(1 + self.k, -1)

    @property
    def _weights(self) -> np.ndarray:
        return self.weights

    def _first_bias(self) -> np.ndarray:
        """The factors' weights start at random: were they equal for all classes, the vectors would get no gradient."""
        n_factors, n_classes = self.settings.n_factors, self._n_classes
        drawn = self.settings.random(Stream.LAYERS).standard_normal((n_factors, n_classes))
        drawn -= drawn.mean(1, keepdims=True)
        head = np.zeros((1 + self.k, padded_classes(n_classes)), np.float32)
        head[0, :n_classes] = self.problem.constant
        head[1 : 1 + n_factors, :n_classes] = _HEAD_SIZE * drawn / drawn.std(1, keepdims=True)
        return np.stack([head.ravel(), np.ones(head.size, np.float32)])

    def _bias_accumulator(self) -> float:
        return float(self.bias[1, : self._n_classes].max())

    def _allocate(self) -> None:
        self.weights = aligned_zeros(self.n_features, padded_classes(self._n_classes))
        self.vectors = aligned_zeros(self.n_features, self.n_vectors, self.k)

    def _draw(self, features: np.ndarray) -> None:
        k = self.settings.n_factors
        scale = INITIAL_LENGTH / np.sqrt(max(k, 1))
        hashing.draw_factors(features, np.uint64(self.settings.random_state), scale, k, self.vectors)

    def _set_decay(self) -> None:
        """The kernel reads it from the scalars."""

    def _vectors(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(self.vectors, self.scalars[:, FACTOR_ACCUMULATOR])]

    def _tables(self) -> list[np.ndarray]:
        return [self.bias, self.scalars, self.weights, self.vectors]

    def _parameters_of(self, scorer: Scorer) -> tuple[Any, np.ndarray, np.ndarray]:
        assert isinstance(scorer, Multiclass)
        return scorer.head.ravel(), scorer.weights, scorer.factors

    def _copy(self, features: Features) -> Scorer:
        tables = (array.copy() for array in (self._head, self.weights[features], self.vectors[features]))
        return Multiclass(*tables, self._n_classes, self.settings.n_factors, self.is_field_aware)  # type: ignore[call-arg, arg-type]

    def finish(self) -> Scorer:
        return Multiclass(
            self._head, self.weights, self.vectors, self._n_classes, self.settings.n_factors, self.is_field_aware
        )

    def _losses(self, scores: np.ndarray, chunk: Examples, order: np.ndarray) -> np.ndarray:
        return scores

    def _run(self, rows: TrainingRows, step: Step, most_threads: int) -> None:
        super()._run(rows, step, most_threads)
        weights = self._head[1:]
        sizes = np.sqrt(np.square(weights).sum(1, keepdims=True) / self._n_classes)
        weights *= _HEAD_SIZE / np.maximum(sizes, _HEAD_SIZE)

    def _kernel_for_threads(
        self, step: Step, most_threads: int
    ) -> tuple[int, Callable[[TrainingRows, np.ndarray, np.ndarray, int], None]]:
        n_groups, length, n_padded = len(self.bounds) - 1, self.n_vectors * self.k, self.weights.shape[1]
        n_threads = min(most_threads, n_groups)
        slot_bounds = self.bounds.astype(np.int64) if self.is_field_aware else np.arange(n_groups + 1)
        slots = aligned_zeros(2 * step.batch, int(slot_bounds[-1]) * length)
        partials = aligned_zeros(2 * step.batch, n_groups * (n_padded + self.k))
        tables = multiclass.Tables(self.weights, self.vectors.reshape(self.n_features, length), self.is_field_aware)

        def train(rows: TrainingRows, head: np.ndarray, arrivals: np.ndarray, thread: int) -> None:
            groups = thread * n_groups // n_threads, (thread + 1) * n_groups // n_threads
            by_row = aligned_zeros(step.batch, n_padded), aligned_zeros(step.batch, 2 * self.k)
            scratch = multiclass.Scratch(*by_row, aligned_zeros(head.shape[1]), aligned_zeros(length))
            parameters, shared = (tables, self.scalars, head), (slot_bounds, slots, partials)
            multiclass.train(
                rows, *parameters, step, Lanes(self.k), self._n_classes, *groups, *shared, scratch, arrivals, thread
            )

        return n_threads, train
