import numpy as np
import polars as pl
import pytest
import scipy.sparse
from ranking_support import FIXED, IDS, own_kind, same_bits, tastes

import fieldwise as fw
from fieldwise.rows import Rows
from fieldwise.training.solvers.ranking.attributes import ridge
from fieldwise.training.solvers.ranking.least_squares import Side, gram_of

IALS = FIXED | {"solver": "ials"}


def vectors_of(model, n_users, n_items):
    users, items = model.user_vectors(range(n_users)), model.item_vectors(range(n_items))
    return (frame["vector"].to_numpy()[:, :-2].astype(float) for frame in (users, items))


def exact_rows(confidences, others, penalties):
    """Each row's weighted ridge regression on all of the other side, with target 1 where it has any confidence."""
    rows = []
    for extra, penalty in zip(confidences, penalties, strict=True):
        weighted = others.T * (1 + extra)
        rows.append(np.linalg.solve(weighted @ others + penalty * np.eye(len(weighted)), weighted @ (extra > 0)))
    return np.array(rows)


@pytest.mark.parametrize(("k", "n_passes"), [(5, 2), (16, 2), (40, 60), (80, 150)])
def test_block_steps_reach_the_dense_solve(k, n_passes):
    rng = np.random.default_rng(k)
    confidences = rng.uniform(1, 9, (37, 150)) * (rng.random((37, 150)) < 0.2)
    confidences[3], confidences[4] = 0, 2
    matrix, penalties = scipy.sparse.csr_array(confidences), rng.uniform(0.5, 3, 37)
    rows = Side.of(Rows.of(matrix.indices, matrix.data, matrix.indptr), k, penalties)
    others = Side.of(Rows.of(np.arange(150)), k, np.zeros(150))
    rows.vectors[:37, :k], others.vectors[:150, :k] = rng.normal(size=(37, k)), rng.normal(0, 0.3, (150, k))
    scores = rows.solve(others, gram_of(others.vectors), n_passes, 2)
    expected = exact_rows(confidences, others.vectors[:150, :k].astype(float), penalties)
    np.testing.assert_allclose(rows.vectors[:37, :k], expected, atol=1e-4)
    np.testing.assert_allclose(scores, (expected @ others.vectors[:150, :k].T)[confidences > 0], atol=1e-3)
    assert not rows.vectors[37:].any() and not rows.vectors[:, k:].any()


def test_it_reaches_the_objective_of_implicit():
    """The figure is from implicit 0.7.3: its own loss, with factors=20, regularization=8, alpha=6 and 300 sweeps."""
    seen = np.random.default_rng(0).random((45, 37)) < 0.25
    settings = {"n_factors": 20, "l2": 8, "confidence": 5, "l2_exponent": 0, "max_epochs": 60}
    model = fw.FMRanker(**IALS | settings).fit(scipy.sparse.csr_array(seen))
    u, v = vectors_of(model, 45, 37)
    objective = (np.where(seen, 6, 1) * (seen - u @ v.T) ** 2).sum() + 8 * ((u**2).sum() + (v**2).sum())
    assert objective == pytest.approx(1050.624, rel=1e-4)
    losses = [record["train_loss"] for record in model.history_]
    assert losses[-1] == pytest.approx(objective / (6 * seen.sum()), rel=1e-4) and (np.diff(losses) < 1e-6).all()


def documented(counts, confidence, l2, exponent):
    confidences = confidence * np.log2(1 + counts / np.median(counts[counts > 0]))
    masses = (1 + confidences).sum(1)
    return confidences, l2 * (masses / masses.mean()) ** exponent


def counts_of(rows, shape):
    return scipy.sparse.coo_array((np.ones(len(rows)), rows.to_numpy().T), shape).toarray()


def test_counts_and_the_exponent_weigh_as_documented_also_after_an_update():
    model = fw.FMRanker(**IALS, l2=9, confidence=4, l2_exponent=0.7).fit(tastes())
    users, items = vectors_of(model, 150, 200)
    confidences, penalties = documented(counts_of(tastes(), (150, 200)).T, 4, 9, 0.7)
    np.testing.assert_allclose(items, exact_rows(confidences, users, penalties), atol=1e-4)

    more = pl.concat([tastes()[:20], tastes(40, 1)])
    new_users, new_items = vectors_of(model.partial_fit(more), 150, 200)
    confidences, penalties = documented(counts_of(pl.concat([tastes(), more]), (150, 200)), 4, 9, 0.7)
    is_changed = np.isin(np.arange(150), more["user"])
    expected = np.where(is_changed[:, None], exact_rows(confidences, items, penalties), users)
    np.testing.assert_allclose(new_users, expected, atol=1e-4)
    assert ((new_items != items).any(1) == np.isin(np.arange(200), more["item"])).all()


