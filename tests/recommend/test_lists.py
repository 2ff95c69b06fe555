import gc
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import is_classifier
from support import QUICK, raw_scores

import fieldwise as fw
from fieldwise.recommend import recommender
from fieldwise.recommend.vectors import user_vectors
from fieldwise.training.data.interactions import Interactions, sets_of
from fieldwise.training.solvers.ranking.lists import best_items

IDS = {"user": "user", "item": "item"}
rng = np.random.default_rng(0)
ITEMS = pl.DataFrame(
    {
        "item": np.arange(100, 130),
        "price": rng.normal(10, 2, 30).round(2),
        "tags": [list(rng.choice(list("abcde"), 2, replace=False)) for _ in range(30)],
    }
)
USERS = pl.DataFrame({"user": [f"u{n}" for n in range(40)], "city": rng.choice(["Oslo", "Lima"], 40)})
TRUTH = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
_users, _items = np.nonzero(rng.random((40, 30)) < 0.6)
PAIRS = pl.DataFrame(
    {
        "user": USERS["user"].gather(_users),
        "item": _items + 100,
        "device": rng.choice(["phone", "desk"], len(_users)),
        "y": TRUTH[_users, _items] + rng.normal(0, 0.2, len(_users)),
    }
)
ROWS = PAIRS.join(ITEMS, "item", maintain_order="left").join(USERS, "user", maintain_order="left")
SIDES = {"items": fw.SideTable(ITEMS, "item"), "users": fw.SideTable(USERS, "user")}
GIBBS = {"solver": "gibbs", "n_factors": 3, "max_epochs": 12}
MODELS = {
    "fm": lambda: fw.FMRegressor(**QUICK, **IDS),
    "logistic": lambda: fw.FMClassifier(**QUICK, **IDS),
    "linear": lambda: fw.FMRegressor(**QUICK | {"n_factors": 0}, **IDS),
    "ffm": lambda: fw.FFMClassifier(**QUICK, **IDS),
    "crossed": lambda: fw.FMRegressor(**QUICK, **IDS, columns={"both": fw.Cross("city", "item")}),
    "crossed within a side": lambda: fw.FMRegressor(**QUICK, **IDS, columns={"both": fw.Cross("city", "device")}),
    "history": lambda: fw.FMRegressor(**QUICK, **IDS, columns={"had": fw.History("user", "item", mode="all")}),
    "gibbs": lambda: fw.FMRegressor(**GIBBS, **IDS),
    "probit": lambda: fw.FMClassifier(**GIBBS, **IDS),
    "ranker": lambda: fw.FMRanker(**QUICK, **IDS),
    "deep": lambda: pytest.importorskip("torch") and fw.DeepFMRegressor(hidden_units=(4,), max_epochs=1, **IDS),
}


def fitted(estimator, rows=ROWS):
    if isinstance(estimator, fw.FMRanker):
        return estimator.fit(rows.drop("y"))
    return estimator.fit(rows.with_columns(pl.col("y") > 0) if is_classifier(estimator) else rows, "y")


def brute_force(model, users, top, items=ITEMS, seen=PAIRS):
    rows = users.join(items, how="cross").join(seen, ["user", "item"], "anti")
    scores = model.predict_proba(rows)[:, 1] if is_classifier(model) else model.predict(rows)
    return (
        rows.with_columns(score=scores).sort("user", -pl.col("score")).group_by("user", maintain_order=True).head(top)
    )


