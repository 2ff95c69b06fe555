from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import brute_force

from fieldwise.errors import FieldwiseError
from fieldwise.models import network as scoring
from fieldwise.models.network import NetworkScorer
from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies import BODIES
from fieldwise.networks.embedding import Fields
from fieldwise.networks.entries import TensorRows
from fieldwise.networks.layers import Dropout
from fieldwise.networks.network import Network
from fieldwise.networks.runtime import seeded
from fieldwise.rows import Rows, offsets_of
from fieldwise.training.solvers.deep.starts import factorization_of

N_FEATURES, N_FIELDS, K = 12, 3, 3
entry = st.tuples(st.integers(0, N_FIELDS - 1), st.integers(0, N_FEATURES - 1), st.sampled_from([1.0, 0.0, -0.5, 2.0]))
tables = st.lists(st.lists(entry, max_size=7).map(sorted), min_size=1, max_size=5)
ONE_HOT = [[(field, 4 * field + (row + field) % 4, 1.0) for field in range(N_FIELDS)] for row in range(4)]
RAGGED = [[(0, 1, 1.0), (1, 4, 0.5), (1, 5, 0.5), (2, 9, -2.0)], [], [(1, 6, 1.0)], [(0, 2, 1.0), (2, 8, 1.5)]]


def rows_of(table):
    fields, features, values = np.array([entry for row in table for entry in row]).reshape(-1, 3).T
    return Rows.of(features, values, offsets_of(np.array([len(row) for row in table])), fields)


def random_scorer(name, **shape):
    sizes = {"n_fields": N_FIELDS, "n_embedded": N_FIELDS, "n_factors": K, "hidden_units": [6, 4]}
    sizes["field_aware"] = name == "torch-ffm"
    architecture, rng = Architecture(name=name, **sizes | shape), np.random.default_rng(0)

    def draw(*shape):
        return rng.normal(0, 0.5, shape).astype(np.float32)

    parameters = {name: draw(*array.shape) for name, array in Network(architecture).arrays().items()}
    return NetworkScorer(
        architecture,
        draw(*scoring.weights_shape(N_FEATURES, architecture.n_outputs)),
        draw(N_FEATURES, architecture.vector_length),
        parameters,
    )


@pytest.mark.parametrize("name", ["torch-fm", "torch-ffm", "deepfm"])
@given(table=tables)
def test_the_fm_the_ffm_and_deepfm_without_its_mlp_equal_the_kernels(name, table):
    scorer = random_scorer(name)
    scorer.parameters |= {key: 0 * array for key, array in scorer.parameters.items() if ".mlp." in key}
    bias, n_fields = scorer.parameters["bias"][0], N_FIELDS if name == "torch-ffm" else None
    kernel = factorization_of(bias, scorer.weights, scorer.vectors, n_fields)
    factors = scorer.vectors.reshape(N_FEATURES, -1, K) if n_fields else scorer.vectors
    for rows in table, ONE_HOT:
        scores = scorer.score(rows_of(rows))
        np.testing.assert_allclose(scores, kernel.score(rows_of(rows)), atol=2e-5)
        np.testing.assert_allclose(scores[0], [brute_force(bias, scorer.weights, factors, r) for r in rows], atol=2e-5)


def hidden(p, prefix, x):
    for layer in range(sum(key.startswith(prefix) and key.endswith("bias") for key in p)):
        x = np.maximum(p[f"{prefix}.{4 * layer}.weight"] @ x + p[f"{prefix}.{4 * layer}.bias"], 0)
    return x


def mlp(p, x, prefix="body.mlp"):
    return p[f"{prefix}.output.weight"][0] @ hidden(p, f"{prefix}.hidden", x.ravel())


def cin(p, e):
    x, sums = e, []
    for layer in range(2):
        weights = p[f"body.cin.{layer}.weight"].reshape(-1, len(x), len(e))
        x = np.array([sum(w[i, j] * x[i] * e[j] for i in range(len(x)) for j in range(len(e))) for w in weights])
        sums.extend(x.sum(1))
    return p["body.output.weight"][0] @ sums


