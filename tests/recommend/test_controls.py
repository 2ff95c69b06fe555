import io

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from ranking_support import FIXED, IDS, own_kind, tastes
from support import QUICK

import fieldwise as fw
from fieldwise.recommend import candidates
from fieldwise.recommend.fold_in import gaussian
from fieldwise.serving import answers

TRAIN = tastes()
MODELS = {
    "adagrad": lambda: fw.FMRanker(**FIXED).fit(TRAIN),
    "ials": lambda: fw.FMRanker(**FIXED, solver="ials").fit(TRAIN),
    "ffm": lambda: fw.FFMRegressor(**QUICK, **IDS).fit(TRAIN, np.sin(np.arange(3000))),
    "gibbs": lambda: fw.FMRegressor(2, solver="gibbs", max_epochs=6, **IDS).fit(TRAIN, np.sin(np.arange(3000))),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param]()


@pytest.fixture(scope="module", params=["adagrad", "ials"])
def ranker(request):
    return MODELS[request.param]()


def brute_force(model, pairs, top, *barred):
    for rows in barred:
        pairs = pairs.join(rows, ["user", "item"], "anti")
    ranked = pairs.with_columns(score=model.predict(pairs)).sort("user", -pl.col("score"))
    return ranked.group_by("user", maintain_order=True).head(top).select("user", "item").rows()


def pairs_of(lists):
    return lists.sort("user", "rank").select("user", "item").rows()


def grid(users, items):
    return pl.DataFrame({"user": users}).join(pl.DataFrame({"item": items}), how="cross")


def test_excluded_items_and_pairs_are_left_out(model):
    every = grid(range(5), range(200))
    best = model.recommend(range(5), 3).select("user", "item")
    for_all = grid(range(5), best["item"].unique())
    assert pairs_of(model.recommend(range(5), exclude=[*best["item"], 999])) == brute_force(
        model, every, 10, TRAIN, for_all
    )
    matrix = scipy.sparse.csr_array((np.ones(15), best.to_numpy().T))
    for pairs in best, best.rows(), set(best.rows()), best.to_dicts(), matrix:
        assert pairs_of(model.recommend(range(5), exclude=pairs)) == brute_force(model, every, 10, TRAIN, best)
    assert pairs_of(model.recommend(range(5), exclude=best, include_seen=True)) == brute_force(model, every, 10, best)
    assert model.recommend(0, exclude=range(200)).is_empty()
    assert model.recommend(0, exclude=[]).equals(model.recommend(0))


def test_each_user_gets_their_own_candidates(model, monkeypatch):
    monkeypatch.setattr(candidates, "_PAIRS_PER_BLOCK", 100)
    offered = tastes(1500, 1).with_columns(source=pl.int_range(1500))
    distinct, some = offered.unique(["user", "item"], keep="first"), offered[:200].drop("source")
    lists = model.recommend(top=4, candidates=offered, keep=["source"], exclude=some)
    assert pairs_of(lists) == brute_force(model, distinct, 4, TRAIN, some)
    assert len(lists.join(distinct, ["user", "item", "source"])) == len(lists)
    np.testing.assert_allclose(lists["score"], model.predict(lists), atol=1e-5)
    lists = model.recommend(
        [3, 999, 3], 50, candidates=offered, exclude=[offered.filter(user=3)["item"][0]], include_seen=True
    )
    assert lists["user"].to_list() == [3] * 2 * (len(distinct.filter(user=3)) - 1)
    assert model.recommend(999, candidates=offered, keep="source").columns == [
        "user",
        "item",
        "source",
        "rank",
        "score",
    ]


def test_fresh_events_move_a_known_users_list_and_no_other(ranker):
    fresh = grid([5], range(2, 200, 10)).join(TRAIN, ["user", "item"], "anti")
    before, after = ranker.recommend([5, 6], exclude=fresh), ranker.recommend([5, 6], seen=fresh)
    assert (before.filter(user=5)["item"] % 5 == 2).sum() == 0
    assert (after.filter(user=5)["item"] % 5 == 2).sum() >= 3
    assert after.filter(user=6).equals(before.filter(user=6))
    assert ranker.recommend([5, 6], seen=pl.concat([TRAIN, fresh])).equals(after)
    assert ranker.recommend([5, 6], seen=TRAIN).equals(ranker.recommend([5, 6]))


