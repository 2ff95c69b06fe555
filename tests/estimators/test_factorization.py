import numpy as np
import polars as pl
import pytest
import scipy.sparse
from estimator_suite import EstimatorSuite, every_kind
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import QUICK, brute_force, clicks, raw_scores, task_for

import fieldwise as fw

CLASSES = [fw.FMClassifier, fw.FMRegressor, fw.FFMClassifier, fw.FFMRegressor]


@pytest.fixture(params=CLASSES)
def estimator(request):
    return request.param(**QUICK)


class TestSuite(EstimatorSuite):
    pass


def expected_failures(_):
    stochastic = "a weight of 2 makes one large step, where a repeated row makes two small ones"
    return {
        "check_sample_weight_equivalence_on_dense_data": stochastic,
        "check_sample_weight_equivalence_on_sparse_data": stochastic,
    }


@parametrize_with_checks(
    [kind(**QUICK | {"max_epochs": 10}) for kind in CLASSES], expected_failed_checks=expected_failures
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_the_formula_on_the_readable_parameters_gives_the_raw_score(estimator):
    X, y = task_for(estimator, 200)
    X, columns = every_kind(X)
    estimator.set_params(columns=columns, n_factors=3).fit(X, y)
    rows = [[] for _ in range(10)]
    for row, field, feature, value in estimator.encode(X.tail(10)).iter_rows():
        rows[row].append((estimator.field_names_.index(field), estimator.feature_names_.index(feature), value))
    expected = [brute_force(estimator.intercept_, estimator.coef_, estimator.factors_, row) for row in rows]
    np.testing.assert_allclose(raw_scores(estimator, X.tail(10)), expected, atol=1e-4)


def test_a_pair_never_seen_is_predicted_from_its_factors():
    rng = np.random.default_rng(0)
    ratings = rng.normal(size=(30, 2)) @ rng.normal(size=(2, 30))
    users, items = np.divmod(rng.permutation(900), 30)
    X, y = pl.DataFrame({"user": users, "item": items}), ratings[users, items]
    settings = {"learning_rate": 0.3, "l2": 0.0, "max_epochs": 200, "early_stopping": False}
    for kind in fw.FMRegressor, fw.FFMRegressor:
        assert kind(2, **settings).fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.95
    crossed = fw.FMRegressor(0, columns={"pair": fw.Cross("user", "item", min_count=1)}, **settings)
    assert crossed.fit(X[:600], y[:600]).score(X[600:], y[600:]) < 0.2


@pytest.mark.parametrize("kind", [fw.FMClassifier, fw.FFMClassifier])
@pytest.mark.parametrize("solver", ["adagrad", "ftrl", "sgd"])
def test_any_number_of_threads_gives_the_same_bits(kind, solver, tmp_path, monkeypatch):
    from fieldwise.training.solvers.sgd import solver as gradient

    teams, run_together = set(), gradient.run_together
    monkeypatch.setattr(gradient, "run_together", lambda work, n: (teams.add(n), run_together(work, n)))
    monkeypatch.setattr(gradient, "_WORK_PER_BARRIER", 1)
    monkeypatch.setattr(gradient, "_WORK_PER_START", 1)
    X, y = task_for(kind(), 1500)
    X, columns = every_kind(X)
    X = X.with_columns(**{f"c{i}": np.random.default_rng(i).choice(list("abcd"), len(X)) for i in range(25)})
    settings = QUICK | {"solver": solver, "learning_rate": 0.005, "dropout": 0.1, "columns": columns, "max_epochs": 2}
    for n_jobs in 1, 2, 3, 7:
        kind(**settings, n_jobs=n_jobs).fit(X, y).save(tmp_path / f"{n_jobs}.fw")
    assert {1, 2, 3} <= teams
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_rows_of_zeros_score_as_the_bias(estimator):
    X = scipy.sparse.random(60, 8, density=0.2, format="csr", random_state=0)
    empty = np.diff(X.indptr) == 0
    scores = raw_scores(estimator.fit(X, np.arange(60) % 2), X)
    assert empty.any() and np.isfinite(estimator.factors_).all()
    np.testing.assert_allclose(scores[empty], estimator.intercept_)


def test_sparse_ids_never_seen_add_nothing(estimator):
    def one_hot(*rows):
        return scipy.sparse.csr_array(np.array([np.isin(np.arange(100), row) for row in rows], float))

    estimator.fit(one_hot([0], [5], [0, 5], [0]), [0, 1, 1, 0])
    scores = raw_scores(estimator, one_hot([0], [0, 3], [0, 99]))
    assert scores[0] == scores[1] == scores[2]


@pytest.mark.parametrize("solver", ["sgd", "adagrad"])
def test_divergence_names_the_remedy(solver):
    X = pl.DataFrame({"a": [1.0, 1e3, 1e6, 1e9] * 50, "b": [3.0, 1, 2, 5] * 50})
    with pytest.raises(fw.FieldwiseError, match=r"diverged.*Lower it"):
        fw.FMRegressor(**QUICK | {"learning_rate": 1000, "solver": solver}).fit(X, np.arange(200) % 7)


@pytest.mark.parametrize("labels", [("no", "yes"), (-1, 1), (False, True), (2.0, 7.0), ("10", "9"), ("None", "some")])
def test_any_two_labels(labels, tmp_path):
    X, y = task_for(fw.FMClassifier(), 200)
    expected = fw.FMClassifier(**QUICK).fit(X, y).predict_proba(X)
    fw.FMClassifier(**QUICK).fit(X, np.array(labels)[y]).save(tmp_path / "model.fw")
    model = fw.load(tmp_path / "model.fw")
    assert model.classes_.tolist() == list(labels) and model.classes_.dtype == np.array(labels).dtype
    np.testing.assert_array_equal(model.predict_proba(X), expected)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [({}, [1] * 10 + [10] * 99), ({"negative_sampling_rate": 0.1}, None), ({"class_weight": {0: 10}}, None)],
)
def test_sampled_negatives_are_corrected(settings, weights):
    X = pl.DataFrame({"city": ["a"] * 109})
    model = fw.FMClassifier(**settings, effort="low").fit(X, [1] * 10 + [0] * 99, weights)
    assert model.predict_proba(X)[0, 1] == pytest.approx(0.01, rel=0.2)


