"""A worker's copy of the parameters, and the rule by which the copies are merged after each round.

Where the loss is flat, one machine would have made the sum of the workers' moves. Where it is steep, every worker
finds the same minimum, and the sum would overshoot it. So on each worker a feature has an overlap m: 1 if the others
seldom meet it, rising to (all its rows) / (its rows here). The worker steps it m times as far as usual, and then

    θ ← θ + Σ Δθ / m        a ← a + Σ Δa        (a is its accumulator)

which is the sum in flat directions and a weighted mean in steep ones. Steps are η / √a, so dividing a by m² for the
round lengthens them with no change to the kernels. Long steps leave noise, so an epoch ends with a calm round of
usual ones. Worker j mod n merges feature j, and sends it to all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from weakref import ref

import numpy as np

from fieldwise.distributed.sgd.rounds import Run
from fieldwise.kernels import row_copies
from fieldwise.kernels.jit import Compiled
from fieldwise.training.data.dataset import Dataset, Examples
from fieldwise.training.progress import QUIET
from fieldwise.training.solvers.sgd.solver import GradientSolver

_ROWS_TO_OVERLAP = 10  # a feature's rows on each other worker in a round, at which m has gone 63% of its way
_MOST_OVERLAP = 4  # times the number of workers
_MOST_SGD_BOOST = 4  # SGD has no accumulator to rein in a step that is too long


@dataclass
class Patch:
    """Some features' parameters, or the changes to them."""

    features: np.ndarray  # int32
    values: list[np.ndarray]  # each has a row for each of the features
    sums: list[np.ndarray]  # optimiser state that adds up over rows
    bias: np.ndarray  # its value and its accumulator; for several classes, those of the whole head

    @property
    def arrays(self) -> list[np.ndarray]:
        return [*self.values, *self.sums]

    @property
    def n_bytes(self) -> int:
        return sum(array.nbytes for array in (self.features, self.bias, *self.arrays))

    def slice(self, start: int, stop: int) -> Patch:
        values, sums = ([array[start:stop] for array in arrays] for arrays in (self.values, self.sums))
        return Patch(self.features[start:stop], values, sums, self.bias)


def _move(kernel: Compiled, table: np.ndarray, rows: np.ndarray, packed: np.ndarray) -> np.ndarray:
    if packed.shape != (len(rows), *table.shape[1:]) or (len(rows) and rows.view(np.uint32).max() >= len(table)):
        raise IndexError("a patch does not fit the parameters")
    packed = np.ascontiguousarray(packed, np.float32).view()
    rows = rows.view()
    rows.flags.writeable, packed.flags.writeable = False, kernel is row_copies.gather  # as from Ray: one compilation
    kernel(table, rows, packed, prod(table.shape[1:]))
    return packed


