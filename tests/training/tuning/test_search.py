import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from support import clicks, task_for

import fieldwise as fw
from fieldwise.training.tuning import column_kinds, search

X, Y = task_for(fw.FMClassifier(), 1500)
NEW_X, NEW_Y = task_for(fw.FMClassifier(), 5000, seed=1)


def loss(model, X=NEW_X, y=NEW_Y):
    return log_loss(y, model.predict_proba(X))


@pytest.fixture(scope="module", params=[fw.FMClassifier, fw.FFMClassifier])
def default(request):
    return request.param(n_jobs=2).fit(X, Y)


def test_defaults_find_planted_interactions_and_are_calibrated(default):
    assert loss(default) < 0.975 * loss(fw.FMClassifier(0).fit(X, Y))
    chances = default.predict_proba(NEW_X)[:, 1]
    for part in chances < 0.25, chances > 0.75:
        assert chances[part].mean() == pytest.approx(NEW_Y[part].mean(), abs=0.06)


def test_defaults_do_not_invent_interactions():
    rng = np.random.default_rng(0)
    ids = rng.integers(12, size=(12_000, 6))
    y = rng.random(12_000) < 1 / (1 + np.exp(-rng.normal(0, 0.5, (6, 12))[np.arange(6), ids].sum(1)))
    table = pl.DataFrame(np.char.add("v", ids.astype(str)))
    one_hot = table.to_dummies().to_numpy()
    tuned = GridSearchCV(LogisticRegression(), {"C": np.logspace(-2, 1, 7)}, scoring="neg_log_loss").fit(
        one_hot[:2000], y[:2000]
    )
    ours = fw.FMClassifier().fit(table[:2000], y[:2000])
    assert loss(ours, table[2000:], y[2000:]) < 1.005 * loss(tuned, one_hot[2000:], y[2000:])


def test_the_stored_choices_repeat_the_fit_without_a_search(default, monkeypatch):
    for module in search, column_kinds:
        monkeypatch.delattr(module, "trial")
    again = type(default)(**default.best_params_, columns=default.columns_).fit(X, Y)
    np.testing.assert_array_equal(again.factors_, default.factors_)


def test_the_search_does_not_depend_on_threads(default):
    np.testing.assert_array_equal(type(default)(n_jobs=1).fit(X, Y).factors_, default.factors_)


def test_what_is_given_is_used_as_given():
    chosen = fw.FMClassifier(3, l2=0.123, dropout=0.2).fit(X, Y).best_params_
    assert [chosen[name] for name in ("n_factors", "l2", "linear_l2", "dropout", "solver")] == [
        3,
        0.123,
        0.123,
        0.2,
        "adagrad",
    ]


def test_choosing_gibbs_takes_no_method_away(monkeypatch, tmp_path):
    race = search._if_better
    monkeypatch.setattr(search, "_if_better", lambda folds, given, challenge, _: race(folds, given, challenge, np.inf))
    model = fw.FMClassifier(user="user", item="item").fit(X, Y)
    assert model.best_params_["solver"] == "gibbs"
    assert len(model.explain(NEW_X.head(2))) and len(model.recommend(["new"], context={"city": "Oslo", "price": 9}))
    model.export(tmp_path / "model.onnx")
    before = loss(model, NEW_X[2500:], NEW_Y[2500:])
    assert loss(model.partial_fit(NEW_X[:2500], NEW_Y[:2500]), NEW_X[2500:], NEW_Y[2500:]) < before


@pytest.mark.parametrize(
    ("effect", "kind"),
    [(lambda x: np.sin(3 * np.log(x)), fw.Binned()), (np.log1p, fw.Numeric(log=True))],
    ids=["wavy", "logarithmic"],
)
def test_numbers_get_the_treatment_that_fits(effect, kind):
    rng = np.random.default_rng(0)
    amounts = rng.lognormal(3, 1, 3000)
    table = clicks(3000).select("city", amount=amounts, y=effect(amounts) + rng.normal(0, 0.3, 3000))
    assert fw.FMRegressor(0).fit(table, "y").columns_["amount"] == kind


def test_a_large_table_is_searched_on_a_sample_within_its_budget(monkeypatch):
    epochs, trial = [], search.trial

    def counted(folds, *arguments):
        result = trial(folds, *arguments)
        epochs.extend([folds[0].train.n_rows] * len(result.losses))
        return result

    monkeypatch.setattr(search, "trial", counted)
    monkeypatch.setattr(search, "_WORK", 1)
    fw.FMClassifier().fit(*task_for(fw.FMClassifier(), 70_000))
    assert max(epochs) < 7000 and sum(epochs) < 8 * 70_000