def cross(p, x0):
    x = x0
    for at in "body.cross.0", "body.cross.1":
        x = x0 * (p[f"{at}.1.weight"] @ p[f"{at}.0.weight"] @ x + p[f"{at}.1.bias"]) + x
    return p["body.output.weight"][0] @ x


def fused(p, e):
    a, b = (hidden(p, f"body.streams.{i}", 2 / (1 + np.exp(-p["body.gates"][i])) * e) for i in range(2))
    heads = zip(np.split(a, len(p["body.fusion"])), p["body.fusion"], np.split(b, len(p["body.fusion"])), strict=True)
    return p["body.output.weight"][0] @ [*a, *b] + sum(left @ w @ right for left, w, right in heads)


EQUATIONS = {
    "mlp": lambda p, linear, e, pairs: mlp(p, e),
    "widedeep": lambda p, linear, e, pairs: linear + mlp(p, e),
    "deepfm": lambda p, linear, e, pairs: linear + pairs.sum() + mlp(p, e),
    "nfm": lambda p, linear, e, pairs: linear + mlp(p, pairs),
    "xdeepfm": lambda p, linear, e, pairs: linear + cin(p, e) + mlp(p, e),
    "dcnv2": lambda p, linear, e, pairs: cross(p, e.ravel()) + mlp(p, e),
    "finalmlp": lambda p, linear, e, pairs: fused(p, e.ravel()),
}


def by_equation(scorer, row):
    n_embedded, p = scorer.architecture.n_embedded, scorer.parameters
    terms = [(field, x * scorer.vectors[j]) for field, j, x in row if field < n_embedded]
    e = np.array([sum((term for own, term in terms if own == field), np.zeros(K)) for field in range(n_embedded)])
    pairs = sum((a * b for (_, a), (_, b) in combinations(terms, 2)), np.zeros(K))
    linear = sum(x * scorer.weights[j] for _, j, x in row)
    return p["bias"][0] + EQUATIONS[scorer.architecture.name](p, linear, e, pairs)


@pytest.mark.parametrize("name", EQUATIONS)
@pytest.mark.parametrize("table", [ONE_HOT, RAGGED])
def test_each_network_is_its_equation(name, table):
    scorer = random_scorer(name, hidden_units=[6, 16], n_embedded=2 if name == "widedeep" else N_FIELDS)
    expected = [by_equation(scorer, row) for row in table]
    np.testing.assert_allclose(scorer.score(rows_of(table))[0], expected, rtol=1e-4, atol=1e-5)


def fwfm_by_pairs(p, row, vectors):
    n_outputs = len(p["bias"])
    strengths = p["body.between.weight"].reshape(n_outputs, N_FIELDS, N_FIELDS).copy()
    strengths[:, range(N_FIELDS), range(N_FIELDS)] = p["body.within.weight"]
    return sum(strengths[:, f, g] * (vectors[i] @ vectors[j]) * x * z for (f, i, x), (g, j, z) in combinations(row, 2))


def hofm_by_triples(p, row, vectors):
    terms = [x * vectors[j] for _, j, x in row]
    second, third = (sum((np.prod(some, 0) for some in combinations(terms, n)), np.zeros(K)) for n in (2, 3))
    return p["body.second.weight"] @ second + p["body.third.weight"] @ third


@pytest.mark.parametrize("n_outputs", [1, 4])
@pytest.mark.parametrize(("name", "interactions"), [("fwfm", fwfm_by_pairs), ("hofm", hofm_by_triples)])
@given(table=tables)
def test_the_fwfm_and_the_third_order_fm_are_sums_over_their_entries(name, interactions, n_outputs, table):
    scorer = random_scorer(name, n_outputs=n_outputs)
    p = scorer.parameters
    for rows in table, ONE_HOT:
        expected = [
            p["bias"] + sum(x * scorer.weights[j] for _, j, x in row) + interactions(p, row, scorer.vectors)
            for row in rows
        ]
        np.testing.assert_allclose(scorer.score(rows_of(rows)).T, expected, rtol=1e-4, atol=1e-4)


