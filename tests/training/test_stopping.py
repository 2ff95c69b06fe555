import numpy as np
import polars as pl
import pytest
from losses_support import JOBS, estimator_for, outputs, table_for
from sklearn.metrics import mean_absolute_error, roc_auc_score
from support import clicks

import fieldwise as fw
from fieldwise.training.tuning import race

GIVEN = {"n_factors": 4, "learning_rate": 0.3, "l2": 0.001, "dropout": 0.0}  # It soon overfits.
TRAIN, VALID = (clicks(500, seed).drop("score") for seed in (0, 1))


def column(model, name):
    return [record[name] for record in model.history_]


@pytest.mark.parametrize(
    ("kind", "loss", "metric", "best"),
    [
        ("fm", "binary", "auc", max),
        ("ffm", "softmax", "macro_f1", max),
        ("fm", "squared_error", "mae", min),
        ("fm", "lambdarank", "ndcg@3", max),
        ("fm", "log_loss", "rmse", min),
        ("deepfm", "softmax", "top_k_accuracy@1", max),
    ],
)
def test_the_epoch_kept_is_the_best_by_what_evaluate_gives(kind, loss, metric, best):
    model, valid = estimator_for(kind, loss, early_stopping=True, eval_metric=metric), table_for(loss, 360, 1)
    model.fit(table_for(loss), "y", eval_set=valid, **JOBS[loss].roles)
    name, _, depth = metric.partition("@")
    values = column(model, f"valid_{metric}")
    assert values[model.best_params_["max_epochs"] - 1] == best(values)
    assert model.evaluate(valid, top=int(depth) if depth else None)[name] == pytest.approx(best(values), abs=1e-4)


def test_the_metric_and_the_loss_keep_different_epochs_of_the_same_run():
    by_loss, by_auc = (
        fw.FMClassifier(**GIVEN | {"learning_rate": 0.1}, eval_metric=metric, patience=30, max_epochs=30).fit(
            TRAIN, "clicked", eval_set=VALID
        )
        for metric in (None, "auc")
    )
    assert column(by_auc, "valid_loss") == column(by_loss, "valid_loss")
    assert by_auc.evaluate(VALID)["auc"] > by_loss.evaluate(VALID)["auc"]
    assert by_auc.evaluate(VALID)["logloss"] > by_loss.evaluate(VALID)["logloss"]


@pytest.mark.parametrize("patience", [1, 7])
def test_patience(patience):
    model = fw.FMClassifier(**GIVEN, patience=patience).fit(TRAIN, "clicked", eval_set=VALID)
    assert model.n_iter_ == model.best_params_["max_epochs"] + patience


@pytest.mark.parametrize(
    "function", [roc_auc_score, lambda y, p: -roc_auc_score(y, p), lambda y, p: ("mine", roc_auc_score(y, p), True)]
)
def test_a_function_steers_the_right_way_whichever_way_is_better(function):
    own, named = (
        fw.FMClassifier(**GIVEN, eval_metric=metric, max_epochs=12, patience=12).fit(TRAIN, "clicked", eval_set=VALID)
        for metric in (function, "auc")
    )
    np.testing.assert_array_equal(outputs(own, VALID), outputs(named, VALID))


def test_a_function_sees_the_targets_own_units_and_the_weights():
    rows = table_for("squared_error").with_columns(y=1000 + 50 * pl.col("y"), w=pl.col("price") - 2).drop("base")
    model = fw.FMRegressor(**GIVEN, eval_metric=mean_absolute_error).fit(rows[:600], "y", "w", eval_set=rows[600:])
    best = min(column(model, "valid_mean_absolute_error"))
    assert best == pytest.approx(model.evaluate(rows[600:], None, "w")["mae"], rel=1e-4)