def test_a_shortlist_of_a_large_catalogue_folds_in_much_as_all_of_it_does(monkeypatch):
    model, fresh = MODELS["adagrad"](), grid([5, 900], [2, 12, 22])
    exact = model.recommend([5, 900], 200, seen=fresh).sort("user", "item")
    monkeypatch.setattr(gaussian, "_SHORTLIST", 40)
    rough = model.recommend([5, 900], 200, seen=fresh).sort("user", "item")
    assert 0 < (rough["score"] - exact["score"]).std() < 0.1 * exact["score"].std()


def test_a_known_users_fresh_ratings_give_the_gaussian_posterior_mean():
    model = fw.FMRegressor(**QUICK, **IDS).fit(
        TRAIN, (TRAIN["user"] % 5 == TRAIN["item"] % 5) * 3.0 + np.sin(np.arange(3000))
    )
    names, thetas = model.feature_names_, np.column_stack([model.factors_, model.coef_])
    users = thetas[[names.index(f"user={n}") for n in range(150)]]
    design = np.column_stack([model.factors_[[names.index(f"item={n}") for n in range(200)]], np.ones(200)])
    old = TRAIN.filter(user=5)["item"].unique().to_numpy()
    fresh, before = np.setdiff1d(np.arange(200), old)[:6], model.predict(grid([5], range(200)))
    rated, noise = design[np.append(old, fresh)], model.history_[-1]["train_loss"] ** 2
    change = np.linalg.solve(
        rated.T @ rated + noise * np.linalg.inv(np.cov(users.T)), design[fresh].T @ (0 - before[fresh])
    )
    found = model.recommend(5, 200, seen=grid([5], fresh).with_columns(y=0.0), include_seen=True).sort("item")
    np.testing.assert_allclose(found["score"], before + design @ change, atol=5e-3)


def test_an_unknown_item_has_similar_ones_only_if_something_describes_it(ranker):
    with pytest.raises(fw.FieldwiseError, match="'999' is unknown"):
        ranker.similar_items([1, 999])
    first = ranker.similar_items(1, 4)["similar"].to_list()
    assert ranker.similar_items(1, 3, exclude=[first[0], 999])["similar"].to_list() == first[1:]
    items = pl.DataFrame({"item": range(205)}).with_columns(kind=pl.format("k{}", pl.first() % 5))
    model = fw.FMRanker(**FIXED, solver=ranker.solver, columns={"items": fw.SideTable(items, "item")}).fit(TRAIN)
    for described in 202, {"item": [999], "kind": ["k2"]}:
        assert (model.similar_items(described)["similar"] % 5 == 2).all()
    with pytest.raises(fw.FieldwiseError, match="'999' is unknown"):
        model.similar_items(999)


def test_the_command_and_the_server_give_the_same_lists(ranker, cli):
    ranker.save("m.fw")
    offered, fresh, pairs = (
        grid([1, 2], range(60))[::3],
        grid([1], [3, 8]),
        ranker.recommend([1, 2], 2)[["user", "item"]],
    )
    for name, rows in {"offered": offered, "fresh": fresh, "pairs": pairs}.items():
        rows.write_csv(f"{name}.csv")
    for flags, options in (
        (["--candidates", "offered.csv", "--exclude", 6, 21], {"candidates": offered.to_dicts(), "exclude": [6, 21]}),
        (["--seen", "fresh.csv", "--exclude", "pairs.csv"], {"seen": fresh.to_dicts(), "exclude": pairs.to_dicts()}),
    ):
        expected = ranker.recommend([1, 2], **options)
        assert own_kind(expected) > 0 and not expected.equals(ranker.recommend([1, 2]))
        assert pairs_of(pl.read_csv(io.StringIO(cli("recommend", "m.fw", "--for", 1, 2, *flags).out))) == pairs_of(
            expected
        )
        assert answers.recommend(ranker._model, {"users": [1, 2]} | options)["recommendations"] == expected.to_dicts()
    assert (
        answers.similar(ranker._model, {"items": [1], "exclude": [6]})["similar"]
        == ranker.similar_items(1, exclude=6).to_dicts()
    )
    assert "'999' is unknown" in cli("recommend", "m.fw", "--like", 999, status=2).err
    assert "No file matches" in cli("recommend", "m.fw", "--exclude", "pears.csv", status=2).err


def test_a_request_cannot_name_a_file(ranker, tmp_path):
    (path := tmp_path / "rows.csv").write_text("user,item\n1,1\n")
    for seen in str(path), [str(path)]:
        with pytest.raises(fw.FieldwiseError, match="must be"):
            answers.recommend(ranker._model, {"users": [1], "seen": seen})
    plain = answers.recommend(ranker._model, {"users": [1]})
    assert answers.recommend(ranker._model, {"users": [1], "exclude": [str(tmp_path / "a.npz")], "seen": []}) == plain
