import sys
from json import loads
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import scipy.sparse
import scipy.stats
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score, root_mean_squared_error
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.evaluation.comparison import compare as comparison
from fieldwise.evaluation.comparison.search import search
from fieldwise.evaluation.confidence import Estimate, estimates
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.objectives import Binary, SquaredError
from fieldwise.training.settings import Settings
from fieldwise.training.solvers.sgd import solver as gradient

CONFIG = "n_factors = 4\nlearning_rate = 0.1\nl2 = 0.01\nmax_epochs = 3\nearly_stopping = false\n"


@pytest.fixture
def seen(monkeypatch):
    """For each fit and each measurement, the "id" of the rows that it was given."""
    calls, fit, outcomes_of = [], comparison.fit, Outcomes.of

    def ids(data):
        return {value for batch in data.batches(["id"]) for value in batch.columns["id"]} if data else set()

    def recording_fit(data, settings, valid, *rest):
        calls.append(("fit", ids(data) | ids(valid)))
        return fit(data, settings, valid, *rest)

    def recording_outcomes(model, data, *rest):
        calls.append(("measure", ids(data)))
        return outcomes_of(model, data, *rest)

    monkeypatch.setattr(comparison, "fit", recording_fit)
    monkeypatch.setattr(Outcomes, "of", recording_outcomes)
    return calls


def with_ids(n_rows):
    return clicks(n_rows).drop("score").with_row_index("id")


def test_all_six_are_ranked_and_the_best_gives_its_figures():
    pytest.importorskip("torch")
    train, test = (clicks(n, seed).drop("score") for n, seed in ((1500, 0), (400, 1)))
    result = fw.compare(train, "clicked", test_set=test, **QUICK, hidden_units=[8], batch_size=256)
    table, best = result.table, result.table.row(0, named=True)
    assert set(table["model"]) == {"linear", "poly2", "fm", "ffm", "widedeep", "deepfm"}
    assert table["logloss"].is_sorted() and table["skipped"].is_null().all() and table["logloss"].is_unique().all()
    chances = result.best.predict_proba(test)[:, 1]
    assert best["logloss"] == pytest.approx(log_loss(test["clicked"], chances))
    assert best["auc"] == pytest.approx(roc_auc_score(test["clicked"], chances))
    np.testing.assert_allclose(table["gap"], table["logloss"] - best["logloss"])
    losses = dict(table.select("model", "logloss").iter_rows())
    assert max(losses["poly2"], losses["fm"], losses["ffm"]) < losses["linear"]


def test_regression_with_weights_and_values_beside_the_rows(tmp_path):
    table, weights = clicks(300), np.arange(100) % 3
    X, y = table.drop("score", "clicked").to_pandas(), table["score"].to_numpy()
    result = fw.compare(X[:200], y[:200], test_set=(X[200:], y[200:], weights), models=["poly2"], **QUICK)
    line, predictions = result.table.row(0, named=True), result.best.predict(X[200:])
    assert line["rmse"] == pytest.approx(root_mean_squared_error(y[200:], predictions, sample_weight=weights))
    assert line["mae"] == pytest.approx(mean_absolute_error(y[200:], predictions, sample_weight=weights))
    assert len(result.best.field_names_) == 4 + 6
    result.best.save(tmp_path / "best.fw")
    assert line["bytes"] == (tmp_path / "best.fw").stat().st_size


def test_no_fit_or_trial_sees_the_rows_that_all_are_measured_on(seen):
    given = QUICK | {"l2": "auto", "learning_rate": 0.1, "columns": {"id": fw.Ignore()}}
    fw.compare(with_ids(200), "clicked", models=["linear", "fm"], tune=2, **given)
    *contest, (_, last_measured), (_, refit) = seen
    assert len(last_measured) == 40 and refit == set(range(200))
    assert [ids for _, ids in contest if ids & last_measured] == [last_measured]
    assert sum(kind == "fit" for kind, _ in contest) >= 2 * (1 + 3)


@pytest.mark.parametrize("rule", [{}, {"validation_time": "id"}, {"validation_group": "user"}])
def test_the_split_follows_the_rule(seen, rule):
    table = with_ids(300)
    fw.compare(table, "clicked", models="linear", **QUICK, **rule, columns={"id": fw.Ignore()})
    train, test = (table.filter(pl.col("id").is_in(ids)) for _, ids in seen[:2])
    assert len(train) + len(test) == 300 and 30 < len(test) <= 60
    if "validation_time" in rule:
        assert train["id"].max() < test["id"].min()
    elif rule:
        assert not set(train["user"]) & set(test["user"])
    else:
        assert abs(test["clicked"].sum() - table["clicked"].sum() / 5) <= 1


def test_held_out_negatives_stand_for_those_that_were_not_kept():
    X, y = pl.DataFrame({"same": ["a"] * 1000}), np.arange(1000) < 100
    line = fw.compare(X, y, models="linear", negative_sampling_rate=0.1, **QUICK).table.row(0, named=True)
    assert line["logloss"] == pytest.approx(scipy.stats.entropy([100, 9000]), rel=0.01)


def test_a_seed_repeats_a_tuned_comparison():
    given = {"models": "fm", "tune": 3, "n_factors": 2, "l2": 0.01, "max_epochs": 2, "learning_rate": 0.1}
    first, again, other = (
        fw.compare(clicks(200).drop("clicked"), "score", **given, random_state=seed, n_jobs=n_jobs).table.drop(
            "seconds"
        )
        for seed, n_jobs in ((0, 1), (0, 2), (1, 1))
    )
    assert first.equals(again) and not first.equals(other)


