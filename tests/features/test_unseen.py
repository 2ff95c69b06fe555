"""Values that training never saw, or saw too seldom."""

import warnings

import numpy as np
import polars as pl
import pytest
from support import QUICK, clicks

import fieldwise as fw


def test_a_column_of_mostly_unseen_values_is_reported_from_tables_and_dicts():
    rows = clicks(200).drop("score")
    model, shouted = fw.FMClassifier(**QUICK).fit(rows, "clicked"), rows.with_columns(pl.col("city").str.to_uppercase())
    for given in shouted, shouted.to_dicts():
        with pytest.warns(fw.FieldwiseWarning, match="Most values of column 'city'.*like '(Oslo|Lima|Pune)'") as caught:
            model.predict(given)
        assert len(caught) == 1


def test_a_long_tail_and_a_few_rows_are_not_reported():
    def visitors(day):
        return {"x": [f"{day}-{n}" if n % 4 else "regular" for n in range(400)]}

    model = fw.FMRegressor(**QUICK).fit(visitors("mon"), np.arange(400))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(model.predict(visitors("tue"))) == 400 and len(model.predict({"x": ["new"] * 5})) == 5


@pytest.mark.parametrize("min_count", [None, 3])
def test_updates_give_features_to_the_values_that_one_fit_would(min_count, tmp_path):
    days = [pl.DataFrame({"x": ids, "y": ids % 2}) for ids in np.random.default_rng(0).integers(900, size=(3, 500))]
    model = fw.FMClassifier(**QUICK, columns={"x": fw.Categorical(min_count=min_count)})
    expected = set(model.fit(pl.concat(days), "y").feature_names_)
    model.fit(days[0], "y")
    for day in days[1:]:
        model.save(tmp_path / "model.fw")
        model = fw.load(tmp_path / "model.fw").partial_fit(day, "y")
    assert set(model.feature_names_) == expected
