import warnings

import numpy as np
import polars as pl
import pytest
from ranking_support import IDS
from support import QUICK

import fieldwise as fw

rng = np.random.default_rng(0)
_users, _items = rng.integers(300, size=3000), rng.integers(160, size=3000)
ROWS = pl.DataFrame(
    {
        "user": _users,
        "item": _items,
        "city": [f"c{n % 7}" for n in _users],
        "genre": [f"g{n % 9}" for n in _items],
        "price": _items * 1.5 + (np.arange(3000) > 2950),
        "device": rng.choice(["phone", "desk"], 3000),
    }
)
HOURS = np.where(rng.random(3000) < 0.02, rng.integers(16, size=3000), _items % 16)
DOUBTFUL = ROWS.select("user", "item", daytime=pl.Series([f"h{n}" for n in HOURS]))


@pytest.fixture(autouse=True)
def _no_other_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", fw.FieldwiseWarning)
        yield


def ranker(**options):
    return fw.FMRanker(16, **IDS, max_epochs=10, early_stopping=False, **options)


def test_roles_are_inferred_and_printed(cli):
    ROWS.write_csv("rows.csv")
    train = "train", "rows.csv", "--task", "ranking", "--user", "user", "--item", "item", "--epochs", 1, "--l2", 1
    result = cli(*train, "--factors", 2, "-o", "m.fw")
    line = "user: 'user', 'city'; item: 'item', 'genre', 'price'; context: 'device'"
    assert line in result.err and line in result.out and line in cli("inspect", "m.fw").out
    cli(*train, "--factors", 2, "--item-columns", "Genre", "--user-columns", "-o", "m.fw")
    assert fw.load("m.fw").roles_ == {
        "user": ["user"],
        "item": ["item", "genre"],
        "context": ["city", "device", "price"],
    }


def test_a_column_that_strays_from_its_item_is_context_and_is_reported():
    with pytest.warns(fw.FieldwiseWarning, match="'daytime' mostly goes with the item.* taken for context"):
        model = ranker().fit(DOUBTFUL[300:])
    assert model.evaluate(DOUBTFUL[:300], per_row=True)["ndcg"] > 0.25


def test_a_doubt_is_reported_also_where_the_column_stays_with_the_item():
    with pytest.warns(fw.FieldwiseWarning, match="taken to describe the item"):
        assert ranker().fit(DOUBTFUL.sort("daytime")).roles_["item"] == ["item", "daytime"]
    with pytest.warns(fw.FieldwiseWarning, match="taken to describe the item"):
        assert fw.FMRegressor(**QUICK, **IDS).fit(DOUBTFUL, HOURS).roles_["context"] == []


def test_declared_roles_settle_a_doubt_and_last_through_updates():
    assert ranker(item_columns=[]).fit(DOUBTFUL).partial_fit(DOUBTFUL).roles_["context"] == ["daytime"]
    assert ranker(item_columns="daytime").fit(DOUBTFUL).roles_["item"] == ["item", "daytime"]
    assert fw.FMRegressor(**QUICK, **IDS, item_columns=[]).fit(DOUBTFUL, HOURS).roles_["context"] == ["daytime"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"item_columns": ["gnre"]}, "'gnre', in item_columns, is not a column .* 'genre'"),
        ({"item_columns": ["price"], "columns": {"price": fw.Ignore()}}, "'price', in item_columns"),
        ({"item_columns": ["city"], "user_columns": ["city"]}, "'city' is in both"),
        ({"user_columns": [1]}, "must be a list of column names"),
        ({"user": None, "item": None, "user_columns": ["city"]}, "need the id columns too"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.FMRegressor(**QUICK | IDS | options).fit(ROWS, HOURS)