def test_balanced_classes_meet_in_the_middle():
    X = pl.DataFrame({"city": ["a"] * 500})
    model = fw.FMClassifier(**QUICK, class_weight="balanced").fit(X, [1] * 50 + [0] * 450)
    assert model.predict_proba(X)[0, 1] == pytest.approx(0.5, abs=0.06)


def test_clicks_and_impressions_train_as_their_expanded_rows():
    rows = clicks(20_000).select("item", "city", "clicked")
    counted = rows.group_by("item", "city", maintain_order=True).agg(pl.sum("clicked"), shown=pl.len())
    settings = QUICK | {"l2": 1.0, "n_factors": 0}
    expanded = fw.FMClassifier(**settings | {"max_epochs": 10}).fit(rows, "clicked")
    aggregated = fw.FMClassifier(**settings | {"max_epochs": 300}).fit(counted, "clicked", trials="shown")
    np.testing.assert_allclose(aggregated.predict_proba(counted), expanded.predict_proba(counted), atol=0.015)
    with pytest.raises(fw.FieldwiseError, match="not between 0 and"):
        clone(aggregated).fit(counted, "shown", trials="clicked")


def test_l1_zeroes_the_weights_of_noise():
    X, y = task_for(fw.FMClassifier(), 2000)
    X = X.select("city", noise=np.random.default_rng(0).integers(200, size=2000).astype(str))
    model = fw.FMClassifier(**QUICK | {"n_factors": 0}, l1=8.0, columns={"noise": "categorical"}).fit(X, y)
    weights = dict(zip(model.feature_names_, model.coef_, strict=True))
    assert np.mean([weight == 0 for name, weight in weights.items() if name.startswith("noise")]) > 0.9
    assert weights["city=Pune"] > 0.5


def test_early_stopping_keeps_the_best_epoch(estimator):
    (X, y), valid = task_for(estimator, 200), task_for(estimator, 300, seed=1)
    y = np.where(np.arange(200) % 4, y, y[::-1])  # noise to overfit
    estimator.set_params(l2=0.0, learning_rate=0.3, dropout=0.0, max_epochs=100, early_stopping=True).fit(
        X, y, eval_set=valid
    )
    best = int(np.argmin([record["valid_loss"] for record in estimator.history_])) + 1
    assert best < estimator.n_iter_ < 100 and estimator.best_params_["max_epochs"] == best
    stopped_there = clone(estimator).set_params(max_epochs=best, early_stopping=False).fit(X, y, eval_set=valid)
    np.testing.assert_array_equal(estimator.factors_, stopped_there.factors_)


def test_a_regression_does_not_depend_on_its_units():
    X, y = task_for(fw.FMRegressor())
    plain, huge = (fw.FMRegressor(**QUICK).fit(X, targets).predict(X) for targets in (y, 1e9 + 1e6 * y))
    np.testing.assert_allclose((huge - 1e9) / 1e6, plain, atol=1e-3)


def test_columns_of_a_matrix_or_frame_group_into_fields():
    table = clicks()
    one_hot, y = table.select("user", "item").to_dummies(), table["score"]
    fields = [name.split("_")[0] for name in one_hot.columns]
    by_name = {field: [name for name in one_hot.columns if name.startswith(field)] for field in ("user", "item")}
    inputs = (
        (one_hot, fields),
        (one_hot, by_name),
        (one_hot.to_numpy(), fields),
        (scipy.sparse.csr_array(one_hot.to_numpy()), fields),
    )
    fits = [fw.FFMRegressor(**QUICK | {"max_epochs": 20}, fields=grouping).fit(X, y) for X, grouping in inputs]
    for fitted, (X, _) in zip(fits, inputs, strict=True):
        assert sorted(fitted.field_names_) == ["item", "user"] and fitted.factors_.shape == (35, 2, 4)
        assert fitted.score(X, y) > 0.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_factors": -1}, "n_factors"),
        ({"n_factors": 2.5}, "whole number"),
        ({"learning_rate": 0}, "learning_rate"),
        ({"l2": float("nan")}, "l2"),
        ({"solver": "adam"}, "must be one of"),
        ({"solver": "sgd", "l1": 1}, "needs the ftrl solver"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"class_weight": {"yes": 2}}, "labels are"),
        ({"columns": {"town": fw.Categorical()}}, "no column 'town'"),
        ({"columns": {"leak": fw.Numeric(source="clicked")}}, "cannot be a feature"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.FMClassifier(**settings).fit(clicks(60), "clicked")
