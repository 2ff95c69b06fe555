"""Dicts through the estimators: one row, a few rows, and one context with many candidates."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from estimator_suite import every_kind
from numpy.testing import assert_allclose, assert_array_equal
from support import QUICK, raw_scores, task_for

import fieldwise as fw
from fieldwise.estimators.loading import estimator_of
from fieldwise.interop.importing import import_model
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.objectives.links import Link
from fieldwise.rows import Rows
from fieldwise.serving import ranking
from fieldwise.serving.scoring import score_rows


def with_draws(estimator):
    model, rng = estimator._model, np.random.default_rng(0)
    draws = Factorization.zeros(model.scorer.n_features, 4, n_draws=5)
    for array in draws.bias, draws.weights, draws.factors:
        array[:] = rng.normal(0, 0.1, array.shape)
    return estimator_of(replace(model, scorer=draws, link=Link("probit", 0.1, 2.0)))


MAKERS = {
    "fm": lambda: fw.FMClassifier(**QUICK),
    "ffm": lambda: fw.FFMRegressor(**QUICK),
    "draws": lambda: fw.FMClassifier(**QUICK),
    "deep": lambda: fw.DeepFMClassifier(**QUICK, hidden_units=(8,)),
}


@pytest.fixture(scope="module", params=MAKERS)
def fitted(request):
    estimator = MAKERS[request.param]()
    X, y = task_for(estimator, 200)
    X, columns = every_kind(X)
    estimator.set_params(columns=columns).fit(X, y)
    return with_draws(estimator) if request.param == "draws" else estimator, X


@pytest.fixture(scope="module")
def plain():
    X, y = task_for(fw.FMClassifier(), 200)
    return fw.FMClassifier(**QUICK).fit(X, y), X


def predictions(estimator, X):
    return estimator.predict_proba(X)[:, 1] if hasattr(estimator, "predict_proba") else estimator.predict(X)


def test_dicts_score_as_frames_do_without_a_table(fitted, monkeypatch):
    estimator, X = fitted
    expected = [method(estimator, part) for method in (predictions, raw_scores) for part in (X, X[7])]
    monkeypatch.setattr(Model, "batches", None)
    given = X.to_dicts(), X.row(7, named=True)
    for actual, wanted in zip(
        [m(estimator, g) for m in (predictions, raw_scores) for g in given], expected, strict=True
    ):
        assert_array_equal(actual, wanted, strict=True)


def test_each_row_alone_has_the_bits_of_the_batch(plain):
    estimator, X = plain
    for model in estimator, with_draws(estimator):
        assert_array_equal(np.vstack([model.predict_proba(row) for row in X.to_dicts()]), model.predict_proba(X))


def test_threads_share_a_model(fitted):
    estimator, X = fitted
    rows, fresh = X.head(40).to_dicts(), estimator_of(Model.from_state(estimator._model.state()))
    with ThreadPoolExecutor(4) as pool:
        shared = list(pool.map(lambda row: predictions(fresh, row), rows))
    assert_array_equal(shared, [predictions(estimator, row) for row in rows])


def test_threads_do_not_share_a_workspace(plain):
    estimator, X = plain
    with ThreadPoolExecutor(4) as pool:
        shared = np.vstack(list(pool.map(estimator.predict_proba, X.to_dicts() * 20)))
    assert_array_equal(shared, np.tile(estimator.predict_proba(X), (20, 1)))


def test_one_row_after_an_odd_or_a_bad_one():
    X, y = task_for(fw.FFMRegressor(), 200)
    estimator, row = fw.FFMRegressor(**QUICK).fit(X, y), X.row(0, named=True)
    first = estimator.predict(row)
    assert_array_equal(estimator.predict(row | {"price": "1e1"}), estimator.predict(X[0].with_columns(price=10)))
    with pytest.raises(fw.FieldwiseError, match="row 0, column 'price'"):
        estimator.predict(row | {"price": np.inf})
    assert_array_equal([first[0], estimator.predict(X.row(1, named=True))[0]], estimator.predict(X.head(2)))


def test_columns_match_as_in_a_table(plain):
    estimator, X = plain
    row, expected = X.row(0, named=True), estimator.predict_proba(X[0])
    for same in (
        {name.upper(): value for name, value in row.items()},
        row | {"extra": [1]},
        X[0].to_dict(as_series=False),
    ):
        assert_array_equal(estimator.predict_proba(same), expected)
    del row["city"]
    for lacking in row, defaultdict(str, row):
        with pytest.raises(fw.FieldwiseError, match="no column 'city'"):
            estimator.predict(lacking)
    rows = [X.row(1, named=True), row]
    assert_array_equal(estimator.predict_proba(rows), estimator.predict_proba(pl.DataFrame(rows)))


def test_an_update_is_seen(plain):
    estimator, X = estimator_of(plain[0]._model), plain[1].head(20).with_columns(user=pl.lit("new"))
    before = estimator.predict_proba(X.to_dicts())
    after = estimator.partial_fit(X, np.ones(20, int)).predict_proba(X.to_dicts())
    assert_array_equal(after, estimator.predict_proba(X))
    assert (after != before).all()


def test_overflow_and_stray_indices_are_refused():
    X = pl.DataFrame({"a": np.linspace(0, 1, 50), "b": np.linspace(1, 0, 50)})
    estimator = fw.FFMRegressor(**QUICK, columns=dict.fromkeys("ab", fw.Numeric(scale=False))).fit(X, X["a"])
    with pytest.raises(fw.FieldwiseError, match="row 1 has values too large"):
        estimator.predict([{"a": 1, "b": 1}, {"a": 1e38, "b": 1e38}])
    with pytest.raises(fw.FieldwiseError, match="row 0 has values too large"):
        estimator.predict({"a": 1e38, "b": 1e38})
    for rows in Rows.of(np.array([4])), Rows.of(np.array([-1])), Rows.of(np.array([0]), fields=np.array([2])):
        with pytest.raises(IndexError):
            score_rows(estimator._model.scorer, rows)


@pytest.mark.parametrize(
    "own", [["item", "price", "tags"], ["user", "picture"], ["at"], ["city", "seen", "title"], None]
)
def test_rank_equals_the_joined_rows(fitted, own):
    estimator, X = fitted
    candidates = X.slice(100, 12).select(own or X.columns)
    context = X.row(50, named=True)
    expected = predictions(estimator, pl.concat([X[50]] * 12).with_columns(candidates))
    for given in candidates.to_dicts(), candidates:
        ranked = estimator.rank(context, given)
        assert ranked["prediction"].is_sorted(descending=True)
        assert_allclose(ranked.sort("candidate")["prediction"], expected, rtol=0, atol=2e-6)


def test_rank_scores_the_context_once(plain, monkeypatch):
    estimator, X = plain
    n_entries = []

    def counting(scorer, rows, origin):
        n_entries.append(len(rows.features))
        return score_rows(scorer, rows, origin)

    monkeypatch.setattr(ranking, "score_rows", counting)
    estimator.rank(X.drop("item").row(0, named=True), X.select("item").to_dicts())
    assert sum(n_entries) == 3 + len(X)


def test_rank_keeps_ties_in_order_and_names_what_is_wrong(plain):
    estimator, _ = plain
    context = {"user": "u1", "city": "Oslo"}
    assert estimator.rank(context, [{"item": "i1", "price": 3}] * 3)["candidate"].to_list() == [0, 1, 2]
    assert estimator.rank(context, []).schema == {"candidate": pl.Int64, "prediction": pl.Float64}
    for given, candidates, message in [
        (context, [{"item": "i1"}], "Neither the context nor the candidates have the column 'price'"),
        (context, [{"item": 1, "price": 3}, {"item": 2}], "candidate 1 has no column 'price'"),
        (context, [{"item": 1, "price": 3}, {"item": 2, "price": "x"}], "candidate 1, column 'price'"),
        (context | {"price": "x"}, [{"item": 1}], "context 0, column 'price'"),
        (context | {"price": 3, "item": 1}, [{"film": 1}], "none of the model's columns"),
        ([context], [{"item": 1}], "must be a dict"),
    ]:
        with pytest.raises(fw.FieldwiseError, match=message):
            estimator.rank(given, candidates)


def dicts_of(path):
    entries = ([token.rsplit(":", 1) for token in line.split()[1:]] for line in path.read_text().splitlines())
    return [{key: float(value) for key, value in row} for row in entries]


def assert_scores_text(estimator, path):
    rows = dicts_of(path)
    assert_array_equal(predictions(estimator, rows), predictions(estimator, path))
    context, candidates = dict(list(rows[0].items())[:1]), [dict(list(row.items())[1:]) for row in rows[:9]]
    for given in candidates, [*candidates, dict.fromkeys(context, 0.25)]:
        expected = predictions(estimator, [context | candidate for candidate in given])
        assert_allclose(estimator.rank(context, given).sort("candidate")["prediction"], expected, atol=2e-6)


@pytest.mark.parametrize("line", ["{} {}:1 {}:{}", "{} 2:{}:1 0:{}:{}"])
def test_sparse_text_models_take_ids_as_keys(tmp_path, line):
    path = tmp_path / "rows.txt"
    path.write_text("\n".join(line.format(i % 2, 20 + i % 5, i % 7, i / 10) for i in range(60)))
    estimator = fw.FFMClassifier(**QUICK).fit(path)
    assert_scores_text(estimator, path)
    assert estimator.decision_function({}) == estimator._model.scorer.bias
    good, wrong_form = ("0:1", "1") if "2:" in line else ("1", "3:1")
    for row in {wrong_form: 1}, {-1: 1}, {"x": 1}, {good + "9" * 18: 1}, {good: "1"}, {good: np.nan}, {good: 1e39}:
        with pytest.raises(fw.FieldwiseError, match=f"row 1, column '{next(iter(row))}'"):
            estimator.predict([{good: 1}, row])


def test_matrix_models_take_column_numbers_as_keys():
    X = scipy.sparse.random_array((60, 30), density=0.3, random_state=np.random.default_rng(0), format="csr") * 3
    estimator = fw.FMRegressor(**QUICK).fit(X, np.arange(60))
    rows = [dict(reversed(list(enumerate(row)))) for row in X.toarray()]
    assert_array_equal(estimator.predict(rows), estimator.predict(X))
    assert_allclose(estimator.rank({}, X).sort("candidate")["prediction"], estimator.predict(X), atol=1e-5)


def test_an_imported_model_keeps_its_normalisation(tmp_path):
    (tmp_path / "model.txt").write_text(
        "bias: 0.1\ni_0: 1\ni_1: -2\ni_2: 0.5\nv_0: 1 0 2 1\nv_1: 0.5 1 0 0\nv_2: 1 1 1 0\n"
    )
    (tmp_path / "rows.svm").write_text("1 0:2 1:1 2:3\n0 1:0.5 2:1 9:4\n")
    model = import_model(tmp_path / "model.txt", "xlearn", "classification")
    assert model.scorer.pair_power
    assert_scores_text(estimator_of(model), tmp_path / "rows.svm")