@pytest.mark.parametrize("has_genres", [False, True])
def test_folding_in_is_the_dense_solve_over_old_and_fresh_events(has_genres):
    rows = tastes().with_columns(genre=pl.format("g{}", pl.col("item") % 7)) if has_genres else tastes()
    model = fw.FMRanker(**IALS, l2=9, confidence=4, l2_exponent=0).fit(rows)
    counts = counts_of(tastes(), (151, 200))
    fresh = pl.DataFrame({"user": [7, 7, 150, 150, 150], "item": [*np.flatnonzero(counts[7] == 0)[:2], 1, 1, 6]})
    items = model.item_vectors(range(200))["vector"].to_numpy()[:, :-2] * (8 if has_genres else 1)
    confidences = 4 * np.log2(1 + counts + counts_of(fresh, (151, 200)))[[7, 150]]
    found = model.recommend([7, 150], 200, seen=fresh, include_seen=True).sort("user", "item")
    np.testing.assert_allclose(found["score"], (exact_rows(confidences, items, [9, 9]) @ items.T).ravel(), atol=1e-4)


def test_the_same_bits_on_any_threads():
    rows = tastes(20_000, n_items=9000).with_columns(genre=pl.format("g{}", pl.col("item") % 7))
    one, three = (fw.FMRanker(**IALS | {"n_factors": 40, "max_epochs": 2}, n_jobs=n).fit(rows) for n in (1, 3))
    assert same_bits(one, three) and one.history_ == three.history_


def test_attributes_leave_the_scores_of_known_ids_as_they_are():
    rows = tastes().with_columns(
        tags=pl.format("a{}|b{}", pl.col("item") % 5, pl.col("item") % 4), city=pl.format("c{}", pl.col("user") % 5)
    )
    bare, described = fw.FMRanker(**IALS).fit(tastes()), fw.FMRanker(**IALS).fit(rows)
    np.testing.assert_allclose(described.predict(rows), bare.predict(rows), atol=1e-4)
    updated = described.partial_fit(rows[:99], forget_after=5).predict(rows)
    np.testing.assert_allclose(updated, bare.partial_fit(tastes()[:99]).predict(rows), atol=1e-4)


def test_the_ridge_regression_is_the_dense_one():
    rng = np.random.default_rng(0)
    design = scipy.sparse.random_array((60, 9), density=0.3, random_state=rng, format="csr", dtype=np.float32)
    targets, penalties, dense = rng.normal(size=(60, 3)), rng.uniform(0.1, 2, 9), design.toarray()
    targets[:, 2] = 0
    expected = np.linalg.solve(dense.T @ dense + np.diag(penalties), dense.T @ targets)
    np.testing.assert_allclose(ridge(design, targets, penalties), expected, atol=1e-5)


@pytest.mark.parametrize("settings", [{"l2": 0}, {"l2": 1e12}, {"confidence": 0}, {"confidence": 1e6, "l2": 0}])
def test_more_factors_than_items_and_extreme_settings_stay_finite(settings):
    rows = {"user": [1, 1, 2, 3], "item": list("abac")}
    model = fw.FMRanker(**IALS | {"n_factors": 48} | settings).fit(rows, sample_weight=[1, 1e9, 1e-9, 1])
    lists = model.recommend([1, 2, 9], seen={"user": [9], "item": ["a"]})
    assert len(lists) == 5 and lists["score"].is_finite().all()


def test_a_context_is_said_to_have_no_effect():
    with pytest.warns(fw.FieldwiseWarning, match="'device' will have no effect"):
        model = fw.FMRanker(**IALS).fit(tastes().with_columns(device=pl.format("d{}", pl.int_range(3000) % 2)))
    assert model.recommend(context={"device": "d1"}).equals(model.recommend()) and own_kind(model.recommend()) > 0.9


def test_it_is_an_ordinary_fm(tmp_path):
    rows = tastes().with_columns(genre=pl.format("g{}", pl.col("item") % 5))
    model = fw.FMRanker(8, **IDS, solver="ials", effort="low").fit(rows)
    model.save(tmp_path / "m.fw")
    loaded, some = fw.load(tmp_path / "m.fw"), rows[:5]
    np.testing.assert_allclose(loaded.predict(some.to_dicts()), model.predict(some), atol=1e-5)
    parts = loaded.explain(some).group_by("row").agg(pl.col("contribution").sum()).sort("row")
    np.testing.assert_allclose(np.diff(parts["contribution"]), np.diff(model.predict(some)), atol=1e-4)


def test_it_exports_to_onnx(tmp_path):
    pytest.importorskip("onnxruntime")
    from onnx_support import columns_for, exported, predictions

    rows = tastes().with_columns(genre=pl.format("g{}", pl.col("item") % 5))
    model, some = fw.FMRanker(**IALS).fit(rows), rows[:9].with_columns(pl.col("item") * 3)
    session = exported(model, tmp_path)
    np.testing.assert_allclose(predictions(session, columns_for(session, some)), model.predict(some), atol=1e-5)
