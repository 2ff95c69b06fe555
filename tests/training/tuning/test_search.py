import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from support import clicks, task_for

import fieldwise as fw
from fieldwise.training.backend import Backend
from fieldwise.training.tuning import column_kinds, effort, race, trials

X, Y = task_for(fw.FMClassifier(), 1500)
NEW_X, NEW_Y = task_for(fw.FMClassifier(), 5000, seed=1)


def loss(model, X=NEW_X, y=NEW_Y):
    return log_loss(y, model.predict_proba(X))


@pytest.fixture(scope="module", params=[fw.FMClassifier, fw.FFMClassifier])
def default(request):
    return request.param(effort="low", n_jobs=2).fit(X, Y)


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
    ours = fw.FMClassifier(effort="low").fit(table[:2000], y[:2000])
    assert loss(ours, table[2000:], y[2000:]) < 1.005 * loss(tuned, one_hot[2000:], y[2000:])


def test_the_stored_choices_repeat_the_fit_without_a_search(default, monkeypatch):
    for module in race, trials, column_kinds:
        monkeypatch.delattr(module, "trial")
    again = type(default)(**default.best_params_, columns=default.columns_).fit(X, Y)
    np.testing.assert_array_equal(again.factors_, default.factors_)


def test_the_search_does_not_depend_on_threads(default):
    np.testing.assert_array_equal(type(default)(effort="low", n_jobs=1).fit(X, Y).factors_, default.factors_)


def test_what_is_given_is_used_as_given():
    chosen = fw.FMClassifier(3, effort="low", l2=0.123, dropout=0.2).fit(X, Y).best_params_
    assert [chosen[name] for name in ("n_factors", "l2", "linear_l2", "dropout", "solver")] == [
        3,
        0.123,
        0.123,
        0.2,
        "adagrad",
    ]


def test_choosing_gibbs_takes_no_method_away(monkeypatch, tmp_path):
    monkeypatch.setattr(race, "_WINNERS_LUCK", 1000)
    model = fw.FMClassifier(effort="low", user="user", item="item").fit(X, Y)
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
    assert fw.FMRegressor(0, effort="low").fit(table, "y").columns_["amount"] == kind


def test_a_given_number_of_factors_is_that_of_the_model_where_gibbs_would_win(monkeypatch):
    monkeypatch.setattr(race, "_WINNERS_LUCK", 1000)
    assert fw.FMClassifier(8, effort="low").fit(X, Y).factors_.shape[1] == 8


def test_a_linear_signal_in_many_numbers_gets_the_linear_model():
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(5000, 60))
    y = rng.random(5000) < 1 / (1 + np.exp(-numbers @ rng.normal(0, 0.4, 60)))
    ours, theirs = (
        model.fit(numbers[:2000], y[:2000]) for model in (fw.FMClassifier(effort="low"), LogisticRegression(C=0.2))
    )
    assert loss(ours, numbers[2000:], y[2000:]) < 1.015 * loss(theirs, numbers[2000:], y[2000:])


def test_noise_gets_a_model_that_is_as_good_as_a_constant():
    y = np.random.default_rng(0).random(len(Y)) < 0.3
    assert fw.FFMClassifier(effort="low").fit(X, y).predict_proba(NEW_X)[:, 1].std() < 0.03


@pytest.fixture
def trial_rows(monkeypatch):
    """The rows of each epoch of each trial."""
    epochs, trial = [], trials.trial

    def counted(folds, *arguments):
        result = trial(folds, *arguments)
        epochs.extend([sum(fold.train.n_rows for fold in folds)] * len(result.losses))
        return result

    monkeypatch.setattr(trials, "trial", counted)
    return epochs


def test_more_effort_is_more_work(trial_rows):
    work = []
    for level in "low", "normal":
        fw.FMClassifier(4, dropout=0, effort=level).fit(X, Y)
        work.append(sum(trial_rows))
        trial_rows.clear()
    assert work[0] < work[1]


def test_a_large_table_is_searched_on_a_sample_and_checked_on_all_rows(trial_rows, monkeypatch):
    monkeypatch.setattr(effort, "_WORK", 1)
    rng, n_rows = np.random.default_rng(0), 60_000
    users, items = rng.integers(300, size=(2, n_rows))
    y = (rng.normal(size=(300, 3))[users] * rng.normal(size=(300, 3))[items]).sum(1) + rng.normal(size=n_rows)
    table = {"user": users.astype(str), "item": items.astype(str)}
    columns = dict.fromkeys(table, fw.Categorical())
    model = fw.FMRegressor(solver="adagrad", columns=columns).fit(table, y)
    assert max(trial_rows) < n_rows / 5 and sum(trial_rows) < 12 * n_rows
    assert min(record["valid_loss"] for record in model.history_) < 1.2, "the sample is too sparse to show the vectors"
    again = fw.FMRegressor(**model.best_params_, columns=columns).fit(table, y)
    np.testing.assert_array_equal(again.factors_, model.factors_)


def test_a_deep_model_compares_a_few_penalties(monkeypatch):
    tried, solver = [], Backend.solver
    monkeypatch.setattr(Backend, "solver", lambda *given: tried.append(given[2].l2) or solver(*given))
    rows = task_for(fw.FMClassifier(), 5200)
    model = fw.DeepFMClassifier(hidden_units=[4], batch_size=1024, learning_rate=0.01, n_jobs=1).fit(*rows)
    assert len(set(tried)) > 1 and model.best_params_["l2"] == tried[-1]


def test_a_deep_model_can_start_from_a_default_fm_that_turned_out_linear():
    linear = fw.FMClassifier(0, learning_rate=0.1, l2=1).fit(X, Y)
    deep = fw.DeepFMClassifier(init=linear, hidden_units=[4], learning_rate=1e-9, max_epochs=1, early_stopping=False)
    assert loss(deep.fit(X, Y)) == pytest.approx(loss(linear), rel=0.02)
