import io

import numpy as np
import polars as pl
import pytest
from support import QUICK, clicks

import fieldwise as fw


@pytest.fixture(scope="module")
def ratings():
    """Planted ratings, with so few for each user that the parameters' spread matters beside the noise."""
    rng, n = np.random.default_rng(0), 8000
    users, items = rng.integers(300, size=n), rng.integers(40, size=n)
    user_vectors, item_vectors = rng.normal(size=(300, 3)), rng.normal(size=(40, 3))
    rating = 50 + 10 * (user_vectors[users] * item_vectors[items]).sum(1) + rng.normal(0, 5, n)
    return pl.DataFrame({"user": [f"u{i}" for i in users], "item": [f"i{i}" for i in items], "rating": rating})


@pytest.fixture(scope="module")
def model(ratings):
    return fw.FMRegressor(4, solver="gibbs", max_epochs=200).fit(ratings[:3000], "rating")


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_held_out_targets_fall_inside_as_often_as_promised(model, ratings, coverage):
    lower, upper = model.predict_interval(ratings[3000:], coverage).T
    targets = ratings["rating"][3000:].to_numpy()
    assert ((lower <= targets) & (targets <= upper)).mean() == pytest.approx(coverage, abs=0.03)


def test_a_new_user_gets_a_wider_interval(model, ratings):
    known, new = (
        model.predict_interval(rows) for rows in (ratings[:200], ratings[:200].with_columns(user=pl.lit("?")))
    )
    assert np.diff(new).mean() > 1.5 * np.diff(known).mean()


def test_intervals_lie_around_the_prediction_in_any_company(model, ratings):
    intervals = model.predict_interval(ratings[:50])
    np.testing.assert_allclose(intervals.mean(1), model.predict(ratings[:50]))
    np.testing.assert_array_equal(model.predict_interval(ratings[7:8]), intervals[7:8])
    assert model.predict_interval(ratings[:0]).shape == (0, 2)


def test_the_command_gives_the_same_from_the_file(model, ratings, cli):
    model.save("model.fw")
    ratings[:20].write_csv("rows.csv")
    written = pl.read_csv(io.StringIO(cli("predict", "model.fw", "rows.csv", "--interval", 0.8, "--keep", "user").out))
    assert written.columns == ["user", "prediction", "lower", "upper"]
    np.testing.assert_array_equal(written["lower", "upper"], model.predict_interval(ratings[:20], 0.8))
    assert "between 0 and 1" in cli("predict", "model.fw", "rows.csv", "--interval", 90, status=2).err


@pytest.mark.parametrize("coverage", [0, 1, 95, float("nan"), "0.9", None])
def test_a_coverage_that_is_no_chance_is_refused(model, ratings, coverage):
    with pytest.raises(fw.FieldwiseError, match="between 0 and 1"):
        model.predict_interval(ratings, coverage)


def test_models_without_current_draws_are_refused():
    table = clicks(100)
    with pytest.raises(fw.FieldwiseError, match='solver="gibbs"'):
        fw.FMRegressor(**QUICK).fit(table, "score").predict_interval(table)
    with pytest.raises(fw.FieldwiseError, match="was updated"):
        fw.FMRegressor(4, solver="gibbs", max_epochs=5).fit(table, "score").partial_fit(table).predict_interval(table)


def test_coverage_and_error_on_held_out_movielens_ratings(real_data):
    table = pl.read_csv(real_data / "movielens-small" / "train.csv.gz").drop("timestamp")
    table = table.sample(fraction=1, shuffle=True, seed=1)
    model, held = fw.FMRegressor(6, solver="gibbs", max_epochs=100).fit(table[8000:], "rating"), table[:8000]
    (lower, upper), targets = model.predict_interval(held).T, held["rating"].to_numpy()
    assert ((lower <= targets) & (targets <= upper)).mean() == pytest.approx(0.9, abs=0.02)
    assert np.sqrt(np.mean((model.predict(held) - targets) ** 2)) < 0.85
