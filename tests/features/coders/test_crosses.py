"""Crosses of three and four fields, through everything that reads a model."""

from itertools import product
from math import prod

import numpy as np
import polars as pl
import pytest
from onnx_support import assert_same_predictions, exported
from support import QUICK, entries

import fieldwise as fw
from fieldwise.features.coders.crosses import FieldCross


def table(n_rows, n_values, seed):
    rng = np.random.default_rng(seed)
    ids = {name: [f"{name}{value}" for value in rng.integers(n_values, size=n_rows)] for name in "abc"}
    tags = ["|".join(rng.choice(list("xyz"), n, replace=False)) for n in rng.integers(3, size=n_rows)]
    return pl.DataFrame(ids | {"price": rng.normal(size=n_rows), "tags": tags, "y": rng.normal(size=n_rows)})


COLUMNS = {
    "tags": fw.MultiValued(),
    "price": fw.Numeric(),
    "three": fw.Cross("c", "a", "b", order=3, min_count=1),
    "four": fw.Cross("a", "tags", "price", "b", order=4, min_count=1),
}
ROWS, LATER = table(200, 3, 0), table(200, 5, 1)


@pytest.fixture(scope="module", params=[fw.FMRegressor, fw.FFMRegressor])
def model(request):
    return request.param(**QUICK, columns=COLUMNS).fit(ROWS, "y")


def assert_entries_are_products(model, rows):
    for row in entries(model, rows):
        wanted = {}
        for cross in COLUMNS["three"], COLUMNS["four"]:
            fields = [[name for name in row if " × " not in name and name.split("=")[0] == f] for f in cross.fields]
            wanted |= {" × ".join(names): prod(row[name] for name in names) for names in product(*fields)}
        assert {name: value for name, value in row.items() if " × " in name} == pytest.approx(wanted)


def test_each_combination_of_entries_is_one_entry(model):
    assert_entries_are_products(model, ROWS)


def test_combinations_keep_their_weights_when_their_fields_grow(tmp_path):
    model = fw.FMRegressor(**QUICK, columns=COLUMNS).fit(ROWS, "y")
    before = dict(zip(model.feature_names_, model._model.scorer.weights[0], strict=True))
    model.set_params(learning_rate=1e-12).partial_fit(LATER, "y").save(tmp_path / "model.fw")
    model = fw.load(tmp_path / "model.fw")
    after = dict(zip(model.feature_names_, model._model.scorer.weights[0], strict=True))
    assert len(after) > len(before) and {name: after[name] for name in before} == pytest.approx(before, abs=1e-5)
    assert_entries_are_products(model, pl.concat([ROWS, LATER]))


@pytest.mark.parametrize("kind", [fw.FMRegressor, fw.FFMRegressor])
def test_one_row_scores_as_in_a_table(kind, model):
    only_ids = kind(**QUICK, columns={"three": COLUMNS["three"]}).fit(ROWS.drop("tags"), "y")
    for fitted in model, only_ids:
        one_by_one = [fitted.predict(row)[0] for row in LATER.head(40).to_dicts()]
        np.testing.assert_array_equal(one_by_one, fitted.predict(LATER.head(40)))


def test_explanations_add_up(model):
    totals = model.explain(LATER).group_by("row").agg(pl.col("contribution").sum()).sort("row")
    np.testing.assert_allclose(totals["contribution"], model.predict(LATER), atol=1e-4)


def test_more_fields_than_the_order_give_each_set_of_them():
    model = fw.FMRegressor(**QUICK, columns={"all": fw.Cross("a", "b", "c", "price", order=3)}).fit(ROWS, "y")
    assert model.field_names_[-4:] == ["all.a×b×c", "all.a×b×price", "all.a×c×price", "all.b×c×price"]


@pytest.mark.parametrize("order", [1, 3, 5, 2.0])
def test_an_order_that_cannot_be_is_refused(order):
    with pytest.raises(fw.FieldwiseError, match="order must be"):
        fw.Cross("a", "b", order=order)


def test_keys_that_would_overflow_are_refused():
    with pytest.raises(fw.FieldwiseError, match="too many values to cross"):
        FieldCross("x", fw.Cross(*"abcd", order=4)).follow(np.arange(0), dict.fromkeys("abcd", (0, 60_000)))


def test_onnx_gives_the_same_predictions(model, tmp_path):
    assert_same_predictions(model, exported(model, tmp_path), LATER)
