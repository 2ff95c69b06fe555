"""How a deep model's parameters learn: AdaGrad for vectors, FTRL for weights, and Adam for the layers.

Gradients are of the sum of the rows' losses. `l2` is a step's share of the penalty on the whole table, so
every feature shrinks at every step, whether the batch has it or not. All that changes from step to step is a
tensor beside the tables, so a step never waits for a GPU.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam


class SparseGradient(NamedTuple):
    """The gradient of a table, as one term for each entry. A feature may occur many times."""

    features: Tensor
    terms: Tensor

    def summed(self) -> SparseGradient:
        """Gives it with every feature once. On a GPU this waits, as the result's size depends on the features."""
        features, places = torch.unique(self.features, return_inverse=True)
        return SparseGradient(features, self.added_up(places, len(features)))

    def added_up(self, places: Tensor, n_places: int) -> Tensor:
        return self.terms.new_zeros(n_places, *self.terms.shape[1:]).index_add_(0, places, self.terms)


def _places_by_feature(features: Tensor) -> Tensor:
    """Numbers the distinct features from 0, and gives each entry its feature's number."""
    in_order, order = features.sort()
    numbers = (in_order != in_order.roll(1)).long().cumsum(0)
    return torch.empty_like(numbers).index_copy_(0, order, numbers - numbers[:1])


def totals(*gradients: SparseGradient, keeps_shape: bool) -> Iterator[SparseGradient]:
    """Gives each with a feature's whole gradient as its term, as the tables' steps want it.

    A feature then occurs once; or with `keeps_shape` as often as before, and each occurrence makes the very same step.
    That is more work, but a GPU need not tell the CPU a size. Gradients with the same features share a sort.
    """
    grouped = None
    for sparse in gradients:
        if sparse.features is not grouped:
            grouped = sparse.features
            features, places = (
                (grouped, _places_by_feature(grouped)) if keeps_shape else torch.unique(grouped, return_inverse=True)
            )
        sums = sparse.added_up(places, len(features))
        yield SparseGradient(features, sums.index_select(0, places) if keeps_shape else sums)


