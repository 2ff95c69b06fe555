import json

import numpy as np
import polars as pl
import pytest
import scipy.stats
from losses_support import JOBS, fitted, outputs, table_for
from scipy.special import expit, softmax
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.evaluation.confidence import all_estimates
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.objectives import Binary, Softmax, SquaredError
from fieldwise.release.diff import metrics_in

ROWS = clicks(1000, seed=1).drop("score")


@pytest.fixture(scope="module")
def pair():
    rows = clicks(3000).drop("score")
    return [
        fw.FMClassifier(**QUICK | {"n_factors": k, "max_epochs": 12, "l2": 0.1, "dropout": 0}).fit(rows, "clicked")
        for k in (0, 4)
    ]


@pytest.mark.parametrize("loss", JOBS)
def test_both_sides_are_what_evaluate_gives(loss):
    old, new = fitted("linear", loss, max_epochs=1), fitted("fm", loss)
    rows, weights = table_for(loss, 600, seed=1), np.random.default_rng(0).integers(3, size=600)
    result = fw.diff(old, new, rows, None, weights, user="user", by="city", keep="item")
    for side, model in ("old", old), ("new", new):
        expected = model.evaluate(rows, None, weights, user="user", by="city")
        for found, own in (result, expected), (result["slices"]["Lima"], expected.pop("slices")["Lima"]):
            assert set(metrics_in(found)) == own.keys() - {"rows", "top", "queries"}
            assert {name: found[name][side] for name in metrics_in(found)} == pytest.approx(
                {name: own[name] for name in metrics_in(found)}
            )
    assert result["metric"] == JOBS[loss].metric and json.loads(json.dumps(result, allow_nan=False))
    gaps = np.abs(outputs(new, rows) - outputs(old, rows)).reshape(600, -1).max(1) * (weights > 0)
    assert [line["row"] for line in result["moved"]] == np.argsort(-gaps, kind="stable")[:10].tolist()
    assert result["moved"][0]["columns"]["item"] == rows["item"][int(gaps.argmax())]


def test_the_interval_of_a_mean_is_the_paired_t_tests(pair):
    old, new = (-np.log(model.predict_proba(ROWS)[np.arange(len(ROWS)), ROWS["clicked"]]) for model in pair)
    found = fw.diff(*pair, ROWS)["logloss"]
    assert (found["low"], found["high"]) == pytest.approx(scipy.stats.ttest_rel(new, old).confidence_interval())


def simulated(objective, n_users, rng):
    """Two models' outcomes for users with 8 rows each, who share an effect and an error of each model."""
    shape, users = (8 * n_users, objective.n_outputs), np.arange(n_users).repeat(8)
    true, *errors = (0.3 * rng.normal(size=shape) + 2 * rng.normal(size=(n_users, shape[1]))[users] for _ in range(3))
    link = {"binary": lambda raw: expit(raw[:, 0]), "softmax": lambda raw: softmax(raw, 1)}
    link = link.get(objective.name, lambda raw: raw[:, 0])
    targets = {
        "binary": 1.0 * (true[:, 0] + rng.logistic(size=shape[0]) > 0),
        "softmax": 1.0 * (true + rng.gumbel(size=shape)).argmax(1),
    }.get(objective.name, true[:, 0] + rng.normal(size=shape[0]))
    weights = rng.uniform(0.5, 1.5, shape[0])
    old, new = (
        all_estimates(Outcomes(link(true + size * error), targets, weights, {}), objective, users)
        for size, error in zip((0.8, 0.5), errors, strict=True)
    )
    return {name: new[name] - old[name] for name in new}, users


@pytest.mark.parametrize("objective", [Binary(), SquaredError(), Softmax(3)], ids=lambda objective: objective.name)
def test_intervals_cover_the_true_difference_only_when_clustered(objective):
    rng = np.random.default_rng(0)
    runs, (truth, _) = [simulated(objective, 120, rng) for _ in range(250)], simulated(objective, 20_000, rng)

    def coverage(name, is_clustered):
        errors = [
            (abs(run[name].value - truth[name].value), run[name].margin(users if is_clustered else None))
            for run, users in runs
        ]
        return np.mean([error <= margin for error, margin in errors])

    for name in truth.keys() - {"calibration_error"}:  # That one is biased in a small sample.
        assert 0.91 <= coverage(name, True) <= 0.985, name
    assert coverage(objective.loss_metric, False) < 0.91


def test_the_command_fails_only_for_a_model_that_is_clearly_worse(pair, cli):
    for name, model in zip(("linear.fw", "fm.fw"), pair, strict=True):
        model.save(name)
    ROWS.write_csv("rows.csv")
    assert (
        "is better by logloss" in cli("diff", "linear.fw", "fm.fw", "rows.csv", "--fail-if-worse", "--by", "city").out
    )
    assert "no difference" in cli("diff", "fm.fw", "fm.fw", "rows.csv", "--fail-if-worse").out
    assert "is worse by auc" in cli("diff", "fm.fw", "linear.fw", "rows.csv", "--metric", "auc").out
    out = cli("diff", "fm.fw", "linear.fw", "rows.csv", "--fail-if-worse", "--json", status=1).out
    assert json.loads(out) == fw.diff("fm.fw", "linear.fw", ROWS)
    assert "metric must be one of" in cli("diff", "fm.fw", "fm.fw", "rows.csv", "--metric", "rmse", status=2).err


def test_models_of_different_losses_share_some_metrics_and_of_different_labels_none(pair):
    rows = table_for("poisson")
    result = fw.diff(fw.FMRegressor(**QUICK).fit(rows, "y"), fitted("fm", "poisson"), rows, exposure="years")
    assert metrics_in(result) == ["rmse", "mae"]
    other = fw.FMClassifier(**QUICK).fit(ROWS.with_columns(pl.col("clicked") + 1), "clicked")
    with pytest.raises(fw.FieldwiseError, match="same labels"):
        fw.diff(pair[0], other, ROWS)


def test_rankers_are_compared_on_the_same_users_lists():
    train, later = (clicks(300, seed).filter(clicked=1).select("user", "item") for seed in (0, 1))
    old, new = (
        fw.FMRanker(k, user="user", item="item", max_epochs=3, l2=0.1, solver="ials").fit(train) for k in (1, 4)
    )
    result = fw.diff(old, new, later, top=3)
    for side, model in ("old", old), ("new", new):
        expected = model.evaluate(later, top=3)
        assert [result[name][side] for name in ("ndcg", "recall", "mrr")] == pytest.approx(
            [expected[name] for name in ("ndcg", "recall", "mrr")]
        )
    assert result["ndcg"]["low"] < result["ndcg"]["difference"] < result["ndcg"]["high"]
    with pytest.raises(fw.FieldwiseError, match="new to both"):
        fw.diff(old, new, train)