def assert_same_lists(found, expected):
    found = found.sort("user", "rank")
    assert found.select("user", "item").rows() == expected.select("user", "item").rows()
    np.testing.assert_allclose(found["score"], expected["score"], rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def model():
    return fitted(MODELS["fm"]())


@pytest.mark.parametrize("name", MODELS)
def test_lists_equal_brute_force_before_and_after_saving(name, tmp_path):
    model = fitted(MODELS[name]())
    found = model.recommend(top=4, context={"device": "phone"})
    assert_same_lists(found, brute_force(model, USERS.with_columns(device=pl.lit("phone")), 4))
    model.save(tmp_path / "m.fw")
    assert fw.load(tmp_path / "m.fw").recommend(top=4, context={"device": "phone"}).equals(found)


@pytest.mark.parametrize("name", ["fm", "ffm", "ranker"])
def test_new_users_and_items_score_alike_from_the_request_and_from_side_tables(name):
    items = pl.DataFrame({"item": [7, 8], "price": [ITEMS["price"][0]] * 2, "tags": [list(ITEMS["tags"][0]), ["e"]]})
    model = fitted(
        MODELS[name]().set_params(columns=SIDES), PAIRS.filter(pl.col("item") != 100, pl.col("user") != "u0")
    )
    by_table = model.recommend("u0", candidates=[100])["score"][0]
    lists = model.recommend({"user": ["new"], "city": [USERS["city"][0]]}, candidates=items).sort("item")
    assert lists["score"][0] == pytest.approx(by_table, abs=1e-5)
    assert lists["score"][1] != pytest.approx(by_table, abs=1e-5)


def test_a_context_for_each_row_and_candidates_that_describe_themselves(model):
    users = pl.DataFrame(
        {"user": ["u1", "u2", "zed"], "device": ["desk", None, "phone"], "city": [None, "Pune", "Oslo"]}
    )
    items = pl.concat([ITEMS[:20].with_columns(pl.col("price") * 2), ITEMS[:2].with_columns(pl.col("item") + 900)])
    found = model.recommend(users, 50, candidates=pl.concat([items, items]), keep="price")
    users[0, "city"] = USERS["city"][1]
    assert_same_lists(found, brute_force(model, users, 50, items))
    assert found.columns == ["user", "item", "price", "rank", "score"]


def test_top_3_of_5_items_for_a_user_who_has_seen_4():
    rows = {"user": [1, 1, 1, 1, 2, 2], "item": list("abcdea"), "y": [1, 2, 3, 4, 5, 1]}
    model = fw.FMRegressor(**QUICK, **IDS).fit(rows, "y")
    assert model.recommend(1, 3).rows() == [(1, "e", 1, pytest.approx(model.predict([{"user": 1, "item": "e"}])[0]))]
    assert len(model.recommend(1, 3, include_seen=True)) == 3
    assert model.recommend(1, seen={"user": [1.0], "item": ["e"]}).is_empty()
    assert model.recommend([]).shape == model.recommend(1, candidates=[]).shape == (0, 4)


@pytest.mark.parametrize("name", ["fm", "ranker"])
def test_vectors_texts_and_dates_describe_items_and_users(name):
    items = ITEMS.select(
        "item",
        look=pl.concat_list("price", pl.col("price").sqrt()) / 10,
        blurb=pl.col("tags").list.join(" "),
        made=pl.date(2020, pl.col("item") % 12 + 1, 1),
    )
    users = USERS.with_columns(taste=pl.Series(np.random.default_rng(1).normal(size=(40, 2))))
    rows = PAIRS.drop("device").join(items, "item").join(users, "user").sort("user", "item")
    model = fitted(MODELS[name]().set_params(columns={"blurb": fw.Text()}), rows)
    assert_same_lists(model.recommend(top=3), brute_force(model, users, 3, items))
    assert len(model.recommend(["u1", "new"], candidates=[998, 999])) == 4


def test_a_list_does_not_depend_on_the_others(model):
    together = model.recommend(USERS["user"].reverse()).sort("user", "rank")
    with ThreadPoolExecutor(4) as pool:
        assert pl.concat(pool.map(model.recommend, USERS["user"].sort())).equals(together)


@given(st.integers(0, 10**6), st.integers(1, 300), st.integers(1, 12), st.integers(1, 1000))
def test_best_items_equal_a_sort_whatever_the_blocks_and_ties(seed, n_items, top, block):
    rng = np.random.default_rng(seed)
    scores, is_barred = rng.integers(20, size=(3, n_items)).astype(np.float32), rng.random((3, n_items)) < 0.4
    lists, _ = best_items(lambda a, b: scores[:, a:b], n_items, sets_of(*np.nonzero(is_barred), 3), top, block)
    for found, row, barred in zip(lists, scores, is_barred, strict=True):
        assert found[found >= 0].tolist() == [i for i in np.argsort(-row, kind="stable") if not barred[i]][:top]


def test_a_model_fitted_without_its_id_columns_takes_them_at_the_call(model):
    plain = fitted(fw.FMRegressor(**QUICK))
    with pytest.raises(fw.FieldwiseError, match="does not know its users and items"):
        plain.recommend("u1")
    found = plain.recommend(top=3, seen=ROWS, **IDS)
    assert_same_lists(found, brute_force(plain, USERS.with_columns(device=None), 3))


def test_ids_keep_their_spelling_and_count_as_ids():
    rows = {"who": np.arange(1200) % 300, "what": ["007", "7", "12345678901234567890"] * 400, "y": np.arange(1200) % 5}
    model = fw.FMRegressor(**QUICK, user="who", item="what").fit(rows, "y")
    assert isinstance(model.columns_["who"], fw.Categorical)
    assert set(model.recommend("0.0")["what"]) == {"7", "12345678901234567890"}


def test_an_update_adds_to_what_was_seen_and_leaves_the_old_model(tmp_path):
    ROWS.with_columns(pl.col("tags").list.join("|")).write_csv(tmp_path / "r.csv", separator=";", decimal_comma=True)
    model = fw.FMRegressor(**QUICK, **IDS).fit(tmp_path / "r.csv", "y")
    assert_same_lists(model.recommend(top=2), brute_force(model, USERS.with_columns(device=None), 2))
    old, before = model._model, model.recommend("u1")
    new = ROWS[:2].with_columns(user=pl.lit("u1"), item=pl.Series([before["item"][0], 999]), price=pl.lit(12.5))
    model.partial_fit(new, "y")
    assert set(model.recommend("u1", 99)["item"]).isdisjoint(new["item"])
    items = pl.concat([ITEMS.join(new, "item", "anti"), new[ITEMS.columns].cast(ITEMS.schema)])
    users = USERS[2:].with_columns(device=None)
    assert_same_lists(model.recommend(users, 99), brute_force(model, users, 99, items))
    assert len(Interactions.from_state(old.extras["interactions"]).items) == 30


def test_columns_belong_to_the_id_within_which_they_hardly_change():
    rows = ROWS.with_columns(
        price=pl.col("price") + (pl.int_range(len(ROWS)) == len(ROWS) - 1), rare=pl.int_range(len(ROWS)) % 41 == 0
    )
    kept = Interactions.from_state(fitted(MODELS["fm"](), rows)._model.extras["interactions"])
    assert (kept.users.table.columns, kept.items.table.columns) == (["user", "city"], ["item", "price", "tags"])
    assert kept.items.table.filter(item=rows["item"][-1])["price"].item() == rows["price"][-1]


def test_what_is_worked_out_once_goes_with_its_model():
    model = fitted(MODELS["fm"]())
    kept, key = recommender.recommender_of(model._model), id(model._model)
    assert recommender.recommender_of(model._model) is kept
    del model
    gc.collect()
    assert key not in recommender._KEPT


@pytest.mark.parametrize("name", ["fm", "logistic", "gibbs", "ranker"])
def test_inner_products_of_vectors_are_raw_scores(name):
    model = fitted(MODELS[name]())
    users, items = model.user_vectors(USERS["user"], context={"device": "desk"}), model.item_vectors(ITEMS["item"])
    rows = USERS.with_columns(device=pl.lit("desk")).join(ITEMS, how="cross", maintain_order="left_right")
    products = users["vector"].to_numpy() @ items["vector"].to_numpy().T
    np.testing.assert_allclose(products.ravel(), raw_scores(model, rows), atol=1e-4)


def test_similar_items_have_the_largest_cosines():
    model = fitted(MODELS["fm"](), PAIRS)
    vectors = model.factors_[[model.feature_names_.index(f"item={item}") for item in ITEMS["item"]]]
    cosines = vectors @ vectors[5] / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vectors[5])
    found = model.similar_items(105, 4)
    assert found["similar"].to_list() == (100 + np.argsort(-cosines)[1:5]).tolist()
    np.testing.assert_allclose(found["score"], -np.sort(-cosines)[1:5], atol=1e-5)
    with pytest.raises(fw.FieldwiseError, match="'5' is unknown"):
        model.similar_items(5)


