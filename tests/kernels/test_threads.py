"""Threads share a kernel's work in several ways, none of which may change a bit."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from fieldwise.features.labelled import Labelled
from fieldwise.kernels import team
from fieldwise.kernels.jit import kernel
from fieldwise.kernels.team import count_parts, part_in_hand, takes_a_part
from fieldwise.training import registry
from fieldwise.training.backend import Backend
from fieldwise.training.data.dataset import Store
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Resolved
from fieldwise.training.solvers.sgd import solver as gradient
from fieldwise.training.solvers.sgd.ffm import shared_tiles
from fieldwise.training.solvers.sgd.ownership import Ownership

N_ROWS, N_VALUES = 600, 30


@kernel
def add_up_the_phase_before(sums, counters, thread):
    for phase in range(1, len(sums)):
        while takes_a_part(counters, thread, phase - 1):
            for other in range(count_parts(counters)):
                sums[phase, part_in_hand(counters, thread)] += sums[phase - 1, other] % 1009 * (other + 1)


@pytest.mark.parametrize("absent", [(), (1, 3), (1, 2, 3, 4)])
def test_each_part_is_done_once_and_after_the_phase_before_whichever_threads_come(absent):
    sums, expected = np.zeros((2, 100, 5), np.int64)
    sums[0] = expected[0] = np.arange(5)
    for phase in range(1, len(expected)):
        expected[phase] = expected[phase - 1] % 1009 @ np.arange(1, 6)
    team.run_together(lambda thread, counters: thread in absent or add_up_the_phase_before(sums, counters, thread), 5)
    np.testing.assert_array_equal(sums, expected)


def problem_of(settings, n_fields, per_field=1, n_classes=2):
    """A tenth of the cells are empty, and rows and values are of uneven weights."""
    rng, width = np.random.default_rng(0), n_fields * per_field
    ids = rng.zipf(1.5, (N_ROWS, width)) % N_VALUES + np.arange(width) // per_field * N_VALUES
    values = rng.uniform(0.2, 1, ids.size) * (rng.random(ids.size) > 0.1)
    matrix = scipy.sparse.csr_array((values, ids.ravel(), np.arange(N_ROWS + 1) * width), (N_ROWS, n_fields * N_VALUES))
    matrix.eliminate_zeros()
    group = rng.integers(80, size=N_ROWS) if settings.loss == "lambdarank" else None
    data = Labelled.of(matrix, rng.integers(n_classes, size=N_ROWS), rng.uniform(0.5, 2, N_ROWS), group=group)
    return Backend().read(data, None, replace(settings, fields=np.arange(matrix.shape[1]) // N_VALUES), Store())


@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({"model": "fm"}, (39,)),
        ({"model": "fm"}, (2,)),
        ({"model": "fm"}, (8, 1, 5)),
        ({"model": "ffm"}, (39,)),
        ({"model": "ffm"}, (8,)),
        ({"model": "ffm"}, (13, 3)),
        ({"model": "ffm"}, (5, 2, 3)),
        ({"model": "ffm", "n_factors": 16}, (7,)),
        ({"model": "ffm", "task": "regression", "loss": "lambdarank"}, (13,)),
    ],
    ids=str,
)
def test_up_to_sixteen_parts_give_the_same_bits_and_take_over_each_other_s_state(changes, shape, monkeypatch):
    sizes, run_together = set(), gradient.run_together

    def with_two_of_the_threads(work, n_parts):  # More than there are cores would mostly wait for each other.
        sizes.add(n_parts)
        run_together(lambda thread, counters: thread > 1 or work(thread, counters), n_parts)

    monkeypatch.setattr(gradient, "run_together", with_two_of_the_threads)
    monkeypatch.setattr(gradient, "_WORK_PER_BARRIER", 1)
    monkeypatch.setattr(gradient, "_WORK_PER_START", 1)
    steps = {"solver": "adagrad", "n_factors": 4, "learning_rate": 0.01, "l2": 0.3, "linear_l2": 1.0, "dropout": 0.1}
    settings = Resolved(**steps | {"task": "classification", "early_stopping": False} | changes)
    problem, states = problem_of(settings, *shape), []
    for thread_counts in (1, 1), (2, 3), (16, 1), (5, 16):
        first, second = (registry.solver(problem, replace(settings, n_jobs=n)) for n in thread_counts)
        first.epoch(1, QUIET)
        second.restore(first.state())
        second.epoch(2, QUIET)
        states.append([*second.state()["tables"], second.scorer().factors])
    assert {1, 2, 3, 5, 16} <= sizes
    assert len({b"".join(array.tobytes() for array in state) for state in states}) == 1


@pytest.mark.parametrize("n_fields", [8, 39])
@pytest.mark.parametrize("n_owners", [2, 7, 16])
def test_owners_get_even_shares_of_skewed_features(n_fields, n_owners):
    """One field has three values, whose line alone is an eighth of the work in rows of 8 fields."""
    zipf = np.arange(1, 1001) ** -1.05
    counts = np.concatenate([[0.4, 0.3, 0.3], np.tile(zipf / zipf.sum(), n_fields - 1)])
    ownership = Ownership(counts, len(counts), n_owners)
    owners = ownership.owners(n_owners)[ownership.renamed(np.arange(len(counts))) // 4]
    shares = np.bincount(owners, counts) / counts.sum()
    assert len(shares) == n_owners and shares.max() < 1.05 / n_owners


@pytest.mark.parametrize("n_groups", [3, 10, 25])
@pytest.mark.parametrize("n_parts", [1, 2, 16])
def test_each_tile_has_one_part_and_the_parts_differ_by_at_most_a_tile(n_groups, n_parts):
    tiles, starts = shared_tiles(n_groups, 2, n_parts)
    assert sorted(map(tuple, tiles)) == [(p, q) for p in range(n_groups) for q in range(p + 1)]
    squares = [sum(1 + (p != q) for p, q in part) for part in np.split(tiles, starts[1:-1])]
    assert (starts[0], starts[-1]) == (0, len(tiles)) and max(squares) <= n_groups**2 / n_parts + 2