def test_the_search_finds_a_planted_optimum_and_leaves_given_settings():
    model = fw.FMRegressor(**QUICK).fit(clicks(60), "score")._model
    given, tried = Settings(n_factors=4, learning_rate=0.1, linear_l2=1.0, dropout=0.0), []
    model.chosen["linear_l2"] = 1.0

    def loss_of(settings, noise=0):
        tried.append(settings)
        if settings.l2 < 0.002:
            raise fw.FieldwiseError("Training diverged.")
        return Estimate(np.log(settings.l2 / 0.08) ** 2, noise * np.log(settings.l2) * np.array([1, -1] * 5))

    assert search(model, given, 15, loss_of).l2 == pytest.approx(0.08, rel=0.3)
    assert len(tried) == 16 and {(own.n_factors, own.learning_rate, own.dropout) for own in tried} == {(4, 0.1, 0)}
    assert search(model, given, 15, lambda settings: loss_of(settings, noise=10)) is None


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_intervals_cover_the_truth_95_times_in_100(task):
    rng, objective = np.random.default_rng(0), SquaredError() if task == "regression" else Binary()

    def drawn(n_rows):
        chances = rng.beta(2, 4, n_rows)
        targets = chances + rng.normal(size=n_rows) if task == "regression" else 1.0 * (rng.random(n_rows) < chances)
        weights, noisy = rng.uniform(0.2, 2, n_rows), np.clip(chances + rng.normal(0, 0.1, n_rows), 0.05, 0.95)
        good, bad = (
            list(estimates(Outcomes(p.round(2) + 1e-3, targets, weights, {}), objective).values())
            for p in (chances, noisy)
        )
        return [*good, bad[0] - good[0]]

    truths = [estimate.value for estimate in drawn(400_000)]
    covered = [
        [abs(e.value - truth) < e.margin() for e, truth in zip(drawn(400), truths, strict=True)] for _ in range(1500)
    ]
    np.testing.assert_allclose(np.mean(covered, 0), 0.95, atol=0.02)


def test_copies_of_a_row_in_one_group_do_not_narrow_an_interval():
    errors = np.random.default_rng(0).normal(size=30)
    once, tenfold = (
        estimates(Outcomes(np.tile(errors, n), np.zeros(30 * n), np.ones(30 * n), {}), SquaredError())["mae"]
        for n in (1, 10)
    )
    low, high = scipy.stats.ttest_1samp(np.abs(errors), 0).confidence_interval()
    assert once.margin() == pytest.approx((high - low) / 2) == tenfold.margin(np.tile(np.arange(30), 10))


def test_models_that_cannot_be_trained_are_skipped_with_their_reason(monkeypatch):
    def little_memory(n_bytes, what, remedy, require=gradient.require_memory):
        require(n_bytes * 10**9 if "12 factors" in what else 0, what, remedy)

    monkeypatch.setattr(gradient, "require_memory", little_memory)
    for name in [name for name in sys.modules if name.startswith("fieldwise.training.solvers.deep.solver")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    X = scipy.sparse.random_array((100, 6), density=0.5, random_state=np.random.default_rng(0))
    table = fw.compare(X, np.arange(100) % 2, fields=list("aabbcc"), **QUICK).table
    reasons = dict(table.select("model", "skipped").iter_rows())
    assert table["skipped"].is_null().to_list() == [True] * 2 + [False] * 4
    assert "bytes" in reasons["ffm"] and "sparse rows" in reasons["poly2"]
    assert "fieldwise[deep]" in reasons["deepfm"] and "fieldwise[deep]" in reasons["widedeep"]


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (clicks(30), {}, "at least 50 rows"),
        (clicks(0), {}, "no rows"),
        (clicks(60), {"models": ["fm", "forest"]}, "must be one of"),
        (clicks(60), {"tune": -1}, "tune must"),
        (clicks(60), {"task": "ranking"}, "does without ranking"),
        (clicks(60), {"columns": {"city": "numeric"}}, "is not a number"),
        (clicks(60), {"test_set": clicks(9).drop("city")}, "no column 'city'"),
    ],
)
def test_bad_input_stops_the_comparison(rows, arguments, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.compare(rows, "clicked", **QUICK | arguments)


def test_the_command_prints_a_table_and_saves_the_best(cli, monkeypatch):
    clicks(400).drop("score").write_csv("rows.csv")
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("\n", "\n,,,,\n", 1))  # as a spreadsheet leaves it
    clicks(100, seed=1).write_csv("test.csv")
    Path("quick.toml").write_text(CONFIG)
    command = "compare", "rows.csv", "--target", "clicked", "--config", "quick.toml", "--models", "linear", "fm"
    lines = cli(*command, "-o", "best.fw").out.splitlines()
    assert lines[0].split()[:3] == ["model", "logloss", "auc"] and "best" in lines[1] and lines[2].count("±") == 3
    assert fw.load("best.fw")._model.summary["n_rows"] == 400
    best = loads(cli(*command, "--test", "test.csv", "--json", "-o", "best.fw").out)[0]
    assert best["logloss"] == pytest.approx(loads(cli("evaluate", "best.fw", "test.csv", "--json").out)["logloss"])
    assert "also an input" in cli(*command, "--test", "test.csv", "-o", "test.csv", status=2).err
    monkeypatch.setitem(sys.modules, "optuna", None)
    monkeypatch.delitem(sys.modules, "fieldwise.evaluation.comparison.search")
    failed = cli(*command, "--tune", 5, status=2)
    assert "fieldwise[tune]" in failed.err and "logloss" not in failed.err