def test_folding_in_for_a_regressor_is_the_gaussian_posterior_mean():
    model = fitted(MODELS["fm"]().set_params(max_epochs=30), PAIRS.drop("device"))
    seen, names = PAIRS.filter(user="u3").with_columns(user=pl.lit("new")), model.feature_names_
    thetas = np.column_stack([model.factors_, model.coef_])
    known = thetas[[names.index(f"user={user}") for user in USERS["user"]]]
    items = thetas[[names.index(f"item={item}") for item in ITEMS["item"]]]
    design, offsets = np.column_stack([items[:, :-1], np.ones(30)]), model.intercept_ + items[:, -1]
    rated, prior, noise = seen["item"].to_numpy() - 100, np.cov(known.T), model.history_[-1]["train_loss"] ** 2
    A, residuals = design[rated], seen["y"].to_numpy() - offsets[rated] - design[rated] @ known.mean(0)
    theta = known.mean(0) + prior @ A.T @ np.linalg.solve(A @ prior @ A.T + noise * np.eye(len(A)), residuals)
    found = model.recommend("new", 30, seen=seen, include_seen=True).sort("item")
    np.testing.assert_allclose(found["score"], offsets + design @ theta, atol=5e-3)
    with pytest.warns(fw.FieldwiseWarning, match="has no column 'y'"):
        model.recommend("new", seen=seen.drop("y"))


