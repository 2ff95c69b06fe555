"""FM kernels.

    score = b + Σ w_j x_j + ½ (|s|² − Σ x_j² |v_j|²),   s = Σ x_j v_j,   ∂score/∂v_j = x_j (s − x_j v_j)

In training, group g of row r is its entries from `cuts[r, g]` up to `cuts[r, g + 1]`, and no feature is in two groups.
Each group is summed by itself, and the groups are then added in order. That allows two ways to share a batch, with the
same bits. Where the groups divide evenly among the threads, each scores and steps its own, and no parameter leaves its
core. Otherwise they share the work as owners.py describes, which takes up to a fifth longer on one thread.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.sgd import owners
from fieldwise.kernels.sgd.owners import FEATURE, WORDS, Queues
from fieldwise.kernels.sgd.updates import (
    RUN,
    WEIGHT,
    Batch,
    Parameters,
    Step,
    TrainingRows,
    add_to_run,
    find_gradients,
    look_ahead,
    size_run,
    step_bias,
    step_weight,
)
from fieldwise.kernels.simd import Lanes, address, load, pair, prefetch, prefetch_to_write, store, total, width, zeros
from fieldwise.kernels.team import count_parts, part_in_hand, takes_a_part

_ENTRIES_AHEAD = 24  # how far scoring prefetches: about a cache miss's time
_SHARED_ROWS_AHEAD = 8  # likewise for what another core last held


@inline
def _prefetch_vector(pointer: Any, lanes: Lanes) -> None:
    for offset in range(0, width(lanes), 16):
        prefetch(address(pointer, offset))


@kernel
def score(
    offsets: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    lanes: Lanes,
    linear: np.ndarray,
    pairs: np.ndarray,
) -> None:
    """Each row's linear term and pair term."""
    feature, value, weight = address(features, 0), address(values, 0), address(weights, 0)
    last = offsets[-1] - 1
    for row in range(len(offsets) - 1):
        sums, paired, weighted = zeros(lanes), zeros(lanes), 0.0
        for e in range(offsets[row], offsets[row + 1]):
            ahead = feature[min(e + _ENTRIES_AHEAD, last)]
            _prefetch_vector(address(factors, ahead), lanes)
            prefetch(address(weights, ahead))
            vector = load(address(factors, feature[e]), lanes) * value[e]
            paired = paired + sums * vector  # pairs with the earlier entries: no squares to cancel
            sums = sums + vector
            weighted += weight[feature[e]] * value[e]
        linear[row], pairs[row] = weighted, total(paired)


class Groups(NamedTuple):
    cuts: np.ndarray
    partials: np.ndarray  # (groups, batch · (k + 2)): for each row a group's s, linear term and pairs within it
    sums: np.ndarray  # (batch, k): each row's s


@inline
def _prefetch_feature(parameters: Parameters, feature: int, lanes: Lanes) -> None:
    _prefetch_vector(address(address(parameters.factors, 0), feature * width(lanes)), lanes)
    prefetch(address(address(parameters.scalars, 0), feature * 4))


@inline
def _sum_groups(
    rows: TrainingRows,
    start: int,
    stop: int,
    at: int,
    groups: Groups,
    first_group: int,
    end_group: int,
    parameters: Parameters,
    step: Step,
    lanes: Lanes,
    queues: Any,
    sender: int,
) -> None:
    """Writes the partials of those groups, for the rows from `start` on, which are the batch's from `at` on."""
    k, feature, value = width(lanes), address(rows.features, 0), address(rows.values, 0)
    dropout, mask = address(rows.dropout, 0), len(rows.dropout) - 1
    vectors, scalars = address(parameters.factors, 0), address(parameters.scalars, 0)
    if queues is not None:
        ends = owners.start_sending(queues, sender)
    for i in range(stop - start):
        cut = address(groups.cuts, address(rows.order, start)[i])
        if queues is not None:
            ahead = look_ahead(rows, groups.cuts, start + i, step.rows_ahead, first_group, end_group)
        for group in range(first_group, end_group):
            sums, paired, linear = zeros(lanes), zeros(lanes), np.float32(0)
            for e in range(cut[group], cut[group + 1]):
                j, x, paired_x = feature[e], value[e], value[e] * dropout[e & mask]
                vector = load(address(vectors, j * k), lanes) * paired_x
                paired = paired + sums * vector
                sums = sums + vector
                linear += scalars[j * 4 + WEIGHT] * x
                if queues is not None:
                    _prefetch_feature(parameters, feature[e + ahead], lanes)
                    owners.send(queues, ends, j, at + i, 0, x, paired_x)
            partial = address(address(groups.partials, group), (at + i) * (k + 2))
            if queues is None:  # With queues, no other core reads these partials.
                for offset in range(0, k + 2, 16):
                    prefetch_to_write(address(partial, _SHARED_ROWS_AHEAD * (k + 2) + offset))
            store(partial, sums)
            partial[k], partial[k + 1] = linear, total(paired)