def _taken(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return _move(row_copies.gather, table, rows, np.empty((len(rows), *table.shape[1:]), np.float32))


class Replica:
    def __init__(self, solver: GradientSolver, train: Dataset, worker: int, n_workers: int) -> None:
        """`solver` is made for all workers' rows, and `train` is this one's."""
        self.solver, self.worker, self.n_workers = solver, worker, n_workers
        self._counts = np.maximum(train.counts(solver.n_features, solver.n_fields), 1e-9, dtype=np.float32)
        self._checked: Callable[[], Examples | None] = lambda: None  # the last chunk that was found to fit the model
        self._share_of_rows = max(train.n_rows, 1) / solver.problem.train.n_rows
        self._values, self._sums = zip(*solver.blocks()[: None if solver.settings.n_factors else 1], strict=True)

    def read(self, features: np.ndarray) -> Patch:
        values, sums = ([_taken(table, features) for table in tables] for tables in (self._values, self._sums))
        return Patch(features, values, sums, self.solver.bias.copy())

    def write(self, patch: Patch) -> None:
        for table, array in zip([*self._values, *self._sums], patch.arrays, strict=True):
            _move(row_copies.scatter, table, patch.features, array)
        self.solver.bias[:] = patch.bias

    def _boost(self, patch: Patch, boosts: np.ndarray) -> list[np.ndarray]:
        """Lengthen the features' steps. Returns their sums as they then stand."""
        boosted = [sums / boosts**2 for sums in patch.sums]
        for table, sums in zip(self._sums, boosted, strict=True):
            _move(row_copies.scatter, table, patch.features, sums)
        return boosted

    def _touched(self, runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
        """The rows' features in order of their owners, and where each owner's start and end.

        A worker that is alone has none to merge.
        """
        marks, n = np.zeros(self.solver.n_features, np.uint8), self.n_workers
        for chunk, order in runs if n > 1 else ():
            if chunk is not self._checked():
                chunk.rows.check(self.solver.n_features, self.solver.n_fields)
                self._checked = ref(chunk)
            row_copies.mark(chunk.rows.offsets, chunk.rows.features, order, marks)
        owned = [np.flatnonzero(marks[owner::n] > 0) * n + owner for owner in range(n)]
        return np.concatenate(owned).astype(np.int32), np.cumsum([0, *map(len, owned)])

    def learn(
        self, runs: list[Run], share: float, is_calm: bool, rng: np.random.Generator
    ) -> tuple[list[Patch], float]:
        """Step on rows of a round that is `share` of an epoch. Returns the change for each owner, and the loss."""
        solver, n = self.solver, self.n_workers
        features, cuts = self._touched(runs)
        before = self.read(features)
        here, everywhere = self._counts[features], solver.counts[features]
        is_shared = -np.expm1((here - everywhere) * np.float32(share / max(n - 1, 1) / _ROWS_TO_OVERLAP))
        overlaps = np.clip(1 + is_shared * (everywhere / here - 1), 1, _MOST_OVERLAP * n)
        bias_overlap = min(1 / self._share_of_rows, _MOST_OVERLAP * n)
        most = 1 if is_calm else _MOST_SGD_BOOST if solver.settings.solver == "sgd" else _MOST_OVERLAP * n
        boosted = self._boost(before, np.minimum(overlaps, most))
        solver.bias[1] = boosted_bias = before.bias[1] / min(bias_overlap, most) ** 2

        loss = sum(solver.learn(chunk, order, rng, QUIET) for chunk, order in runs)

        change = self.read(features)
        for after, start in zip(change.arrays, [*before.values, *boosted], strict=True):
            after -= start
        for values in change.values[: len(self._values)]:
            values /= overlaps[:, None, None]
        change.bias[:] = (change.bias[0] - before.bias[0]) / bias_overlap, change.bias[1] - boosted_bias
        self.write(before.slice(*cuts[self.worker : self.worker + 2]))  # `merge` starts from these
        return [change.slice(*cuts[owner : owner + 2]) for owner in range(n)], loss

    def merge(self, changes: list[Patch]) -> Patch:
        """The new parameters of this worker's own features, from every worker's change to them."""
        slots = [change.features // self.n_workers for change in changes]
        places = np.zeros(self.solver.n_features // self.n_workers + 1, np.int32)
        for slot in slots:
            places[slot] = 1
        used = np.flatnonzero(places > 0).astype(np.int32)
        places[used] = np.arange(len(used))
        merged = self.read(used * self.n_workers + self.worker)
        for change, slot in zip(changes, slots, strict=True):
            at = places[slot]
            for total, part in zip(merged.arrays, change.arrays, strict=True):
                _move(row_copies.scatter_add, total, at, part)
            merged.bias += change.bias
        return merged


class FTRLReplica(Replica):
    """FTRL derives a weight from its z: w = −(z − c) / (√a / η + Σλ), where c is z clipped to ±l1.

    Patches carry c as one more value and Σλ as one more sum, and z is made again from them. Until it reaches ±l1,
    c is a plain sum of gradients, so its changes are added in full.
    """

    def read(self, features: np.ndarray) -> Patch:
        patch, duals, l1 = super().read(features), self.solver.duals[features], self.solver.settings.l1
        patch.values.append(np.clip(duals[:, 0], -l1, l1)[:, None, None])
        patch.sums.append(duals[:, 1].copy())
        return patch

    def write(self, patch: Patch) -> None:
        (weights, *factors, clipped), (*accumulators, decays) = patch.values, patch.sums
        settings = self.solver.settings
        denominators = (np.sqrt(accumulators[0]) / settings.learning_rate + decays)[:, None, None]
        z = clipped - weights * denominators
        weights = (np.clip(z, -settings.l1, settings.l1) - z) / denominators
        super().write(Patch(patch.features, [weights, *factors], accumulators, patch.bias))
        self.solver.duals[patch.features] = np.column_stack([z.ravel(), decays])

    def _boost(self, patch: Patch, boosts: np.ndarray) -> list[np.ndarray]:
        boosted = [*(sums / boosts**2 for sums in patch.sums[:-1]), patch.sums[-1] / boosts]
        self.write(Patch(patch.features, patch.values, boosted, patch.bias))
        return boosted


def replica_of(solver: GradientSolver, train: Dataset, worker: int, n_workers: int) -> Replica:
    return (FTRLReplica if solver.settings.solver == "ftrl" else Replica)(solver, train, worker, n_workers)