@pytest.mark.parametrize("name", ["logistic", "gibbs", "probit"])
def test_a_folded_in_user_gets_the_tastes_of_its_rows(name):
    model = fitted(MODELS[name]().set_params(max_epochs=40), PAIRS)
    user = np.linalg.norm(TRUTH, axis=1).argmax()
    for sign in (1, -1):
        seen = pl.DataFrame({"user": "new", "item": ITEMS["item"][:18], "y": sign * TRUTH[user, :18]})
        found = model.recommend("new", 30, seen=seen.with_columns(pl.col("y") > 0) if is_classifier(model) else seen)
        assert np.corrcoef(found["score"], sign * TRUTH[user, found["item"].to_numpy() - 100])[0, 1] > 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 0}, "top must be a whole number"),
        ({"context": {"devise": "phone"}}, "'devise' is not among .* 'device'"),
        ({"context": "phone"}, "context must be a dict"),
        ({"keep": ["title"]}, "Give their table too"),
        ({"candidates": [100, None]}, "row 1, column 'item': an empty cell is no id"),
        ({"candidates": {"item": [1], "price": ["dear"]}}, "'dear' is not a number"),
        ({"candidates": {"item": [1], "score": [1]}, "keep": ["score"]}, "two columns named 'score'"),
        ({"users": {"name": ["u1"]}}, "has no column 'user'"),
        ({"user": "u1"}, "user and item name columns"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        model.recommend(**options)


def test_only_an_fm_has_vectors_and_id_columns_are_checked_before_the_fit():
    with pytest.raises(fw.FieldwiseError, match="vectors only in an FM"):
        user_vectors(fitted(MODELS["ffm"]())._model, None, None, None, 1)
    for ids, message in (({"user": "user"}, "Name both"), ({"user": "who", "item": "item"}, "no column 'who'")):
        with pytest.raises(fw.FieldwiseError, match=message):
            fitted(fw.FMRegressor(**ids))


def test_the_command(model, cli):
    model.save("m.fw")
    ITEMS.select("item", title=pl.lit("=1+1")).write_csv("items.csv")
    out = cli("recommend", "m.fw", "--for", "u1", "u2", "--top", 3, "--context", "device=desk").out
    assert_same_lists(pl.read_csv(io.StringIO(out)), model.recommend(["u1", "u2"], 3, context={"device": "desk"}))
    USERS.write_csv("users.csv")
    cli("recommend", "m.fw", "users.csv", "--candidates", "items.csv", "--keep", "title", "-o", "lists.csv")
    assert set(pl.read_csv("lists.csv")["title"]) == {"'=1+1"}
    assert len(pl.read_csv("lists.csv")) == len(model.recommend())
    assert cli("recommend", "m.fw", "--like", 105).out.startswith("item,similar,rank,score\n105,")
    assert "would be lost" in cli("recommend", "m.fw", "users.csv", "-o", "users.csv", status=2).err
    assert "Training had no user 'u99'" in cli("recommend", "m.fw", "--for", "u1", "u99").err
    assert "COLUMN=VALUE" in cli("recommend", "m.fw", "--context", "desk", status=2).err
