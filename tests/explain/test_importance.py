import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn
from losses_support import FEATURES, JOBS, fitted, table_for
from matplotlib.figure import Figure
from sklearn.feature_selection import RFE, SelectFromModel
from support import QUICK, clicks

import fieldwise as fw

TABLE = clicks(1500).drop("clicked").with_columns(noise=np.random.default_rng(1).integers(3, size=1500).astype(str))


@pytest.fixture(scope="module")
def model():
    return fw.FMRegressor(**QUICK | {"max_epochs": 15}).fit(TABLE, "score")


def test_importances_are_the_shares_of_the_mean_shapley_values():
    rows = TABLE[:200]  # so few that the model keeps them all
    model = fw.FFMRegressor(**QUICK, columns={"noise": fw.Ignore()}).fit(rows, "score")
    parts = model.explain(rows).pivot("part", index="row", values="contribution")
    sizes = np.array([parts[name].abs().mean() for name in FEATURES] + [0])
    assert model.feature_names_in_.tolist() == [*FEATURES, "noise"]
    np.testing.assert_allclose(model.feature_importances_, sizes / sizes.sum(), atol=1e-5)


@pytest.mark.parametrize(("kind", "loss"), [*(("fm", loss) for loss in JOBS), ("deepfm", "softmax")])
def test_a_column_of_noise_matters_least_under_every_loss(kind, loss):
    table = table_for(loss).with_columns(noise=np.random.default_rng(1).integers(2, size=900).astype(str))
    estimator = fitted(kind, loss, table)
    shares = dict(zip(estimator.feature_names_in_, estimator.feature_importances_, strict=True))
    assert list(shares) == [*FEATURES, "noise"] and sum(shares.values()) == pytest.approx(1)
    assert shares["noise"] < min(shares["city"], shares["price"]) / 2


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, scipy.sparse.csr_array])
@pytest.mark.parametrize("fields", [None, [0, 0, 0, 1, 1, 1]])
def test_selectors_find_the_telling_columns(form, fields):
    X = np.random.default_rng(0).normal(size=(400, 6)) * [1, 1, 0, 1, 1, 1]
    estimator, y = fw.FMClassifier(**QUICK, fields=fields), X[:, 1] + X[:, 4] > 0
    selectors = [SelectFromModel(estimator), *[RFE(estimator, n_features_to_select=2)] * (fields is None)]
    for selector in selectors:
        assert selector.fit(form(X), y).get_support(indices=True).tolist() == [1, 4]
        assert len(selector.estimator_.coef_) == len(selector.estimator_.feature_names_)


def test_a_selector_that_asks_for_coef_gets_it():
    X = scipy.sparse.csr_array(np.random.default_rng(0).normal(size=(200, 3)))
    selector = SelectFromModel(fw.FMRegressor(**QUICK), importance_getter="coef_").fit(X, X.toarray()[:, 1])
    assert selector.threshold_ == np.abs(selector.estimator_.coef_).mean()


def test_sparse_columns_too_rare_for_the_kept_rows_are_still_told_apart():
    X = scipy.sparse.random_array(
        (20_000, 600), density=0.003, random_state=np.random.default_rng(0), format="csr"
    ).sign()
    y = X[:, :20].sum(1)
    model = fw.FMRegressor(**QUICK).fit(X, y)
    assert len(np.setdiff1d(np.arange(20), model._model.background.features)) > 3
    assert sorted(np.argsort(-model.feature_importances_)[:20]) == list(range(20))


def test_side_tables_histories_and_crosses_count_for_the_columns_that_they_read():
    rng = np.random.default_rng(0)
    items = pl.DataFrame({"item": [f"i{i}" for i in range(15)], "size": rng.normal(size=15)})
    rows = TABLE.join(items, on="item").select("user", "item", "city", "noise", y=5 * pl.col("size"))
    columns = {
        "item": fw.Ignore(),
        "items": fw.SideTable(items, "item"),
        "past": fw.History("user", "city", mode="all"),
        "both": fw.Cross("city", "noise"),
    }
    assert fw.FMRegressor(**QUICK, columns=columns).fit(rows, "y").feature_importances_[1] > 0.7


def test_the_planted_pair_is_the_strongest_and_a_linear_model_has_none(model, cli):
    for pairs in model.strongest_pairs(top=3), model.strongest_pairs(TABLE, top=3):
        assert set(pairs.row(0)[:2]) == {"user", "item"} and pairs["strength"][0] > 3 * pairs["strength"][1]
    assert fw.FMRegressor(**QUICK | {"n_factors": 0}).fit(TABLE, "score").strongest_pairs().shape == (0, 3)
    model.save("model.fw")
    columns, pairs = cli("inspect", "model.fw", "--importance").out.split("\n\n")
    assert columns.splitlines()[-1].startswith("noise") and set(pairs.splitlines()[1].split()[:2]) == {"user", "item"}


def test_each_plot_draws_the_models_own_figures_on_the_axes_given(model):
    curve, bars, pairs, calibration, row = Figure().subplots(5)
    assert fw.plot_learning_curve(model, ax=curve) is curve
    assert curve.lines[0].get_ydata().tolist() == [record["train_loss"] for record in model.history_]
    widths = np.array([bar.get_width() for bar in fw.plot_importance(model, ax=bars).patches])
    np.testing.assert_allclose(widths / widths.sum(), sorted(model.feature_importances_, reverse=True))
    assert fw.plot_interactions(model, ax=pairs).collections[0].get_array().max() == model.strongest_pairs()[0, 2]
    predicted, observed = fw.plot_calibration(model, TABLE, ax=calibration).lines[0].get_data()
    assert (predicted.mean(), observed.mean()) == pytest.approx((model.predict(TABLE).mean(), TABLE["score"].mean()))
    last = fw.plot_explanation(model, TABLE, 7, top=2, ax=row).patches[-1]
    assert last.get_x() + last.get_width() == pytest.approx(model.predict(TABLE[7])[0], abs=1e-4)
    with pytest.raises(fw.FieldwiseError, match="no row 1,500"):
        fw.plot_explanation(model, TABLE, 1500, ax=row)


def test_one_class_of_several_can_be_plotted():
    estimator, rows = fitted("fm", "softmax"), table_for("softmax")
    scores = estimator.decision_function(rows[0])[0]
    for label, score in (None, scores.max()), ("mid", scores[1]):
        ax = fw.plot_explanation(estimator, rows, label=label, ax=Figure().subplots())
        assert ax.lines[0].get_xdata()[1] == pytest.approx(score, abs=1e-4)


def test_names_stay_text_in_plots_and_notebooks():
    name = r"<b>$\x$"
    model = fw.FMRegressor(**QUICK).fit(TABLE[:100].rename({"city": name}), "score")
    for plot in fw.plot_importance, fw.plot_interactions:
        plot(model, ax=Figure().subplots()).figure.draw_without_rendering()
    html = model._repr_mimebundle_()["text/html"]
    assert html == model._repr_html_() and "<b>" not in html
    assert all(text in html for text in ("&lt;b&gt;", "categorical", "n_factors=4", "for a constant"))
    assert "FMRegressor" in fw.FMRegressor()._repr_html_()
    with sklearn.config_context(display="text"):
        assert list(model._repr_mimebundle_()) == ["text/plain"]
