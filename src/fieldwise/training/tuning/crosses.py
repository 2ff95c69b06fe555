"""Finds the crosses that a model lacks, from the gradients of its loss. kernels/crosses.py has the measure.

It surveys pairs, then triples and sets of four that extend the most promising smaller sets. It then takes the best
cross, lets it explain its part of the gradients, adds its extensions to the candidates, and repeats: a stagewise fit
in which no model is trained.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from math import prod

import numpy as np

from fieldwise.features.vocabulary import KeyIndex
from fieldwise.kernels.crosses import N_PENALTIES, leave_one_out_gains
from fieldwise.kernels.team import run_each
from fieldwise.limits import MAX_CROSS_ORDER

Members = tuple[int, ...]  # the numbers of a cross's fields, rising

_PENALTIES = (2 ** np.linspace(-1, 9, N_PENALTIES)).astype(np.float32)  # from hardly any shrinkage to a vague hint
_STEP = 0.7  # of a cross's Newton step. In the model, later crosses share its effect.
_LEAST_Z = 3.0  # standard errors of gain, which chance hardly gives among some thousand candidates
_LEAST_SHARE = 0.02  # of the gain so far, for a further cross to be worth a field
_NEARLY = 0.9  # of a gain; the rest may be luck, as the larger cross was the best of more candidates
_MOST_KEYS = 2**50  # leaves room for updates to grow every field severalfold before keys overflow
_MOST_DIRECT_CELLS = 2**19  # whose sums, 4 MB, are faster to reach than a hash table's
_WORK_PER_ROW = 20  # to judge one candidate
_SURVEY_SHARE = 0.7  # of the work; the rest pays for judging candidates again as others are taken


@dataclass(frozen=True)
class _Verdict:
    gain: float
    z: float
    penalty: float


class CrossFinder:
    """`codes[f]` numbers the value of field f in each row; `gradients` and `curvatures` have a row for each output.

    The first `n_train` rows are searched. Any others are unlike them, as later rows are, and a cross must help there.
    """

    def __init__(
        self,
        codes: Sequence[np.ndarray],
        sizes: Sequence[int],
        gradients: np.ndarray,
        curvatures: np.ndarray,
        n_train: int,
        n_threads: int = 1,
    ) -> None:
        self.codes, self.sizes, self.n_train, self.n_threads = codes, sizes, n_train, n_threads
        self.gradients = np.array(gradients, np.float32, order="C")
        self.curvatures = np.array(curvatures, np.float32, order="C")
        for part in np.s_[:, :n_train], np.s_[:, n_train:]:  # What a bias would explain is no credit to any cross.
            g, h = self.gradients[part], self.curvatures[part]
            g -= h * (g.sum(1, float, keepdims=True) / np.maximum(h.sum(1, float, keepdims=True), 1e-30))
        self.spent = 0.0
        self._work_each = _WORK_PER_ROW * gradients.size + 1e5  # with Python's part
        self._gains: dict[Members, float] = {}  # as last judged

    def _cells(self, members: Members) -> tuple[np.ndarray, int]:
        """Numbers each row's combination of values, and gives a bound on those numbers."""
        keys = self.codes[members[0]].astype(np.int64)
        for member in members[1:]:
            keys *= self.sizes[member]
            keys += self.codes[member]
        if (n_cells := prod(self.sizes[member] for member in members)) <= _MOST_DIRECT_CELLS:
            return keys.astype(np.int32), n_cells
        index = KeyIndex()
        return index.add(keys.view(np.uint64)), index.size

    def verdict(self, members: Members) -> _Verdict:
        cells, n_cells = self._cells(members)
        totals, scratch = np.zeros((2, N_PENALTIES)), np.zeros((2, N_PENALTIES), np.float32)
        for gradients, curvatures in zip(self.gradients, self.curvatures, strict=True):
            sums = np.zeros((n_cells, 2), np.float32)
            leave_one_out_gains(cells[: self.n_train], gradients, curvatures, _PENALTIES, sums, scratch, totals)
        best = totals[0].argmax()
        gain, squares = totals[:, best]
        # Each two rows of a cell count twice, once for either, which doubles the variance.
        return _Verdict(gain, gain / np.sqrt(2 * squares + 1e-30), _PENALTIES[best])

    def _judge(self, candidates: Iterable[Members], work: float) -> None:
        """Judges the first candidates that are new, as many as `work` pays for."""
        fitting = (members for members in candidates if prod(self.sizes[member] for member in members) < _MOST_KEYS)
        new = (members for members in fitting if members not in self._gains)
        chosen = list(islice(_distinct(new), max(int(work / self._work_each), 0)))
        for members, verdict in zip(chosen, run_each(self.verdict, chosen, self.n_threads), strict=True):
            self._gains[members] = verdict.gain
        self.spent += len(chosen) * self._work_each

    def _extensions(self, members: Members) -> list[Members]:
        others = [field for field in range(len(self.codes)) if field not in members]
        return [tuple(sorted((*members, field))) for field in others] if len(members) < MAX_CROSS_ORDER else []

    def _survey(self, work: float) -> None:
        # If not all pairs can be judged, those of the smallest fields come first, as their cells have the most rows.
        by_size = sorted(range(len(self.codes)), key=self.sizes.__getitem__)
        pairs = sorted(combinations(by_size, 2), key=lambda pair: self.sizes[pair[0]] * self.sizes[pair[1]])
        self._judge((tuple(sorted(pair)) for pair in pairs), 0.6 * work)
        for order, share in (3, 0.7), (4, 1.0):
            smaller = sorted((m for m in self._gains if len(m) == order - 1), key=self._gains.__getitem__, reverse=True)
            self._judge((m for members in smaller for m in self._extensions(members)), share * (work - self.spent))

    def _simplest(self, members: Members, verdict: _Verdict) -> tuple[Members, _Verdict]:
        """Drops any field without which the cross gains nearly as much."""
        for fewer in combinations(members, len(members) - 1) if len(members) > 2 else ():
            if self._gains.get(fewer, np.inf) >= _NEARLY * verdict.gain:
                self.spent += self._work_each
                if (own := self.verdict(fewer)).gain >= _NEARLY * verdict.gain:
                    return self._simplest(fewer, own)
        return members, verdict

    def _take(self, members: Members, penalty: float) -> bool:
        """Moves the gradients as the cross would, unless it harms the rows that are not searched."""
        cells, n_cells = self._cells(members)
        train, later = np.s_[: self.n_train], np.s_[self.n_train :]
        steps = np.empty_like(self.gradients)
        for step, g, h in zip(steps, self.gradients, self.curvatures, strict=True):
            g_sums, h_sums = (np.bincount(cells[train], x[train], n_cells)[cells] for x in (g, h))
            g_sums[train] -= g[train]
            h_sums[train] -= h[train]
            step[:] = -_STEP * g_sums / (h_sums + penalty)
        self.spent += 3 * self._work_each
        changes = steps * (self.gradients + self.curvatures * steps / 2)
        if len(cells) > self.n_train and changes[:, later].sum(dtype=float) >= 0:
            return False
        self.gradients += self.curvatures * steps
        return True

    def find(self, most: int, work: float) -> list[Members]:
        self._survey(_SURVEY_SHARE * work)
        found: list[Members] = []
        total, fresh = 0.0, dict[Members, _Verdict]()
        # Taking a cross mostly lowers the others' gains, so only the leaders need judging again (Minoux 1978).
        while self._gains and len(found) < most and self.spent < 1.5 * work:
            leader = max(self._gains, key=self._gains.__getitem__)
            if self._gains[leader] <= _LEAST_SHARE * total:
                break
            if leader not in fresh:
                fresh[leader] = self.verdict(leader)
                self._gains[leader] = fresh[leader].gain
                self.spent += self._work_each
                continue
            leader, verdict = self._simplest(leader, fresh[leader])
            self._gains[leader] = -np.inf
            if verdict.z >= _LEAST_Z and self._take(leader, verdict.penalty):
                found.append(leader)
                total += verdict.gain
                fresh.clear()
                self._judge(self._extensions(leader), 1.5 * work - self.spent)
        return found


def _distinct(items: Iterable[Members]) -> Iterable[Members]:
    seen = set()
    for item in items:
        if item not in seen:
            seen.add(item)
            yield item
