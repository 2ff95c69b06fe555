import numpy as np
import polars as pl
import pytest
from ranking_support import FIXED, SOLVERS, tastes
from sklearn.metrics import ndcg_score

import fieldwise as fw


@pytest.fixture(scope="module", params=SOLVERS)
def model(request):
    return fw.FMRanker(**FIXED, solver=request.param).fit(tastes())


def test_metrics_equal_those_of_all_scores(model):
    train, test = tastes(), pl.concat([tastes(400, seed=1), pl.DataFrame({"user": [1, 150], "item": [999, 3]})])
    result = model.evaluate(test, top=7)
    usable = test.join(train, ["user", "item"], "anti").filter(pl.col("item") < 200)
    grid = pl.DataFrame({"user": range(151)}).join(
        pl.DataFrame({"item": range(200)}), how="cross", maintain_order="left_right"
    )
    wanted = np.zeros((151, 200))
    wanted[*usable.to_numpy().T] = 1
    order = train["item"].unique(maintain_order=True).arg_sort().to_numpy()  # of ties
    popularity = np.tile(np.bincount(train.unique()["item"]) - order / 1000, (151, 1))
    for prefix, scores in (("", model.predict(grid).reshape(151, 200)), ("popularity_", popularity)):
        scores[*train.to_numpy().T] = -1e9
        own, scores = wanted[wanted.any(1)], scores[wanted.any(1)]
        hits = np.take_along_axis(own, np.argsort(-scores)[:, :7], 1)
        assert result[prefix + "ndcg"] == pytest.approx(ndcg_score(own, scores, k=7))
        assert result[prefix + "recall"] == pytest.approx((hits.sum(1) / own.sum(1)).mean())
        assert result[prefix + "hit_rate"] == pytest.approx(hits.any(1).mean())
        assert result[prefix + "coverage"] == len(np.unique(np.argsort(-scores)[:, :7])) / 200
        assert result[prefix + "mrr"] == pytest.approx((hits.any(1) / (hits.argmax(1) + 1)).mean())
    assert (result["rows"], result["skipped_rows"], result["lists"]) == (len(usable), 402 - len(usable), len(own))
    with pytest.raises(fw.FieldwiseError, match="Evaluate on held-out rows"):
        model.evaluate(train)


def test_new_users_are_also_measured_apart(model):
    known, new = tastes(400, seed=1), tastes(100, seed=2).with_columns(pl.col("user") + 1000)
    result = model.evaluate(pl.concat([known, new]))
    for prefix, rows in ("known_users_", known), ("new_users_", new):
        alone = model.evaluate(rows)
        for name in "lists", "ndcg", "recall", "mrr", "hit_rate":
            assert result[prefix + name] == pytest.approx(alone[name])
    assert "new_users_lists" not in model.evaluate(known)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("in_side_table", [False, True])
def test_new_items_are_ranked_among_themselves_by_what_describes_them(solver, in_side_table):
    items = pl.DataFrame({"item": range(300)}).with_columns(kind=pl.format("k{}", pl.first() % 5))
    train, test = tastes(), tastes(300, seed=1, n_items=100).with_columns(pl.col("item") + 200)
    if not in_side_table:
        train, test = (rows.join(items, "item", maintain_order="left") for rows in (train, test))
    columns = {"items": fw.SideTable(items, "item")} if in_side_table else None
    model = fw.FMRanker(**FIXED, solver=solver, columns=columns).fit(train)
    result = model.evaluate(test, top=20)
    assert result["new_items"] == test["item"].n_unique() and result["lists"] == 0
    assert result["new_items_recall"] > 0.7 > 0.25 > result["new_items_chance_recall"]
    with pytest.raises(fw.FieldwiseError, match="For new items, use evaluate"):
        model.score(test)


def test_new_items_that_nothing_describes_do_as_well_as_chance(model):
    rng = np.random.default_rng(0)
    test = pl.DataFrame({"user": rng.integers(5000, size=8000), "item": 1000 + rng.integers(60, size=8000)})
    result = model.evaluate(test)
    assert result["new_items_ndcg"] == pytest.approx(result["new_items_chance_ndcg"], rel=0.08)
    assert result["new_items_recall"] == pytest.approx(result["new_items_chance_recall"], rel=0.08)


@pytest.mark.parametrize("solver", SOLVERS)
def test_films_never_seen_are_ranked_by_their_genres(real_data, solver):
    rows = pl.read_csv(real_data / "movielens-small" / "train.csv.gz", columns=["userId", "movieId"])
    films = pl.read_csv(real_data / "movielens-small" / "movies.csv", columns=["movieId", "genres"])
    columns, is_new = {"films": fw.SideTable(films, "movieId")}, pl.col("movieId") % 10 == 3
    model = fw.FMRanker(32, user="userId", item="movieId", solver=solver, columns=columns, max_epochs=6)
    result = model.set_params(early_stopping=False).fit(rows.filter(~is_new)).evaluate(rows.filter(is_new))
    assert result["new_items_ndcg"] > 1.5 * result["new_items_chance_ndcg"]
