"""A worker's copy of the parameters, and the rule by which the copies are merged after each round.

Where the loss is flat, one machine would have made the sum of the workers' moves. Where it is steep, every worker
finds the same minimum, and the sum would overshoot it. So a feature has an overlap m, from 1 if it is rare to the
number of workers if all of them meet it often. Each worker steps it m times as far as usual, and then

    θ ← θ + Σ Δθ / m        a ← a + Σ Δa        (a is its accumulator)

which is the sum in flat directions and the mean in steep ones. Steps are η / √a, so dividing a by m² for the
round lengthens them with no change to the kernels. Worker j mod n merges feature j, and sends it to all.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fieldwise.kernels import ragged
from fieldwise.training.dataset import Examples
from fieldwise.training.gradient import GradientSolver
from fieldwise.training.progress import QUIET

_ROWS_TO_OVERLAP = 10  # a feature's rows for each worker in a round, at which m has gone 63% of its way
_MOST_SGD_BOOST = 4  # SGD has no accumulator to rein in a step that is too long


@dataclass
class Patch:
    """Some features' parameters, or the changes to them."""

    features: np.ndarray
    values: list[np.ndarray]  # each has a row for each of the features
    sums: list[np.ndarray]  # optimiser state that adds up over rows
    bias: np.ndarray  # its value and its accumulator

    @property
    def arrays(self) -> list[np.ndarray]:
        return [*self.values, *self.sums]

    @property
    def n_bytes(self) -> int:
        return sum(array.nbytes for array in (self.features, self.bias, *self.arrays))

    def slice(self, start: int, stop: int) -> Patch:
        values, sums = ([array[start:stop] for array in arrays] for arrays in (self.values, self.sums))
        return Patch(self.features[start:stop], values, sums, self.bias)


class Replica:
    def __init__(self, solver: GradientSolver, worker: int, n_workers: int) -> None:
        self.solver, self.worker, self.n_workers = solver, worker, n_workers
        blocks = solver.blocks()[: None if solver.settings.n_factors else 1]
        self._values, self._sums = [block[0] for block in blocks], [block[1] for block in blocks]

    def read(self, features: np.ndarray) -> Patch:
        values, sums = ([array[features] for array in arrays] for arrays in (self._values, self._sums))
        return Patch(features, values, sums, self.solver.bias.copy())

    def write(self, patch: Patch) -> None:
        for table, array in zip([*self._values, *self._sums], patch.arrays, strict=True):
            table[patch.features] = array
        self.solver.bias[:] = patch.bias

    def _boost(self, patch: Patch, boosts: np.ndarray) -> list[np.ndarray]:
        """Lengthen the features' steps. Returns their sums as they then stand."""
        boosted = [sums / boosts**2 for sums in patch.sums]
        for table, sums in zip(self._sums, boosted, strict=True):
            table[patch.features] = sums
        return boosted

    def _touched(self, runs: list[Examples]) -> tuple[np.ndarray, np.ndarray]:
        """The rows' features in order of their owners, and where each owner's start and end."""
        counts = np.zeros(self.solver.n_features)
        for run in runs:
            run.rows.check(self.solver.n_features, self.solver.n_fields)
            ragged.add_counts(run.rows.offsets, run.rows.features, np.ones(len(run), np.float32), counts)
        is_touched, n = counts > 0, self.n_workers
        owned = [np.flatnonzero(is_touched[owner::n]) * n + owner for owner in range(n)]
        return np.concatenate(owned).astype(np.int32), np.cumsum([0, *map(len, owned)])

    def learn(self, runs: list[Examples], share: float, rng: np.random.Generator) -> tuple[list[Patch], float]:
        """Step on rows of a round that is `share` of an epoch. Returns the change for each owner, and the loss."""
        solver, n = self.solver, self.n_workers
        features, cuts = self._touched(runs)
        before = self.read(features)
        overlaps = 1 - (n - 1) * np.expm1(solver.counts[features] * np.float32(-share / n / _ROWS_TO_OVERLAP))
        most = min(n, _MOST_SGD_BOOST) if solver.settings.solver == "sgd" else n
        boosted = self._boost(before, np.minimum(overlaps, most))
        solver.bias[1] = boosted_bias = before.bias[1] / most**2

        loss = sum(solver.learn(run, np.arange(len(run)), rng, QUIET) for run in runs)

        change = self.read(features)
        for after, start in zip(change.arrays, [*before.values, *boosted], strict=True):
            after -= start
        for values in change.values:
            values /= overlaps[:, None, None]
        change.bias[:] = (change.bias[0] - before.bias[0]) / n, change.bias[1] - boosted_bias
        self.write(before.slice(*cuts[self.worker : self.worker + 2]))  # `merge` starts from these
        return [change.slice(*cuts[owner : owner + 2]) for owner in range(n)], loss

    def merge(self, changes: list[Patch]) -> Patch:
        """The new parameters of this worker's own features, from every worker's change to them."""
        slots = [change.features // self.n_workers for change in changes]
        places = np.zeros(self.solver.n_features // self.n_workers + 1, np.int32)
        for own in slots:
            places[own] = 1
        used = np.flatnonzero(places).astype(np.int32)
        places[used] = np.arange(len(used))
        merged = self.read(used * self.n_workers + self.worker)
        for change, own in zip(changes, slots, strict=True):
            at = places[own]
            for total, part in zip(merged.arrays, change.arrays, strict=True):
                total[at] += part
            merged.bias += change.bias
        return merged


class FTRLReplica(Replica):
    """FTRL derives a weight from its z: w = −(z − c) / (√a / η + Σλ), where c is z clipped to ±l1.

    Patches carry c as one more value and Σλ as one more sum, and z is made again from them.
    """

    def read(self, features: np.ndarray) -> Patch:
        patch, duals, l1 = super().read(features), self.solver.duals[features], self.solver.settings.l1
        patch.values.append(np.clip(duals[:, 0], -l1, l1)[:, None, None])
        patch.sums.append(duals[:, 1].copy())
        return patch

    def write(self, patch: Patch) -> None:
        (weights, *factors, clipped), (*accumulators, decays) = patch.values, patch.sums
        settings = self.solver.settings
        stiffness = (np.sqrt(accumulators[0]) / settings.learning_rate + decays)[:, None, None]
        z = clipped - weights * stiffness
        weights = (np.clip(z, -settings.l1, settings.l1) - z) / stiffness
        super().write(Patch(patch.features, [weights, *factors], accumulators, patch.bias))
        self.solver.duals[patch.features] = np.column_stack([z.ravel(), decays])

    def _boost(self, patch: Patch, boosts: np.ndarray) -> list[np.ndarray]:
        boosted = [*(sums / boosts**2 for sums in patch.sums[:-1]), patch.sums[-1] / boosts]
        self.write(Patch(patch.features, patch.values, boosted, patch.bias))
        return boosted


def replica_of(solver: GradientSolver, worker: int, n_workers: int) -> Replica:
    return (FTRLReplica if solver.settings.solver == "ftrl" else Replica)(solver, worker, n_workers)
