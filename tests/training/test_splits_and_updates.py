from contextlib import closing

import numpy as np
import polars as pl
import pytest
from support import QUICK, clicks, entries

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.training.backend import Backend
from fieldwise.training.data.dataset import Store
from fieldwise.training.settings import Settings


def split_targets(table, **settings):
    """The targets, as given, of the rows to train on and of those held out."""
    with closing(Store()) as store:
        problem = Backend().read(Labelled.of(table, "y"), None, Settings(task="regression", **settings), store)
        scaling = problem.scaling
        return [
            np.round(part.whole.targets * scaling.spread + scaling.center) for part in (problem.train, problem.valid)
        ]


def test_a_random_split_keeps_the_mix_of_targets():
    train, valid = split_targets(clicks(1000).with_columns(y=(np.arange(1000) < 50) * 1))
    assert (len(valid), valid.sum(), train.sum()) == (100, 5, 45)


def test_a_split_by_time_holds_out_the_latest_rows():
    days = np.random.default_rng(0).permutation(1000) // 10
    train, valid = split_targets(
        {"at": (np.datetime64("2024-01-01") + days).astype(str), "y": days}, validation_time="at"
    )
    assert train.max() < valid.min() and len(valid) == 100


def test_a_split_by_group_never_divides_one():
    groups = np.arange(1000) % 100
    train, valid = split_targets({"shop": [f"s{group}" for group in groups], "y": groups}, validation_group="shop")
    assert not set(train) & set(valid) and len(valid) == 100


@pytest.mark.parametrize("kind", [fw.FMRegressor, fw.FFMRegressor])
@pytest.mark.parametrize("solver", ["adagrad", "ftrl"])
def test_an_update_leaves_other_features_as_they_were(kind, solver):
    table = clicks(400).drop("clicked")
    model = kind(**QUICK, solver=solver, columns={"both": fw.Cross("user", "city")}).fit(table, "score")
    others = table.filter(pl.col("city") != "Oslo", pl.col("item") != "i0").with_columns(price=None)
    before, bias = model.predict(others), model.intercept_
    model.partial_fit(table.head(5).with_columns(user=pl.lit("new"), city=pl.lit("Oslo"), item=pl.lit("i0")), "score")
    np.testing.assert_allclose(model.predict(others) - model.intercept_, before - bias, atol=1e-6)
    assert np.abs(model.factors_[model.feature_names_.index("user=new")]).max() > 0
    assert "user=new × city=Oslo" in model.feature_names_


def test_updates_go_on_where_the_fit_ended():
    table = clicks(2000).drop("clicked")
    model = fw.FMRegressor(**QUICK)
    for _ in range(3):
        model.partial_fit(table, "score")
    expected = fw.FMRegressor(**QUICK).fit(table, "score").history_
    np.testing.assert_allclose(*([record["train_loss"] for record in h] for h in (model.history_, expected)), rtol=0.03)


def test_ids_long_unseen_are_dropped():
    def day(*users):
        return pl.DataFrame({"user": users, "item": ["a"] * len(users), "t": [1] * len(users), "y": [1.0, 2.0]})

    columns = {"pair": fw.Cross("user", "item"), "past": fw.History("user", "item", "t")}
    model = fw.FMRegressor(**QUICK, columns=columns).fit(day("old", "kept"), "y")
    assert "user=old" in model.partial_fit(day("kept", "new"), "y", forget_after=2).feature_names_
    model.partial_fit(day("kept", "new"), "y", forget_after=2)
    assert not any("old" in name for name in model.feature_names_)
    assert {"user=kept", "user=kept × item=a"} <= set(entries(model, day("kept", "old"))[0])


def test_a_failed_update_changes_nothing():
    table = clicks(100).drop("score")
    model = fw.FMClassifier(**QUICK).fit(table, "clicked")
    before = model.feature_names_, model.decision_function(table).tolist()
    with pytest.raises(fw.FieldwiseError, match="neither of the labels"):
        model.partial_fit(table.with_columns(user=pl.lit("new"), clicked=2), "clicked")
    assert (model.feature_names_, model.decision_function(table).tolist()) == before
