"""The declared type decides a column's kind, then its data and the target, and last its name."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import QUICK

import fieldwise as fw
from fieldwise.features import id_trial

N_ROWS = 3000
NUMBER = (fw.Numeric, fw.Binned)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def kinds(table, y):
    return fw.FMRegressor(**QUICK).fit(table, y).columns_


def test_a_declared_category_of_numbers_is_one(rng):
    frame = pd.DataFrame({"size": rng.integers(40, size=400)}, index=rng.permutation(400))
    for rows in frame.astype("category"), pa.Table.from_pandas(frame.astype("category")):
        assert kinds(rows, frame["size"]) == {"size": fw.Categorical()}


def test_a_typed_name_wins_over_the_data(rng):
    ids = rng.integers(40, size=400)
    found = kinds({"a:token": ids, "user_id:float": ids, "c:token_seq": ["x y", "y"] * 200}, ids)
    assert list(found.values()) == [fw.Categorical(), fw.MultiValued(separator=" "), fw.Numeric()]


@pytest.mark.parametrize("labels", [None, ["no", "yes"], ["a", "b", "c"]])
def test_the_target_tells_ids_from_quantities_under_any_name(rng, labels):
    customer, region, age, visits = (rng.integers(*span, N_ROWS) for span in ((1, 200), (0, 8), (18, 80), (0, 150)))
    y = rng.normal(size=200)[customer] + np.array([1, -1, 0, 1, -1, 1, 0, -1])[region] + np.sin(age / 9) + visits / 50
    y = np.digitize(y, np.quantile(y, np.arange(1, len(labels)) / len(labels))) if labels else y
    table = pl.DataFrame({"顧客": customer, "Gebiet": region, "edad": age, "x3": visits})
    outcomes = np.eye(len(labels))[y] if labels else y[:, None]
    assert [id_trial.weigh(column.to_numpy(), outcomes).own_share > 0.5 for column in table] == [
        True,
        True,
        False,
        False,
    ]
    if len(labels or ()) < 3:
        found = (fw.FMClassifier if labels else fw.FMRegressor)(**QUICK).fit(table, np.take(labels, y) if labels else y)
        assert found.columns_ == dict.fromkeys(["顧客", "Gebiet"], fw.Categorical()) | dict.fromkeys(
            ["edad", "x3"], fw.Binned()
        )


@pytest.mark.parametrize(
    "curve", [lambda x: 0 * x, lambda x: x, np.log1p, lambda x: x > np.median(x), lambda x: (x - x.mean()) ** 2]
)
def test_a_quantity_is_not_taken_for_ids_by_chance(rng, curve):
    for n_rows in (200, 5000) * 5:
        for x in rng.poisson(12, n_rows), rng.geometric(0.02, n_rows), rng.integers(90, size=n_rows):
            signal = curve(x).astype(float)
            noisy = signal / (signal.std() or 1) + rng.normal(size=n_rows) * rng.choice([0.01, 1])
            for y in noisy, noisy > np.quantile(noisy, 0.9):
                evidence = id_trial.weigh(x.astype(float), pl.Series(y * 1.0).rank().to_numpy()[:, None])
                assert not (evidence.own_share > 0.5 and evidence.is_widespread)


def test_a_trend_with_effects_of_its_own_is_used_both_ways(rng):
    floor = rng.integers(60, size=N_ROWS)
    model = fw.FMRegressor(**QUICK).fit({"floor": floor}, floor / 10 + rng.normal(0, 0.8, 60)[floor])
    assert model.columns_ == {"floor": fw.Binned(), "floor.id": fw.Categorical(source="floor")}
    assert fw.FMRegressor(**QUICK, columns=model.columns_).fit({"floor": floor}, floor).columns_ == model.columns_


def test_an_attribute_of_an_id_stays_a_quantity(rng):
    user = rng.integers(100, size=N_ROWS)
    found = kinds(
        {"who": user.astype(str).astype(object) + "u", "age": rng.integers(18, 70, 100)[user]},
        rng.normal(size=100)[user],
    )
    assert found == {"age": fw.Binned(), "who": fw.Categorical()}


@pytest.mark.parametrize("name", ["phone_calls", "ip_count", "calls_per_phone", "id_checks"])
def test_a_count_is_a_number_though_named_like_an_id(rng, name):
    counts = rng.poisson(12, 1000)
    assert isinstance(kinds({name: counts}, counts + rng.normal(0, 3, 1000))[name], NUMBER)


def test_times_are_known_by_their_numbers(rng):
    times = pl.from_epoch(pl.Series(rng.integers(1.6e9, 1.7e9, 500)))
    table = {"a": times.dt.epoch("s"), "b": times.dt.epoch("ms"), "c": times.dt.epoch("us")}
    table |= {"d": times.dt.strftime("%Y%m%d").cast(int), "e": times.dt.strftime("%y%m%d%H"), "hour": [14102100] * 500}
    table |= {"f": rng.choice(rng.integers(1.6e9, 1.7e9, 30), 500), "g": rng.integers(20240101, 20241231, 500)}
    found = kinds(table, rng.normal(size=500))
    formats = {name: kind.format for name, kind in found.items() if isinstance(kind, fw.Timestamp)}
    assert formats == dict.fromkeys("abc") | {"d": "%Y%m%d", "e": "%y%m%d%H", "hour": "%y%m%d%H"}


def test_phrases_are_text_unless_they_repeat(rng):
    def phrases(words, n_phrases, gap=" "):
        return rng.choice([gap.join(rng.choice(words, 6)) for _ in range(n_phrases)], 500)

    english, chinese = ["late", "box", "good", "poor", "very"], ["很好", "包装", "太慢", "质量", "喜欢"]
    table = {"a": phrases(english, 2000), "b": phrases(chinese, 2000, ""), "title": phrases(english, 30)}
    table |= {"path": phrases(english, 2000, "/"), "both": phrases(english, 450)}
    assert {name: kind.tag for name, kind in kinds(table, rng.normal(size=500)).items()} == dict.fromkeys(
        ["a", "b", "both"], "text"
    ) | dict.fromkeys(["title", "path", "both.id"], "categorical")


def test_versions_are_ids_and_amounts_are_numbers(rng):
    table = {"a": ["4.1", "4.10", "4.2"] * 20, "b": ["4.1", "4.10", "4.05"] * 20, "c": ["1 425,16", "12,5", "7"] * 20}
    assert [kind.tag for kind in kinds(table, rng.normal(size=60)).values()] == ["categorical", "numeric", "numeric"]


@pytest.mark.parametrize("spell", ["u{}".format, int])
def test_a_small_first_batch_keeps_a_column_that_may_be_ids(rng, spell):
    ids, picks = rng.choice(100_000, 100, replace=False), np.r_[np.arange(40), rng.integers(100, size=N_ROWS)]
    rows = pl.DataFrame(
        {"x": list(map(spell, ids[picks])), "device": rng.choice(["a", "b"], len(picks)), "y": picks % 2}
    )
    assert fw.FMClassifier(**QUICK).partial_fit(rows[:40], "y").partial_fit(rows[40:], "y").evaluate(rows)["auc"] > 0.9
    with pytest.warns(fw.FieldwiseWarning, match="'x' now looks like ids"):
        fw.FMClassifier(**QUICK).fit(rows[:40], "y").partial_fit(rows[40:], "y")
