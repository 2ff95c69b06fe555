"""The sweep's kernels, against one parameter at a time in plain NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from support import brute_force

from fieldwise.rows import Block, Rows, offsets_of
from fieldwise.training.solvers.gibbs import design as gibbs_design
from fieldwise.training.solvers.gibbs.design import TrainingDesign

N_FEATURES = 18
GROUPS = np.arange(N_FEATURES) // 6


def random_rows(rng, n_rows, n_features, repeats=False):
    lengths = rng.integers(4, size=n_rows)
    features = np.concatenate([rng.choice(n_features, n, replace=repeats) for n in lengths])
    return Rows.of(features, rng.normal(size=len(features)), offsets_of(lengths))


def rows_with_blocks(rng, n_rows=70, repeats=False):
    """Six features of their own, then two blocks of six. One row of each block is not used."""
    pools = [(random_rows(rng, n + 1, 6, repeats), n, first) for n, first in ((4, 6), (12, 12))]
    blocks = tuple(Block(pool, rng.integers(n, size=n_rows, dtype=np.int32), first) for pool, n, first in pools)
    return replace(random_rows(rng, n_rows, 6, repeats), blocks=blocks)


def naive_scores(rows, parameters):
    entries = list(zip(rows.fields, rows.features, rows.values, strict=True))
    spans = zip(rows.offsets[:-1], rows.offsets[1:], strict=True)
    return np.array([brute_force(0, parameters[:, 0], parameters[:, 1:], entries[a:b]) for a, b in spans])


class Case:
    def __init__(self, rows, k, rng):
        self.rows, self.k = rows, k
        self.start = rng.normal(0, 0.5, (N_FEATURES, k + 1))
        self.targets, self.roots = rng.normal(size=len(rows)), rng.uniform(0.2, 2, len(rows)).astype(np.float32)
        self.means, self.precisions = rng.normal(size=(3, k + 1)), rng.uniform(0.5, 3, (3, k + 1))
        self.noise = rng.standard_normal((N_FEATURES, k + 1), np.float32)

    def swept(self, n_threads=1):
        design = TrainingDesign(self.rows, GROUPS, self.k, n_threads)
        design.parameters[:] = self.start
        residuals = self.roots * (self.targets - design.score(self.roots))
        design.sweep(residuals, self.means, self.precisions, self.noise)
        return design

    def naive(self, order):
        rows, parameters = self.rows.flat(), self.start.copy()
        for j, lane in order:
            if j not in rows.features:
                continue
            parameters[j, lane] = 0
            rest = naive_scores(rows, parameters)
            parameters[j, lane] = 1
            slopes, prior = self.roots * (naive_scores(rows, parameters) - rest), self.precisions[GROUPS[j], lane]
            precision = slopes @ slopes + prior
            mean = (slopes @ (self.roots * (self.targets - rest)) + prior * self.means[GROUPS[j], lane]) / precision
            parameters[j, lane] = mean + self.noise[j, lane] / precision**0.5
        return parameters


@pytest.mark.parametrize("k", [0, 3, 6, 9])
def test_a_sweep_draws_each_parameter_from_its_conditional(k):
    rng = np.random.default_rng(k)
    case = Case(random_rows(rng, 70, N_FEATURES), k, rng)
    np.testing.assert_allclose(case.swept().parameters, case.naive(np.ndindex(N_FEATURES, k + 1)), atol=2e-4)


@pytest.mark.parametrize("k", [0, 2, 6])
def test_blocks_draw_as_their_join_would(k):
    rng = np.random.default_rng(k)
    case = Case(rows_with_blocks(rng), k, rng)
    order = [*np.ndindex(6, k + 1), *((first + j, lane) for first in (6, 12) for lane, j in np.ndindex(k + 1, 6))]
    np.testing.assert_allclose(case.swept().parameters, case.naive(order), atol=5e-4)


@pytest.mark.parametrize("seed", range(3))
def test_scores_and_residuals_stay_exact_when_a_row_repeats_a_feature(seed):
    rng = np.random.default_rng(seed)
    case = Case(rows_with_blocks(rng, repeats=True), 3, rng)
    design = case.swept()
    expected = naive_scores(case.rows.flat(), design.parameters.astype(float))
    np.testing.assert_allclose(design.cache[:, -1], case.roots * (case.targets - expected), atol=1e-3)
    np.testing.assert_allclose(design.score(case.roots), expected, atol=1e-4)


@pytest.mark.parametrize("n_threads", [2, 3, 7])
def test_threads_change_no_bit(monkeypatch, n_threads):
    monkeypatch.setattr(gibbs_design, "ENTRIES_PER_THREAD", 8)
    rng = np.random.default_rng(0)
    one_hot = np.column_stack([rng.integers(4, size=500), rng.integers(4, 6, size=500)]).ravel()
    with_blocks = replace(Rows.of(one_hot, offsets=np.arange(501) * 2), blocks=rows_with_blocks(rng, 500).blocks)
    for rows in with_blocks, random_rows(rng, 60, N_FEATURES):
        case = Case(rows, 4, rng)
        threaded = case.swept(n_threads)
        assert (np.diff(threaded.stages)[:, 1:] > 0).any()
        np.testing.assert_array_equal(threaded.parameters, case.swept().parameters)


def test_a_block_is_stored_once():
    pool = Rows.of(np.arange(1000), offsets=np.array([0, 1000]))
    design = TrainingDesign(Rows.shared(pool, np.zeros(500, np.int32)), np.zeros(1000), 2, 1)
    assert (len(design.columns.rows), len(design.blocks[0].columns.rows)) == (500, 1000)


def test_column_sums_count_through_blocks():
    rng = np.random.default_rng(0)
    rows, weights = rows_with_blocks(rng), rng.random(70)
    flat = rows.flat()
    of_entries = weights[flat.row_of_entries()]
    expected = [np.bincount(flat.features, of_entries * x, N_FEATURES) for x in (1, flat.values**2)]
    np.testing.assert_allclose(TrainingDesign(rows, GROUPS, 2, 1).column_sums(weights), expected, rtol=1e-5)


def test_a_feature_outside_the_model_never_reaches_a_kernel():
    with pytest.raises(IndexError):
        TrainingDesign(Rows.of(np.array([N_FEATURES])), GROUPS, 2, 1)
