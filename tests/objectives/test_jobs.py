"""What each loss is for, and what it refuses."""

import warnings

import numpy as np
import polars as pl
import pytest
from losses_support import estimator_for, fitted, outputs, table_for
from onnx_support import columns_for, exported, predictions
from scipy.stats import spearmanr
from sklearn.metrics import get_scorer
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.training.backend import Backend
from fieldwise.training.data import dataset
from fieldwise.training.settings import Settings


def with_cell(table, name, row, value):
    return table.with_columns(table[name].cast(pl.Float64).scatter(row, value))


@pytest.mark.parametrize(
    ("loss", "column", "value", "message"),
    [
        ("poisson", "y", -1, "row 7, column 'y': '-1.0' is negative.*another loss"),
        ("poisson", "years", -2, "row 7, column 'years': '-2.0' is no exposure"),
        ("poisson", "years", None, "row 7, column 'years': an empty cell is no exposure"),
        ("tweedie", "base", None, "row 7, column 'base'.*no offset.*0 for none"),
        ("tweedie", "base", 5000, "row 7, column 'base'.*too large for an offset, which is in logarithms"),
        ("log_loss", "y", 12, "row 7, column 'y': '12.0' is not a share from 0 to 1"),
        ("lambdarank", "y", -1, "row 7, column 'y'.*not a grade"),
        ("lambdarank", "query", None, "row 7, column 'query'.*names no group"),
    ],
)
def test_a_cell_that_does_not_suit_the_loss_is_named(loss, column, value, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fitted("fm", loss, with_cell(table_for(loss, 60), column, 7, value))


def test_zero_exposure_predicts_zero_and_cannot_have_a_claim():
    table = with_cell(with_cell(table_for("poisson"), "years", 7, 0), "y", 7, 0)
    estimator = fitted("fm", "poisson", table)
    assert estimator.predict(table)[7] == 0 == estimator.predict(table.row(7, named=True))
    assert np.isfinite(estimator.evaluate(table)["deviance"])
    with pytest.raises(fw.FieldwiseError, match="row 7, column 'years': '0.0' is no exposure for a row whose target"):
        fitted("fm", "poisson", with_cell(table, "y", 7, 2))


@pytest.mark.parametrize(
    ("estimator", "roles", "message"),
    [
        (fw.FMRegressor(loss="poisson", solver="gibbs"), {}, "gibbs solver cannot fit the loss poisson"),
        (fw.FMRegressor(loss="quantile", solver="als"), {}, "als solver cannot fit the loss quantile"),
        (fw.FMRegressor(loss="poisson", power=1.2), {}, "power applies only to the loss tweedie"),
        (fw.FMRegressor(quantile=0.9), {}, "quantile applies only to the loss quantile"),
        (fw.FMRegressor(loss="tweedie", power=2.5), {}, "power must be .*from 1 to 2"),
        (fw.FMRegressor(), {"exposure": "x"}, "exposure is for counts"),
        (fw.FMClassifier(), {"exposure": "x"}, "exposure is for counts"),
        (fw.FMRegressor(loss="lambdarank"), {}, "Name the column of queries"),
    ],
)
def test_what_does_not_go_together_is_refused_before_a_row_is_read(estimator, roles, message, monkeypatch):
    monkeypatch.setattr(Labelled, "batches", None)
    with pytest.raises(fw.FieldwiseError, match=message):
        estimator.fit({"x": [1, 2], "z": [1, 2], "y": [0, 1]}, "y", **roles)


@pytest.mark.parametrize(
    ("settings", "loss", "message"),
    [
        ({"solver": "gibbs"}, "softmax", "gibbs solver cannot fit several classes"),
        ({"l1": 1.0}, "softmax", "ftrl solver.* cannot fit several classes"),
        ({"solver": "als"}, "binary", "als solver cannot fit an offset"),
        ({"negative_sampling_rate": 0.5}, "softmax", "for two labels"),
    ],
)
def test_a_solver_refuses_what_only_the_rows_show(settings, loss, message):
    roles = {"offset": "base"} if loss == "binary" else {}
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.FMClassifier(2, max_epochs=2, **settings).fit(table_for(loss, 60), "y", **roles)


def test_a_class_seen_only_in_validation_is_named_with_its_row():
    table = table_for("softmax", 120)
    with pytest.raises(
        fw.FieldwiseError, match="row 3, column 'y': 'new' is not a class of the training rows.*train on"
    ):
        estimator_for("fm", "softmax").fit(table, "y", eval_set=table.with_columns(table["y"].scatter(3, "new")))


def test_the_command_takes_words_for_classes_and_numbers_for_a_regression(cli):
    table = table_for("softmax", 120).with_columns(number=pl.col("y").rank("dense"))
    table.write_csv("rows.csv")
    quick = "train", "rows.csv", "--factors=2", "--learning-rate=0.1", "--l2=1", "--epochs=1", "-o", "m.fw"
    assert "3 classes" in cli(*quick, "--target", "y").out
    assert "for regression" in cli(*quick, "--target", "number").out
    cli(*quick, "--target", "number", "--task", "classification")
    assert list(fw.load("m.fw").classes_) == [1, 2, 3]


def test_labels_that_look_like_mistakes():
    X, estimator = {"x": ["a", "b"] * 200}, fw.FMClassifier(**QUICK)
    with pytest.warns(fw.FieldwiseWarning, match="'yes' and 'Yes' .row 2.. They are taken for one"):
        assert list(estimator.fit(X, ["yes", "no", "Yes", "no", "yes"] * 80).classes_) == ["no", "yes"]
    with pytest.warns(fw.FieldwiseWarning, match="They are two classes"):
        assert len(estimator.fit(X, ["a", "A", "b", "c"] * 100).classes_) == 4
    with pytest.raises(fw.FieldwiseError, match="has 'yse' .row 399.. One row makes no class"):
        estimator.fit(X, ["yes", "no"] * 199 + ["no", "yse"])
    with pytest.raises(fw.FieldwiseError, match="more than 1,000 classes"):
        estimator.fit({"x": ["a", "b"] * 600}, [f"id{n}" for n in range(1200)])


def test_balanced_class_weights_make_the_classes_equally_likely():
    X, y = {"x": ["same"] * 1000}, np.repeat(["a", "b", "c"], [800, 150, 50])
    for class_weight, expected in (
        (None, [0.8, 0.15, 0.05]),
        ("balanced", [1 / 3] * 3),
        ({"c": 5}, [2 / 3, 1 / 8, 5 / 24]),
    ):
        estimator = fw.FMClassifier(**QUICK | {"learning_rate": 0.02}, class_weight=class_weight).fit(X, y)
        np.testing.assert_allclose(estimator.predict_proba({"x": "same"})[0], expected, atol=0.03)


@pytest.mark.parametrize("model", ["fm", "ffm"])
def test_classes_that_only_pairs_tell_apart_are_learnt(model):
    rng = np.random.default_rng(0)
    a, b = rng.integers(12, size=(2, 4000))
    X, y = {"a": [f"a{i}" for i in a], "b": [f"b{i}" for i in b]}, (a + b) % 4
    assert estimator_for(model, "softmax", n_factors=8).fit(X, y).score(X, y) > 0.95
    assert estimator_for("linear", "softmax").fit(X, y).score(X, y) < 0.4


def test_a_hundred_classes_share_their_vectors():
    X = clicks(2000).select("user", "item", "city")
    two, hundred = (
        fw.FFMClassifier(**QUICK | {"n_factors": 16, "max_epochs": 1}).fit(X, np.arange(2000) % n) for n in (2, 100)
    )
    assert hundred.factors_.shape == two.factors_.shape and hundred.factor_weights_.shape == (100, 16)
    assert hundred._model.scorer.n_parameters < 4 * two._model.scorer.n_parameters


@pytest.mark.parametrize("model", ["fm", "ffm", "deepfm"])
@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
@pytest.mark.parametrize("scale", [1e-9, 1e15])
def test_extreme_counts_keep_a_fit_finite_and_its_total_right(model, loss, scale):
    table = table_for(loss)
    table = with_cell(table, "y", 5, 1e5 * table["y"].mean()).with_columns(pl.col("y") * scale)
    estimator = fitted(model, loss, table)
    assert np.isfinite(estimator.predict(table)).all()
    assert estimator.evaluate(table)["calibration_ratio"] == pytest.approx(1, abs=1e-3 if loss == "poisson" else 0.95)


def test_a_prediction_is_the_total_for_its_exposure_however_that_is_given():
    table = table_for("poisson")
    named, rows, years = fitted("fm", "poisson"), table.drop("years"), table["years"].to_numpy()
    rates = named.predict(rows, exposure=1)
    np.testing.assert_allclose(named.predict(table), rates * years)
    np.testing.assert_allclose(named.predict(table.rename({"years": "term"}), exposure="term"), rates * years)
    np.testing.assert_allclose(named.predict(rows.row(0, named=True), exposure=2.0), 2 * rates[:1])
    with pytest.raises(fw.FieldwiseError, match="no column 'years'"):
        named.predict(rows)

    by_values = estimator_for("fm", "poisson").fit(rows, "y", exposure=years)
    np.testing.assert_array_equal(by_values.predict(rows, exposure=years), named.predict(table))
    with pytest.warns(fw.FieldwiseWarning, match="taken to be 1"):
        np.testing.assert_array_equal(by_values.predict(rows), rates)
    with pytest.raises(fw.FieldwiseError, match="Give those of these rows too"):
        by_values.evaluate(rows)
    with pytest.raises(fw.FieldwiseError, match="must both have 'exposure'"):
        by_values.fit(rows, "y", exposure=years, eval_set=rows)
    assert by_values.fit(rows, "y", exposure=years, eval_set=(rows, "y", {"exposure": years})).history_[0]["valid_loss"]


@pytest.mark.parametrize("model", ["fm", "ffm", "deepfm"])
@pytest.mark.parametrize(
    "loss", ["binary", "softmax", "squared_error", "poisson", "quantile", "log_loss", "lambdarank"]
)
def test_an_offset_that_is_already_right_leaves_nothing_to_learn(model, loss):
    """The features are noise, and the offset is the planted score."""
    table, planted = table_for(loss, 1800), clicks(1800)["score"].to_numpy()
    offset = {"softmax": np.column_stack([-planted - 1, 0 * planted, planted - 1]) * 2.5, "poisson": 0.4 * planted}.get(
        loss, planted
    )
    rows = table.select(
        "y", *(["query"] if loss == "lambdarank" else []), noise=pl.col("city").shuffle(0), base=pl.Series(offset)
    )
    group = {"group": "query"} if loss == "lambdarank" else {}
    with_offset = estimator_for(model, loss).fit(rows, "y", offset="base", **group)
    without = estimator_for(model, loss).fit(rows.drop("base"), "y", **group)
    assert with_offset.history_[-1]["train_loss"] < 0.8 * without.history_[-1]["train_loss"]
    raw = getattr(with_offset, "decision_function", with_offset.predict)
    link = {"poisson": np.log, "log_loss": lambda p: np.log(p / (1 - p))}.get(loss, np.array)
    np.testing.assert_allclose(link(raw(rows)) - link(raw(rows, offset=0 * offset)), offset, atol=1e-6)
    assert np.ptp(link(raw(rows, offset=0 * offset)), 0).max() < 1


def test_gibbs_sampling_takes_an_offset_in_a_regression():
    table = table_for("squared_error").with_columns(pl.col("base") * 100, y=pl.col("y") + 99 * pl.col("base"))
    estimator = fw.FMRegressor(2, solver="gibbs", max_epochs=40).fit(table, "y", offset="base")
    lower, upper = estimator.predict_interval(table).T
    assert (
        estimator.evaluate(table)["rmse"] < 1
        and np.mean((lower < table["y"].to_numpy()) & (table["y"].to_numpy() < upper)) > 0.85
    )


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
def test_a_quantile_covers_new_rows_even_where_the_fit_is_too_close(quantile):
    train, test = table_for("quantile", 1200), table_for("quantile", 6000, seed=1)
    estimator = estimator_for("fm", "quantile", quantile=quantile, n_factors=16, l2=0.001, max_epochs=40).fit(
        train, "y"
    )
    assert estimator.evaluate(test)["coverage"] == pytest.approx(quantile, abs=0.035)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_scattered_queries_are_held_out_and_visited_whole(is_streamed, monkeypatch):
    for name, value in {"RESIDENT_BYTES": 0, "BUFFER_BYTES": 20_000}.items() if is_streamed else ():
        monkeypatch.setattr(dataset, name, value)
    monkeypatch.setattr("fieldwise.tables.frames.BATCH_CELLS", 1000)
    settings = Settings(task="regression", loss="lambdarank", **QUICK | {"early_stopping": True})
    problem = Backend().read(Labelled.of(table_for("lambdarank"), "y", group="query"), None, settings, dataset.Store())
    chunks = list(problem.train.shuffled(np.random.default_rng(0)))
    visited = np.concatenate([chunk.groups[order] for chunk, order in chunks]).reshape(-1, 12)
    assert (len(chunks) > 1) == is_streamed and (visited == visited[:, :1]).all()
    assert problem.valid.n_rows == 900 - visited.size > 0 and not np.isin(problem.valid.whole.groups, visited).any()


def test_qid_in_libsvm_text_is_the_group(tmp_path):
    rng = np.random.default_rng(0)
    queries, x = rng.integers(40, size=600), rng.normal(size=600)
    levels = 5 * rng.normal(size=40)[queries]  # Across queries, the feature says next to nothing.
    lines = (
        f"{int(own > 1)} qid:{query} 1:{own + level}\n" for own, query, level in zip(x, queries, levels, strict=True)
    )
    (path := tmp_path / "rows.svm").write_text("".join(lines))
    estimator = fw.FMRegressor(**QUICK | {"n_factors": 0}, loss="lambdarank").fit(path)
    found = estimator.evaluate(path)
    assert found["ndcg"] == found["map"] == found["mrr"] == pytest.approx(1) and estimator.n_features_in_ == 1
    assert "ndcg" in fw.FMRegressor(**QUICK).fit(path).evaluate(path, group="qid")


def test_the_group_is_a_feature_only_if_declared():
    table = table_for("lambdarank").drop("query")
    assert "user" not in estimator_for("fm", "lambdarank").fit(table, "y", group="user").field_names_
    declared = estimator_for("fm", "lambdarank", columns={"user": fw.Categorical()})
    assert "user" in declared.fit(table, "y", group="user").field_names_


def biased_log(n_rows=12_000):
    """An old system showed ads at positions that have little to do with their appeal. Top positions get the clicks."""
    rng = np.random.default_rng(0)
    appeal, favour, ads = rng.normal(0, 0.6, 40), rng.uniform(0, 5, 40), rng.integers(40, size=n_rows)
    positions = np.clip(favour[ads] + rng.normal(0, 1.5, n_rows), 0, 5).round().astype(int)
    clicked = rng.random(n_rows) < 1 / (1 + np.exp(0.7 * positions - appeal[ads] - 0.5))
    return pl.DataFrame(
        {"ad": [f"a{ad}" for ad in ads], "position": positions, "page": rng.choice(["p", "q"], n_rows), "y": clicked}
    ), appeal


@pytest.mark.parametrize("model", ["fm", "ffm", "deepfm", "mlp"])
def test_a_column_for_training_alone_absorbs_position_bias(model, tmp_path):
    log, appeal = biased_log()
    ads = pl.DataFrame({"ad": [f"a{ad}" for ad in range(40)], "page": "p"})
    settings = {"max_epochs": 6} if "fm" in model[:3] else {"batch_size": 256}
    naive = estimator_for(model, "binary", **settings).fit(log.drop("position"), "y")
    debiased = estimator_for(model, "binary", columns={"position": fw.Categorical(training_only=True)}, **settings).fit(
        log, "y"
    )
    assert spearmanr(outputs(naive, ads), appeal)[0] < 0.75 < 0.9 < spearmanr(outputs(debiased, ads), appeal)[0]

    rows = log.drop("position")
    expected = outputs(debiased, rows)
    assert expected.mean() == pytest.approx(log["y"].mean(), abs=0.002)
    np.testing.assert_array_equal(outputs(debiased, log), expected)
    np.testing.assert_allclose(outputs(debiased, rows.row(0, named=True)), expected[:1], 1e-6)
    assert "position" not in debiased.explain(rows.head(2))["part"]
    debiased.save(tmp_path / "model.fw")
    updated = fw.load(tmp_path / "model.fw").partial_fit(log)
    assert spearmanr(outputs(updated, ads), appeal)[0] > 0.9
    if model in ("fm", "ffm"):
        is_position = np.char.startswith(updated.feature_names_, "position=")
        assert np.ptp(updated.coef_[is_position]) > 2 and not updated.factors_[is_position].any()
        session = exported(debiased, tmp_path)
        np.testing.assert_allclose(predictions(session, columns_for(session, rows)), expected, atol=1e-5)


def test_the_earlier_label_can_be_positive_and_scikit_learn_still_reads_it_right(cli):
    table = clicks().drop("score").with_columns(pl.col("clicked").replace_strict({1: "click", 0: "skip"}))
    table.write_csv("rows.csv")
    cli(
        "train",
        "rows.csv",
        "--target=clicked",
        "--positive=click",
        "--factors=2",
        "--learning-rate=0.1",
        "--l2=1",
        "-o",
        "m.fw",
    )
    estimator, X, y = fw.load("m.fw"), table.drop("clicked"), table["clicked"].to_numpy()
    assert list(estimator.classes_) == ["click", "skip"] and estimator.score(X, y) > 0.7
    assert get_scorer("roc_auc")(estimator, X, y) == pytest.approx(estimator.evaluate(table)["auc"])
    written = pl.read_csv(cli("predict", "m.fw", "rows.csv").out.encode())["prediction"]
    np.testing.assert_allclose(written, estimator.predict_proba(X)[:, 0])


def test_ratings_stay_on_their_scale_and_other_numbers_do_not(tmp_path):
    table = clicks()
    X, stars = table.drop("score", "clicked"), (3 + table["score"]).round().clip(1, 5)
    estimator = fw.FMRegressor(**QUICK).fit(X, stars)
    predicted, parts = estimator.predict(X), estimator.explain(X)
    assert (predicted.min(), predicted.max()) == (1, 5) and "<clipped>" in parts["part"]
    np.testing.assert_allclose(np.bincount(parts["row"], parts["contribution"]), predicted, atol=1e-5)
    session = exported(estimator, tmp_path)
    np.testing.assert_allclose(predictions(session, columns_for(session, X)), predicted, atol=1e-5)
    assert estimator.partial_fit(X, 2 * stars).predict(X).max() > 5

    x = np.linspace(0, 1, 200)
    line = fw.FMRegressor(**QUICK | {"n_factors": 0, "max_epochs": 30}).fit({"x": x}, 3 * x)
    assert line.predict({"x": 1.3}) > 3.5


def test_updates_and_metrics_keep_the_columns_named_at_fit():
    table = (
        clicks().drop("score").with_columns(shown=pl.int_range(pl.len()) % 9 + 1, importance=1 + 9 * pl.col("clicked"))
    )

    def first_fit():
        return fw.FMClassifier(**QUICK).fit(table, "clicked", "importance", trials="shown")

    expected = (
        first_fit().partial_fit(table, "clicked", sample_weight="importance", trials="shown").predict_proba(table)
    )
    np.testing.assert_array_equal(first_fit().partial_fit(table, "clicked").predict_proba(table), expected)
    with pytest.warns(fw.FieldwiseWarning, match="lacks the weight column of training, 'importance'"):
        first_fit().partial_fit(table.drop("importance"))
    with pytest.warns(fw.FieldwiseWarning, match="leave out the weights of training"):
        assert first_fit().evaluate(table, "clicked") == first_fit().evaluate(table, trials="shown")
    with pytest.warns(fw.FieldwiseWarning, match="keeps n_factors as in the first fit"):
        first_fit().set_params(n_factors=9).partial_fit(table)
    with warnings.catch_warnings(action="error"):
        first_fit().set_params(learning_rate=0.01).partial_fit(table).evaluate(table, sample_weight="importance")