@pytest.mark.parametrize(("metric", "options"), [("ndcg", {}), ("user_auc", {"user": "query"})])
def test_a_classifier_can_stop_on_its_order_within_groups(metric, options):
    train, valid = (rows.with_columns(query=pl.int_range(pl.len()) % 40) for rows in (TRAIN, VALID))
    model = fw.FMClassifier(**GIVEN, eval_metric=metric).fit(train, "clicked", eval_set=valid, group="query")
    assert model.evaluate(valid, **options)[metric] == pytest.approx(max(column(model, f"valid_{metric}")))
    with pytest.raises(fw.FieldwiseError, match="Give group"):
        model.fit(train, "clicked")


def test_the_search_goes_by_the_metric():
    def timid(y, predictions):
        return "spread", predictions.std(), False

    by_auc, flat = (
        fw.FMClassifier(effort="low", eval_metric=metric, max_epochs=4, early_stopping=False).fit(TRAIN, "clicked")
        for metric in ("auc", timid)
    )
    assert outputs(flat, VALID).std() < outputs(by_auc, VALID).std() / 3


def test_where_gibbs_wins_the_search_the_summary_has_both_the_loss_and_the_metric(monkeypatch):
    monkeypatch.setattr(race, "_WINNERS_LUCK", 10)
    by_auc, by_loss = (
        fw.FMClassifier(effort="low", eval_metric=metric).fit(TRAIN, "clicked") for metric in ("auc", None)
    )
    summary = by_auc._model.summary
    assert by_auc.best_params_["solver"] == "gibbs" and summary["metrics"]["auc"] > 0.7
    assert summary["loss"] == pytest.approx(by_loss._model.summary["loss"])


def test_a_ranker_is_validated_by_its_own_lists_metric(cli):
    train, valid = (rows[:200].filter(clicked=1).select("user", "item") for rows in (TRAIN, VALID))
    model = fw.FMRanker(
        2, user="user", item="item", solver="ials", l2=0.1, confidence=3, l2_exponent=0, eval_metric="recall@3"
    )
    model.fit(train, eval_set=valid, callbacks=[(records := []).append])
    assert records == model.history_
    assert 1 - column(model, "valid_loss")[-1] == pytest.approx(model.evaluate(valid, top=3)["recall"])
    model.save("ranker.fw")
    assert "recall@3" in cli("inspect", "ranker.fw").out


def test_an_undefined_metric_warns_and_leaves_stopping_to_the_loss():
    one_label = VALID.filter(clicked=1)[:100]
    with pytest.warns(fw.FieldwiseWarning, match="undefined"):
        model = fw.FMClassifier(**GIVEN, eval_metric="auc").fit(TRAIN, "clicked", eval_set=one_label)
    assert model.history_ == fw.FMClassifier(**GIVEN).fit(TRAIN, "clicked", eval_set=one_label).history_


@pytest.mark.parametrize(
    ("metric", "message"),
    [("rmse", "one of 'auc'"), ("auc@3", "A depth"), (["auc"], "one metric's name"), (lambda y, p: None, "Return a")],
)
def test_a_metric_that_will_not_do_is_refused(metric, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.FMClassifier(**GIVEN, eval_metric=metric).fit(TRAIN, "clicked")


@pytest.mark.parametrize("settings", [GIVEN, {"effort": "low"}])
def test_callbacks_get_the_history_and_change_nothing(settings):
    records = []
    watched = fw.FMClassifier(**settings).fit(
        TRAIN, "clicked", callbacks=[records.append, dict.clear, lambda _: "logged"]
    )
    assert records == watched.history_
    np.testing.assert_array_equal(
        outputs(watched, VALID), outputs(fw.FMClassifier(**settings).fit(TRAIN, "clicked"), VALID)
    )


@pytest.mark.parametrize("settings", [GIVEN, {"solver": "gibbs", "n_factors": 2, "eval_metric": "auc"}])
def test_a_callback_stops_the_fit(settings):
    model = fw.FMClassifier(**settings).fit(TRAIN, "clicked", eval_set=VALID, callbacks=[lambda at: at["epoch"] == 2])
    assert model.n_iter_ == 2 and model.evaluate(VALID)["auc"] > 0.6