@inline
def _fetch_from_other_cores(groups: Groups, batch: Batch, at: int, n_rows: int, lanes: Lanes) -> None:
    """Asks at once for all the lines that `_add_groups` reads or writes, so that their delays overlap."""
    k = width(lanes)
    for offset in range(0, n_rows * (k + 2), 16):
        for group in range(len(groups.partials)):
            prefetch(address(address(groups.partials, group), at * (k + 2) + offset))
    for offset in range(0, n_rows * k, 16):
        prefetch_to_write(address(address(groups.sums, at), offset))
    for i in range(0, n_rows, 4):
        prefetch_to_write(address(batch.terms, at + i))


@inline
def _add_groups(
    rows: TrainingRows, start: int, stop: int, at: int, groups: Groups, bias: float, batch: Batch, lanes: Lanes
) -> None:
    """Writes the score, s and mean(t²) of those rows."""
    k, n_groups = width(lanes), len(groups.partials)
    for i in range(stop - start):
        sums, paired, linear, pairs = zeros(lanes), zeros(lanes), bias, np.float32(0)
        for group in range(n_groups):
            partial = address(address(groups.partials, group), (at + i) * (k + 2))
            vector = load(partial, lanes)
            paired = paired + sums * vector
            sums = sums + vector
            linear, pairs = linear + partial[k], pairs + partial[k + 1]
        pairs += total(paired)
        # The mean of |s − x_j v_j|² over m entries is |s|² − (|s|² + 2 · pairs) / m.
        norm, cut = total(sums * sums), address(groups.cuts, address(rows.order, start)[i])
        norm -= (norm + pairs + pairs) / np.float32(max(cut[n_groups] - cut[0], 1))
        store(address(groups.sums, at + i), sums)
        address(rows.scores, start)[i], address(batch.mean_squares, at)[i] = linear + pairs, max(norm, np.float32(0))


@inline
def _step_entry(
    run: Any, p: int, parameters: Parameters, duals: Any, feature: int, paired_x: float, sums: Any, lanes: Lanes
) -> None:
    keep, move = step_weight(run, p, address(parameters.scalars, 0), duals, feature)
    block = address(address(parameters.factors, 0), feature * width(lanes))
    store(block, load(block, lanes) * (keep + move * paired_x) - sums * move)  # t = s − x v


@inline
def _step_groups(
    rows: TrainingRows,
    start: int,
    stop: int,
    groups: Groups,
    first_group: int,
    end_group: int,
    parameters: Parameters,
    duals: Any,
    step: Step,
    lanes: Lanes,
    batch: Batch,
    run: Any,
) -> None:
    """While it steps a row, it fetches the parameters of the row one batch ahead."""
    feature, value, scalars = address(rows.features, 0), address(rows.values, 0), address(parameters.scalars, 0)
    dropout, mask = address(rows.dropout, 0), len(rows.dropout) - 1
    for i in range(start, stop):
        cut, ahead = (
            address(groups.cuts, address(rows.order, i)[0]),
            look_ahead(rows, groups.cuts, i, stop - start, first_group, end_group),
        )
        sums, terms = load(address(groups.sums, i - start), lanes), address(batch.terms, i - start)
        _prefetch_vector(address(groups.sums, i - start + _SHARED_ROWS_AHEAD), lanes)
        prefetch(address(batch.terms, i - start + _SHARED_ROWS_AHEAD))
        for first in range(cut[first_group], cut[end_group], RUN):
            end = min(first + RUN, cut[end_group])
            for e in range(first, end):
                add_to_run(
                    run,
                    e - first,
                    scalars,
                    duals,
                    feature[e],
                    pair(value[e], value[e] * dropout[e & mask]),
                    terms,
                    step,
                )
            size_run(run, end - first, step)
            for e in range(first, end):
                _prefetch_feature(parameters, feature[e + ahead], lanes)
                _step_entry(run, e - first, parameters, duals, feature[e], value[e] * dropout[e & mask], sums, lanes)