def test_attention_adds_to_each_value_what_its_unit_says():
    scorer, row = random_scorer("deepfm", attention=[[1, 0]]), RAGGED[0]

    def added(feature):
        v, c = (x / np.sqrt((x**2).mean() + 1e-4) for x in scorer.vectors[[feature, row[0][1]]])
        return mlp(scorer.parameters, np.array([v, c, v - c, v * c]), "embedding.attention.0.mlp")

    attended = [(field, j, x + added(j) * (field == 1)) for field, j, x in row]
    expected = by_equation(replace(scorer, weights=0 * scorer.weights), attended)
    expected += sum(x * scorer.weights[j] for _, j, x in row)
    assert scorer.score(rows_of(RAGGED))[0, 0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", sorted(BODIES.keys() - {"custom"}))
def test_gradients_match_finite_differences(name):
    scorer = random_scorer(name, hidden_units=[3])
    inputs = [part.double().requires_grad_() for part in scorer.embed(rows_of(RAGGED[:1])) if part is not None]
    network = scorer.network.double()
    assert torch.autograd.gradcheck(lambda *parts: network(Fields(*[*parts, None][:4])), inputs, fast_mode=True)


@given(table=tables, data=st.data())
def test_a_batch_has_the_entries_of_its_rows(table, data):
    for rows in rows_of(table), rows_of(ONE_HOT):
        chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=6))
        entries, expected = (
            TensorRows(rows, N_FIELDS).take(torch.tensor(chosen), np.array(chosen)),
            rows.take(np.array(chosen)),
        )
        np.testing.assert_array_equal(entries.features, expected.features)
        np.testing.assert_array_equal(entries.values, expected.values)
        np.testing.assert_array_equal(entries.numbered_cells(), expected.row_of_entries() * N_FIELDS + expected.fields)


def test_scores_do_not_depend_on_how_rows_are_cut_into_batches(monkeypatch):
    scorer, rows = random_scorer("xdeepfm", attention=[[1, 0]]), rows_of(RAGGED + ONE_HOT)
    whole = scorer.score(rows)
    monkeypatch.setattr(scoring, "_FLOATS_PER_BATCH", 1)
    np.testing.assert_allclose(scorer.score(rows), whole, rtol=1e-5, atol=1e-5)


def test_dropout_keeps_its_share_and_the_mean():
    with seeded(0):
        kept = Dropout(0.3)(torch.ones(401, 251))
    assert (kept == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert kept.mean() == pytest.approx(1, abs=0.01)
    assert (Dropout(0.3).eval()(torch.ones(9)) == 1).all()


def test_parameters_that_do_not_fit_are_refused_before_anything_is_allocated():
    state = random_scorer("mlp").state()
    huge = state | {"architecture": state["architecture"] | {"hidden_units": [10**6, 10**6]}}
    with pytest.raises(FieldwiseError, match="do not fit the network"):
        NetworkScorer.from_state(huge).score(rows_of(ONE_HOT))
    with pytest.raises(FieldwiseError, match="no network 'newer'. Upgrade"):
        newer = state | {"architecture": state["architecture"] | {"name": "newer"}}
        NetworkScorer.from_state(newer).score(rows_of(ONE_HOT))
    with pytest.raises(ValueError, match="the vectors"):
        NetworkScorer.from_state(state | {"vectors": state["vectors"][:, :2]}).check(N_FEATURES, N_FIELDS)
    with pytest.raises(IndexError):
        NetworkScorer.from_state(state).score(rows_of([[(0, N_FEATURES, 1.0)]]))