def array_of(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", copy=True).numpy()


class Vectors:
    """AdaGrad with one accumulator a for each feature, on the whole table at each step:

    a ← a + mean(g²),    v ← v · exp(−rate · l2 / √a) − rate · g / √a
    """

    def __init__(self, vectors: Tensor, accumulators: Tensor) -> None:
        self.vectors, self.accumulators = vectors, accumulators

    def read(self, features: Tensor) -> Tensor:
        return self.vectors.index_select(0, features)

    def whole(self) -> Tensor:
        return self.vectors

    def step(self, sparse: SparseGradient, rate: float, l2: float) -> None:
        gradients = torch.zeros_like(self.vectors).index_copy_(0, sparse.features, sparse.terms)
        _step_vectors(self.vectors, self.accumulators, gradients, rate, l2)

    def state(self) -> dict[str, Any]:
        return {"vectors": array_of(self.vectors), "squares": array_of(self.accumulators)}

    def restore(self, state: dict[str, Any]) -> None:
        self.vectors.copy_(torch.tensor(state["vectors"]))
        self.accumulators.copy_(torch.tensor(state["squares"]))


def _step_vectors(vectors: Tensor, accumulators: Tensor, gradients: Tensor, rate: float, l2: float) -> None:
    accumulators += torch.linalg.vector_norm(gradients, dim=1).square_() / gradients.shape[1]
    steps = (-rate * accumulators.rsqrt())[:, None]
    vectors.mul_((steps * l2).exp()).addcmul_(gradients, steps)


class LazyVectors(Vectors):
    """The same steps, made only on the features of the batch.

    While a feature is absent its a stays as it is, so the decay that it missed is one factor, applied on reading.
    """

    def __init__(self, vectors: Tensor, accumulators: Tensor) -> None:
        super().__init__(vectors, accumulators)
        self.clock = accumulators.new_zeros((), dtype=torch.float64)  # Σ rate · l2 over all steps
        self.stepped_at = torch.zeros_like(accumulators, dtype=torch.float64)

    def _missed(self, stepped_at: Tensor, accumulators: Tensor) -> Tensor:
        return ((stepped_at - self.clock).float() * accumulators.rsqrt()).exp_()[:, None]

    def read(self, features: Tensor) -> Tensor:
        missed = self._missed(self.stepped_at.index_select(0, features), self.accumulators.index_select(0, features))
        return super().read(features).mul_(missed)

    def whole(self) -> Tensor:
        return self.vectors * self._missed(self.stepped_at, self.accumulators)

    def step(self, sparse: SparseGradient, rate: float, l2: float) -> None:
        features, gradients = sparse
        vectors, accumulators = self.read(features), self.accumulators.index_select(0, features)
        _step_vectors(vectors, accumulators, gradients, rate, l2)
        self.clock += rate * l2
        self.vectors.index_copy_(0, features, vectors)
        self.accumulators.index_copy_(0, features, accumulators)
        self.stepped_at.index_copy_(0, features, self.clock.expand(len(features)))

    def state(self) -> dict[str, Any]:
        return super().state() | {"clock": self.clock.item(), "stepped_at": array_of(self.stepped_at)}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.clock.fill_(state["clock"])
        self.stepped_at.copy_(torch.tensor(state["stepped_at"]))


class Weights:
    """FTRL-Proximal (McMahan et al. 2013). A weight is never stored, but follows from its z and n:

    w = −sign(z) · max(|z| − l1, 0) / (√n / rate + Σ l2),    n′ = n + g²,    z′ = z + g − (√n′ − √n) w / rate
    """

    def __init__(self, duals: Tensor, accumulators: Tensor, rate: float, l1: float) -> None:
        self.duals, self.accumulators, self.rate, self.l1 = duals, accumulators, rate, l1
        self.total_l2 = duals.new_zeros((), dtype=torch.float64)

    def _denominators(self, accumulators: Tensor) -> Tensor:
        return accumulators.sqrt() / self.rate + self.total_l2

    def _weights(self, duals: Tensor, accumulators: Tensor) -> Tensor:
        return (duals.clamp(-self.l1, self.l1) - duals) / self._denominators(accumulators)

    def read(self, features: Tensor) -> Tensor:
        return self._weights(self.duals.index_select(0, features), self.accumulators.index_select(0, features))

    def whole(self) -> Tensor:
        return self._weights(self.duals, self.accumulators)

    def assign(self, weights: Tensor) -> None:
        """Set each z to give these weights. Where a weight is zero, z keeps its progress towards l1."""
        given = -weights * self._denominators(self.accumulators) - self.l1 * weights.sign()
        self.duals = torch.where(weights == 0, self.duals.clamp(-self.l1, self.l1), given)

    def step(self, sparse: SparseGradient, rate: float, l2: float) -> None:
        if rate != self.rate:
            weights, self.rate = self.whole(), rate
            self.assign(weights)
        features, gradients = sparse
        duals, before = self.duals.index_select(0, features), self.accumulators.index_select(0, features)
        after = before + gradients.square()
        duals += gradients - (after.sqrt() - before.sqrt()) / rate * self._weights(duals, before)
        self.duals.index_copy_(0, features, duals)
        self.accumulators.index_copy_(0, features, after)
        self.total_l2 += l2

    def state(self) -> dict[str, Any]:
        tables = {"duals": array_of(self.duals), "squares": array_of(self.accumulators)}
        return tables | {"rate": self.rate, "total_l2": self.total_l2.item()}

    def restore(self, state: dict[str, Any]) -> None:
        self.duals.copy_(torch.tensor(state["duals"]))
        self.accumulators.copy_(torch.tensor(state["squares"]))
        self.rate = state["rate"]
        self.total_l2.fill_(state["total_l2"])


class Layers:
    """Adam, through PyTorch's function: its class takes seconds to import its compiler."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.moments = {name: list(map(torch.zeros_like, self.parameters)) for name in ("means", "squares")}
        self.moments["steps"] = [parameter.new_zeros(()) for parameter in self.parameters]

    @torch.no_grad()
    def step(self, gradients: list[Tensor], rate: float) -> None:
        means, squares, steps = self.moments.values()
        options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
        gradients = [gradient.contiguous() for gradient in gradients]
        adam(self.parameters, gradients, means, squares, [], steps, fused=True, lr=rate, weight_decay=0, **options)

    def state(self) -> dict[str, Any]:
        return {name: list(map(array_of, tensors)) for name, tensors in self.moments.items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, tensors in self.moments.items():
            for tensor, saved in zip(tensors, state[name], strict=True):
                tensor.copy_(torch.tensor(saved))