@inline
def _step_queues(
    queues: Queues,
    owner: int,
    groups: Groups,
    parameters: Parameters,
    duals: Any,
    step: Step,
    lanes: Lanes,
    batch: Batch,
    run: Any,
) -> None:
    k, vectors, scalars = width(lanes), address(parameters.factors, 0), address(parameters.scalars, 0)
    for sender in range(len(queues.ends)):
        end = address(queues.ends, sender)[owner]
        for word in range(owners.first_word(queues, sender, owner), end, RUN * WORDS):
            for p in range(owners.sized_run(run, address(queues.words, word), end - word, scalars, duals, batch, step)):
                entry = address(queues.words, word + p * WORDS)
                coming = owners.prefetch_coming(entry, scalars)
                for offset in range(0, k, 16):
                    prefetch_to_write(address(vectors, coming * k + offset))
                sums = load(address(address(groups.sums, 0), owners.row_of(entry) * k), lanes)
                _step_entry(run, p, parameters, duals, entry[FEATURE], owners.values_of(entry)[1], sums, lanes)


@kernel
def train_by_groups(
    rows: TrainingRows,
    parameters: Parameters,
    duals: Any,
    step: Step,
    lanes: Lanes,
    groups: Groups,
    batch: Batch,
    run_scratch: np.ndarray,
    query: Any,
    team: np.ndarray,
    thread: int,
) -> None:
    """Takes one step for each row. Each part has whole groups. `run_scratch` and `query` are this thread's own."""
    n_groups, n_parts, run = len(groups.partials), count_parts(team), address(run_scratch, 0)
    n_batches, bias = (len(rows.starts) - 1) // n_parts, address(parameters.bias, 0)
    for number in range(n_batches + 1):
        # The batch before steps, and this one is scored.
        old, new = address(rows.starts, (number - 1) * n_parts), address(rows.starts, number * n_parts)
        while takes_a_part(team, thread, 2 * number):
            part = part_in_hand(team, thread)
            first, end = part * n_groups // n_parts, (part + 1) * n_groups // n_parts
            if number > 0:
                if part == 0:
                    step_bias(bias, address(batch.gradients, 0), new[0] - old[0], step)
                _step_groups(rows, old[0], new[0], groups, first, end, parameters, duals, step, lanes, batch, run)
            if number < n_batches:
                _sum_groups(rows, new[0], new[n_parts], 0, groups, first, end, parameters, step, lanes, None, part)
        while number < n_batches and takes_a_part(team, thread, 2 * number + 1):
            part = part_in_hand(team, thread)
            start, stop, at = new[part], new[part + 1], new[part] - new[0]
            if n_parts > 1:
                _fetch_from_other_cores(groups, batch, at, stop - start, lanes)
            _add_groups(rows, start, stop, at, groups, bias[WEIGHT], batch, lanes)
            find_gradients(rows, step, start, stop, batch, at, query)


@kernel
def train_by_queues(
    rows: TrainingRows,
    parameters: Parameters,
    duals: Any,
    step: Step,
    lanes: Lanes,
    groups: Groups,
    batch: Batch,
    queues: Queues,
    run_scratch: np.ndarray,
    query: Any,
    team: np.ndarray,
    thread: int,
) -> None:
    """Takes the same steps as `train_by_groups`. Each part scores a run of rows, and steps the features it owns."""
    n_groups, n_parts, run = len(groups.partials), count_parts(team), address(run_scratch, 0)
    bias = address(parameters.bias, 0)
    for number in range((len(rows.starts) - 1) // n_parts):
        starts = address(rows.starts, number * n_parts)
        while takes_a_part(team, thread, 2 * number):
            part = part_in_hand(team, thread)
            start, stop, at = starts[part], starts[part + 1], starts[part] - starts[0]
            _sum_groups(rows, start, stop, at, groups, 0, n_groups, parameters, step, lanes, queues, part)
            _add_groups(rows, start, stop, at, groups, bias[WEIGHT], batch, lanes)
            find_gradients(rows, step, start, stop, batch, at, query)
        while takes_a_part(team, thread, 2 * number + 1):
            part = part_in_hand(team, thread)
            if part == 0:
                step_bias(bias, address(batch.gradients, 0), starts[n_parts] - starts[0], step)
            _step_queues(queues, part, groups, parameters, duals, step, lanes, batch, run)
