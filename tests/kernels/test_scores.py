"""Scores against sums over every pair."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import brute_force

from fieldwise.models.factorization import Factorization
from fieldwise.rows import Rows, offsets_of

N_FEATURES, N_FIELDS = 12, 5
ENTRY = st.tuples(st.integers(0, N_FIELDS - 1), st.integers(0, N_FEATURES - 1), st.floats(-2, 2, width=32))
ROWS = st.lists(st.lists(ENTRY, max_size=12), min_size=1, max_size=5)


def as_rows(rows):
    fields, features, values = np.array([entry for row in rows for entry in row]).reshape(-1, 3).T
    return Rows.of(features, values, offsets_of(np.array([len(row) for row in rows])), fields)


def random_model(k, n_fields=None, n_draws=1):
    rng, model = np.random.default_rng(k), Factorization.zeros(N_FEATURES, k, n_fields, n_draws)
    for part in model.bias, model.weights, model.factors[..., :k]:
        part[:] = rng.normal(0, 0.5, part.shape)
    return model


@pytest.mark.parametrize("n_fields", [None, N_FIELDS])
@pytest.mark.parametrize("k", [0, 1, 4, 10, 16])
@given(rows=ROWS)
def test_scores_equal_the_sum_over_pairs(k, n_fields, rows):
    model = random_model(k, n_fields, n_draws=2)
    factors = model.factors if n_fields else model.factors[:, :, 0]
    expected = [[brute_force(model.bias[d], model.weights[d], factors[d], row) for row in rows] for d in range(2)]
    np.testing.assert_allclose(model.score(as_rows(rows)), expected, atol=2e-4)


@given(rows=ROWS)
def test_an_ffm_with_one_field_is_the_fm(rows):
    rows = as_rows([[(0, feature, value) for _, feature, value in row] for row in rows])
    np.testing.assert_allclose(random_model(4, 1).score(rows), random_model(4).score(rows), atol=1e-4)


@pytest.mark.parametrize("entry", [(0, N_FEATURES, 1), (0, -1, 1), (N_FIELDS, 0, 1)])
def test_an_index_out_of_range_never_reaches_a_kernel(entry):
    with pytest.raises(IndexError):
        random_model(4, N_FIELDS).score(as_rows([[entry]]))
