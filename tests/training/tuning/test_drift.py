"""Default fits on logs whose future is unlike their past."""

import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fieldwise as fw

pytestmark = pytest.mark.filterwarnings("ignore:The rows:fieldwise.FieldwiseWarning")


def news(n_rows=12_000):
    """Sessions and articles explain the most, and never come back. Only the section's effect lasts."""
    rng, row = np.random.default_rng(0), np.arange(n_rows)
    session, article, section = row // 8, row // 40 + rng.integers(10, size=n_rows), rng.integers(6, size=n_rows)
    score = rng.normal(size=n_rows)[session] + rng.normal(size=n_rows)[article] + section / 3 - 2
    ids = {"visit": session, "article": article, "section": section}
    return pl.DataFrame(
        {name: np.char.add("v", own.astype(str)) for name, own in ids.items()}
        | {"at": (np.datetime64("2024-01-01T00:00:00") + (300 * row).astype("timedelta64[s]")).astype(str)}
        | {"y": rng.random(n_rows) < 1 / (1 + np.exp(-score))}
    )


PAST, FUTURE = news()[:8000], news()[8000:]


@pytest.fixture(scope="module")
def model():
    with pytest.warns(fw.FieldwiseWarning, match="in order of 'at'.*validation=\"random\""):
        return fw.FMClassifier(effort="low").fit(PAST, "y")


def test_what_does_not_recur_is_left_out_and_later_rows_beat_a_constant(model):
    assert model.best_params_["validation_time"] == "at"
    assert "section" in model.field_names_ and not {"visit", "article", "at.elapsed"} & set(model.field_names_)
    at_random = fw.FMClassifier(validation="random", effort="low").fit(PAST, "y")
    assert {"visit", "article"} <= set(at_random.field_names_)
    assert model.evaluate(FUTURE)["normalized_entropy"] < 1


def test_the_choices_repeat_the_fit(model):
    again = fw.FMClassifier(**model.best_params_, columns=model.columns_).fit(PAST, "y")
    np.testing.assert_array_equal(again.predict_proba(FUTURE), model.predict_proba(FUTURE))


def test_a_declared_column_stays():
    model = fw.FMClassifier(columns={"article": fw.Categorical()}, effort="low").fit(PAST, "y")
    assert "article" in model.field_names_ and "visit" not in model.field_names_


def test_later_validation_rows_show_the_same_of_shuffled_training_rows():
    model = fw.FFMClassifier(effort="low").fit(PAST.sample(fraction=1, shuffle=True, seed=0), "y", eval_set=FUTURE)
    assert not {"visit", "article"} & set(model.field_names_)


def drifting_shops(drift):
    rng, day = np.random.default_rng(1), np.repeat(np.arange(100), 60)
    shop, effects = rng.integers(20, size=6000), rng.normal(size=20) + np.cumsum(rng.normal(0, drift, (100, 20)), 0)
    return pl.DataFrame({"day": day, "shop": shop, "y": effects[day, shop] + rng.normal(size=6000)})


SHOPS = {"day": fw.Ignore(), "shop": fw.Categorical()}


def test_recent_rows_weigh_more_only_where_effects_drift():
    rows = drifting_shops(0.3)
    model = fw.FMRegressor(0, effort="low", columns=SHOPS).fit(rows[:5400], "y")
    evenly = fw.FMRegressor(0, effort="low", columns=SHOPS, recency=0).fit(rows[:5400], "y")
    assert model.evaluate(rows[5400:])["rmse"] < 0.9 * evenly.evaluate(rows[5400:])["rmse"]
    again = fw.FMRegressor(**model.best_params_, columns=model.columns_).fit(rows[:5400], "y")
    np.testing.assert_array_equal(again.coef_, model.coef_)
    assert "recency" not in fw.FMRegressor(0, effort="low", columns=SHOPS).fit(drifting_shops(0), "y").best_params_


def test_recency_is_a_weight_that_halves_with_age():
    rows, given = drifting_shops(0.3), {"learning_rate": 0.1, "l2": 1.0, "max_epochs": 3, "early_stopping": False}
    weights = 0.5 ** (3 * np.arange(6000)[::-1] / 6000)
    by_hand = fw.FMRegressor(0, **given, columns=SHOPS, validation="last").fit(rows, "y", weights)
    model = fw.FMRegressor(0, **given, columns=SHOPS, validation="last", recency=3).fit(rows, "y")
    np.testing.assert_allclose(model.predict(rows), by_hand.predict(rows), atol=1e-4)
    with pytest.raises(fw.FieldwiseError, match="recency needs rows in order"):
        fw.FMRegressor(0, **given, recency=3).fit(rows, "y")


def test_the_column_of_validation_groups_is_no_feature_unless_declared():
    given = {"n_factors": 2, "learning_rate": 0.1, "l2": 1.0, "validation_group": "visit"}
    assert fw.FMClassifier(**given).fit(PAST[:600], "y").columns_["visit"] == fw.Ignore()
    declared = fw.FMClassifier(**given, columns={"visit": fw.Categorical()}).fit(PAST[:600], "y")
    assert "visit" in declared.field_names_


def test_a_named_split_steers_the_search_without_early_stopping():
    rows = drifting_shops(0)[:1800].with_columns(y=pl.when(pl.col("day") < 24).then("y").otherwise(-pl.col("y")))
    model = fw.FMRegressor(0, max_epochs=5, early_stopping=False, columns=SHOPS, recency=0)
    at_random = np.abs(model.fit(rows, "y").coef_).mean()
    assert np.abs(model.set_params(validation_time="day").fit(rows, "y").coef_).mean() < at_random / 2
    assert len(model.history_) == 5 and "valid_loss" not in model.history_[0]


def test_compare_measures_a_log_on_its_latest_rows():
    with pytest.warns(fw.FieldwiseWarning, match="in order of 'at'"):
        compared = fw.compare(PAST[:3000], "y", models=["linear"], effort="low")
    assert compared.best.validation_time == "at"


def test_the_command_line_says_what_it_did_and_its_configuration_repeats_it(cli):
    warnings.simplefilter("always", fw.FieldwiseWarning)
    PAST[:3000].write_csv("log.csv")
    assert "--validation random" in cli("train", "log.csv", "--target", "y", "--effort", "low", "-o", "a.fw").err
    assert "do not recur" in " ".join(cli("inspect", "a.fw").out.split())
    Path("again.toml").write_text(cli("inspect", "a.fw", "--config").out, "utf-8")
    cli("train", "log.csv", "--config", "again.toml", "-o", "b.fw")
    assert cli("predict", "a.fw", "log.csv").out == cli("predict", "b.fw", "log.csv").out
