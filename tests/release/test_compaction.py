import pickle

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from losses_support import JOBS, fitted, outputs, table_for
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.models import packing


def long_tailed(n_rows, seed):
    rng, planted = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(6, 2000))
    ids = rng.zipf(1.3, (6, n_rows)) % 2000
    score = np.take_along_axis(planted, ids, 1).sum(0) / 2
    columns = {f"c{i}": [f"v{value}" for value in column] for i, column in enumerate(ids)}
    return pl.DataFrame(columns | {"y": score + rng.logistic(size=n_rows) > 0})


@given(arrays(np.float32, (5, 2, 3), elements=st.floats(-1e6, 1e6, width=32)), st.sampled_from([8, 16]))
def test_packing_errs_by_less_than_a_step_and_only_once(factors, bits):
    once = packing.unpacked(packing.packed({"family": "multiclass", "factors": factors}, bits))
    steps = np.abs(factors).max((1, 2), keepdims=True) / (2 ** (bits - 1) - 1)
    assert (np.abs(once["factors"] - factors) <= steps + 1e-37).all()
    np.testing.assert_array_equal(packing.unpacked(packing.packed(once, bits))["factors"], once["factors"])


def test_the_tolerance_holds_on_new_rows_and_buys_size(cli, tmp_path):
    model, rows = fw.FFMClassifier(**QUICK | {"l2": 0.3}).fit(long_tailed(8000, 0), "y"), long_tailed(2000, 1)
    model.save("full.fw")
    scores, sizes = model.decision_function(rows), [(tmp_path / "full.fw").stat().st_size]
    for tolerance in 0.01, 0.1:
        out = cli("compact", "full.fw", "-o", "small.fw", "--tolerance", tolerance).out
        change = np.sqrt(np.mean(np.square(fw.load("small.fw").decision_function(rows) - scores))) / scores.std()
        assert tolerance / 3 < change < 1.4 * tolerance and "8-bit" in out
        sizes.append((tmp_path / "small.fw").stat().st_size)
    assert sizes[0] > 4 * sizes[1] > 5 * sizes[2]
    small = fw.load("small.fw")
    n_pruned = model.factors_.any((1, 2)).sum() - small.factors_.any((1, 2)).sum()
    assert n_pruned > 100 and f"({n_pruned:,} whole features)" in out
    assert "also an input" in cli("compact", "full.fw", "-o", "full.fw", status=2).err
    assert "compact already" in cli("compact", "small.fw", "-o", "smaller.fw", status=2).err


@pytest.mark.parametrize(
    ("kind", "loss"), [*(("fm", loss) for loss in JOBS), ("linear", "binary"), ("widedeep", "softmax")]
)
def test_every_loss_scores_almost_the_same_and_saves_again_unchanged(kind, loss, tmp_path):
    model, rows = fitted(kind, loss), table_for(loss, 240, seed=1)
    model.save(tmp_path / "small.fw", compact=True)
    small = fw.load(tmp_path / "small.fw")
    before, after = outputs(model, rows), outputs(small, rows)
    assert 0 < np.sqrt(np.mean(np.square(after - before))) < 0.03 * before.std()
    small.save(tmp_path / "again.fw")
    for copy in fw.load(tmp_path / "again.fw"), pickle.loads(pickle.dumps(small)):
        np.testing.assert_array_equal(outputs(copy, rows), after)
    model.partial_fit(rows)  # The estimator itself is still whole.


def test_sparse_rows(tmp_path):
    X = scipy.sparse.random_array((500, 50), density=0.1, random_state=np.random.default_rng(0), format="csr")
    model = fw.FMRegressor(**QUICK).fit(X, X[:, :5].sum(1))
    model.save(tmp_path / "small.fw", compact=True)
    assert np.std(fw.load(tmp_path / "small.fw").predict(X) - model.predict(X)) < 0.015 * model.predict(X).std()


def test_it_says_what_it_can_no_longer_do(cli):
    rows = clicks().drop("clicked")
    model = fw.FMRegressor(4, solver="gibbs", max_epochs=10, user="user", item="item").fit(rows[:200], "score")
    model.save("small.fw", compact=True)
    small = fw.load("small.fw")
    for call in small.partial_fit, small.predict_interval, lambda rows: small.explain(rows, method="shapley"):
        with pytest.raises(fw.FieldwiseError, match="compact"):
            call(rows)
    with pytest.raises(AttributeError, match="compact"):
        _ = small.feature_importances_
    assert "be updated" in cli("inspect", "small.fw").out
    assert small.recommend("u1", top=2)["item"].to_list() == model.recommend("u1", top=2)["item"].to_list()
    assert len(small.strongest_pairs(rows)) and small.explain(rows[0])["part"][0] == "<bias>"
