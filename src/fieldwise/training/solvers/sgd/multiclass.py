"""The gradient solver for several classes."""

from typing import Any

import numpy as np

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.sgd import multiclass
from fieldwise.kernels.simd import Lanes
from fieldwise.models.multiclass import Multiclass, padded_classes
from fieldwise.models.scorer import Scorer
from fieldwise.training.data.dataset import Examples
from fieldwise.training.settings import Stream
from fieldwise.training.solvers.sgd.solver import Call, Features, GradientSolver, Work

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

    def _allocate(self, counts: np.ndarray) -> None:
        super()._allocate(counts)
        self.weights = self._table(padded_classes(self._n_classes))

    def _tables(self) -> list[np.ndarray]:
        return [self.bias, self.scalars, self.weights]

    def _parameters_of(self, scorer: Scorer) -> tuple[Any, np.ndarray, np.ndarray]:
        assert isinstance(scorer, Multiclass)
        return scorer.head.ravel(), scorer.weights, scorer.factors

    def _copy(self, features: Features) -> Scorer:
        tables = (array.copy() for array in (self._head, self.weights[features], self.factors[features]))
        return Multiclass(*tables, self._n_classes, self.settings.n_factors, self.is_field_aware)  # type: ignore[call-arg, arg-type]

    def finish(self) -> Scorer:
        return Multiclass(
            self._head, self.weights, self.factors, self._n_classes, self.settings.n_factors, self.is_field_aware
        )

    def _losses(self, scores: np.ndarray, chunk: Examples, order: np.ndarray) -> np.ndarray:
        return scores

    def _run(self, call: Call) -> None:
        super()._run(call)
        weights = self._head[1:]
        sizes = np.sqrt(np.square(weights).sum(1, keepdims=True) / self._n_classes)
        weights *= _HEAD_SIZE / np.maximum(sizes, _HEAD_SIZE)

    def _work(self, call: Call) -> Work:
        length, n_padded = self.n_vectors * self.k, self.weights.shape[1]
        tables = multiclass.Tables(self.weights, self.factors.reshape(self.n_features, length), self.is_field_aware)
        widths = self.n_vectors * length, n_padded, 1 + self.k, self.k, 2
        shared = multiclass.Batch(*(aligned_zeros(call.longest_batch, width) for width in widths)), self._queues(call)
        parameters, lanes = (tables, self.scalars, self.bias), Lanes(self.k)

        def train(thread: int, team: np.ndarray) -> None:
            own = aligned_zeros(self.bias.shape[1]), aligned_zeros(length)
            multiclass.train(
                call.rows, call.offsets, *parameters, call.step, lanes, self._n_classes, *shared, *own, team, thread
            )

        return train
