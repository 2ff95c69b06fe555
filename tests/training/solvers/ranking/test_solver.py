import json
import pickle
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.metrics import ndcg_score
from sklearn.model_selection import GridSearchCV, ShuffleSplit

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.kernels.sgd.updates import DECAY, FACTOR_ACCUMULATOR, WEIGHT, WEIGHT_ACCUMULATOR
from fieldwise.rows import ranges
from fieldwise.training import checkpoints
from fieldwise.training.data import dataset
from fieldwise.training.data.interactions import Interactions
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Resolved
from fieldwise.training.solvers.ranking import sampled
from fieldwise.training.solvers.ranking.choices import Positives
from fieldwise.training.solvers.ranking.problem import RankingProblem, encode
from fieldwise.training.solvers.ranking.sampled import SampledSolver
from fieldwise.training.solvers.ranking.sampling import Groups, chances_of, draw_groups, draw_negatives
from fieldwise.training.solvers.ranking.sides import Sides

IDS = {"user": "user", "item": "item"}
FIXED = IDS | {"n_factors": 8, "max_epochs": 12, "early_stopping": False}
LOSSES = ["softmax", "warp", "bpr"]


def tastes(n_rows=3000, seed=0, n_items=200):
    """Four in five rows have an item of their user's own kind. An id's kind is its remainder by 5."""
    rng = np.random.default_rng(seed)
    users, items = rng.integers(150, size=n_rows), rng.integers(n_items, size=n_rows)
    return pl.DataFrame({"user": users, "item": np.where(rng.random(n_rows) < 0.8, items // 5 * 5 + users % 5, items)})


def own_kind(lists):
    return (lists["user"] % 5 == lists["item"] % 5).mean()


def same_bits(one, other):
    return np.array_equal(one.factors_, other.factors_) and np.array_equal(one.coef_, other.coef_)


@pytest.fixture(scope="module")
def model():
    return fw.FMRanker(**FIXED).fit(tastes())


@pytest.mark.parametrize("group_size", [1, 3])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_follows_the_finite_differences_of_its_loss(loss, group_size, monkeypatch):
    monkeypatch.setattr(sampled, "group_size_for", lambda *_: group_size)
    rows = tastes(500, n_items=800).with_columns(pl.col("user") % 20, device=pl.int_range(500) % 2)
    rows = rows.with_columns(tags=pl.format("a{}|b{}", pl.col("item") % 3, pl.col("item") % 4))
    table, rng = Positives(Labelled.of(rows, "item"), "user", "item"), np.random.default_rng(0)
    encoder = fw.FMRanker(**FIXED | {"max_epochs": 1}).fit(rows)._model.encoder
    settings = Resolved(n_factors=3, learning_rate=100.0, l2=0, loss=loss)
    sides = Sides(encoder, Interactions.of(table, "user", "item", encoder), 1)
    with closing(dataset.Store()) as store:
        train = encode(sides, table, store, None, settings, QUIET)[0]
        problem = RankingProblem(encoder, None, train, None, sides=sides, all_rows=None)
        solver, chunk = SampledSolver(problem, settings), next(problem.chunks())
    chunk.weights[:] = rng.uniform(0.5, 2, 500)
    order, firsts, sizes = draw_groups(chunk.query_keys, group_size, rng)
    groups = Groups.of(chunk, order, firsts[:18], sizes[:18])
    batch = chunk.take(order[ranges(firsts[:18], sizes[:18])])
    assert sizes[:18].max() == group_size
    negatives = draw_negatives(solver.chances, 1, solver.n_negatives, rng)
    assert solver.chances.min() < 1
    theta = rng.normal(0, 0.5, (encoder.n_features, 4)).astype(np.float32).astype(float)

    def dense(rows):
        matrix = np.zeros((len(rows), encoder.n_features))
        np.add.at(matrix, (rows.row_of_entries(), rows.features), rows.values)
        return matrix

    whole_rows = (
        dense(batch.queries)[:, None]
        + dense(sides.items)[np.column_stack([batch.items, negatives.repeat(len(batch), 0)])]
    )
    counts = ~np.array([np.isin(negatives[0], problem.liked.take(np.array([user])).features) for user in batch.users])

    def losses(theta):
        v, chances = theta[:, :3], solver.chances[negatives[0]]
        scores = whole_rows @ theta[:, 3] + (((whole_rows @ v) ** 2).sum(2) - whole_rows**2 @ (v**2).sum(1)) / 2
        d = scores[:, 1:] - scores[:, :1]
        if loss == "softmax":
            return np.log1p((counts * np.exp(d) / chances).sum(1))
        if loss == "bpr":
            return (counts * np.logaddexp(0, d)).sum(1) / counts.sum(1)
        ahead = counts & (d > -1)
        return np.log1p((ahead / chances).sum(1)) * (ahead * (1 + d)).sum(1) / np.maximum(ahead.sum(1), 1)

    solver.factors[:, :3], solver.scalars[:, WEIGHT], solver.scalars[:, DECAY] = theta[:, :3], theta[:, 3], 0
    solver.scalars[:, [WEIGHT_ACCUMULATOR, FACTOR_ACCUMULATOR]] = 1e10  # so that the step is 1e-3 of the gradient
    np.testing.assert_allclose(solver.learn(groups, negatives), losses(theta), rtol=1e-4)
    gradient = (theta - np.column_stack([solver.factors[:, :3], solver.scalars[:, WEIGHT]])) * 1e3
    for direction in rng.normal(size=(4, *theta.shape)):
        slope = batch.weights @ (losses(theta + 1e-7 * direction) - losses(theta - 1e-7 * direction)) / 2e-7
        assert (gradient * direction).sum() == pytest.approx(slope, abs=0.02)


def test_negatives_are_distinct_and_come_with_their_stated_chances():
    chances = chances_of(np.append(1 / np.arange(1, 60), 0), 16)
    negatives = draw_negatives(chances, 20_000, 16, np.random.default_rng(0))
    assert chances.max() == 1 and chances.sum() == pytest.approx(16)
    assert (np.diff(np.sort(negatives)) > 0).all()
    np.testing.assert_allclose(np.bincount(negatives.ravel(), minlength=60) / 20_000, chances, atol=0.015)


def test_the_logq_correction_recovers_log_popularity():
    rng, shares = np.random.default_rng(0), 1 / np.arange(10, 410)
    rows = {"user": np.arange(30_000), "item": rng.choice(400, 30_000, p=shares / shares.sum())}
    lists = fw.FMRanker(**FIXED | {"n_factors": 0, "max_epochs": 8}).fit(rows).recommend(-1, 400).sort("item")
    assert np.polyfit(np.log(np.bincount(rows["item"])), lists["score"], 1)[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_finds_tastes_with_the_same_bits_on_any_threads(loss):
    rows = tastes().with_columns(device=pl.int_range(3000) % 3, genre=pl.format("g{}", pl.col("item") % 7))
    one, three = (fw.FMRanker(**IDS, loss=loss, n_factors=8, max_epochs=15, n_jobs=n).fit(rows) for n in (1, 3))
    assert same_bits(one, three) and one.history_ == three.history_
    assert own_kind(one.recommend()) > 0.9


def test_a_user_with_most_of_the_items_has_no_negatives_among_them():
    rows = {"user": [0] * 5000 + [1, 1], "item": [*range(5000), 0, 1]}
    assert (
        fw.FMRanker(**FIXED | {"max_epochs": 1}).fit(rows, None, [1] * 5000 + [1e-9] * 2).history_[0]["train_loss"]
        < 1e-3
    )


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
        assert result[prefix + "mrr"] == pytest.approx((hits.any(1) / (hits.argmax(1) + 1)).mean())
    assert (result["rows"], result["skipped_rows"], result["lists"]) == (len(usable), 402 - len(usable), len(own))
    with pytest.raises(fw.FieldwiseError, match="Evaluate on held-out rows"):
        model.evaluate(train)


def test_a_context_steers_the_list():
    def moods(seed):
        return tastes(seed=seed).with_columns(mood=pl.format("m{}", pl.col("user") % 5), user=pl.int_range(3000) % 300)

    model = fw.FMRanker(**IDS, n_factors=8, max_epochs=10).fit(moods(0))
    assert (model.recommend(context={"mood": "m2"})["item"] % 5 == 2).mean() > 0.9
    assert model.evaluate(moods(1), per_row=True)["recall"] > 0.15  # by chance 0.05


def test_a_history_steers_the_list_and_never_holds_the_answer():
    rng = np.random.default_rng(0)
    steps = rng.integers(50, size=(300, 1)) + np.arange(6)
    rows = pl.DataFrame({"user": np.arange(1800) // 6, "item": steps.ravel() % 50, "day": np.arange(1800) % 6})
    columns = {"past": fw.History("user", "item", "day"), "day": fw.Ignore()}
    model = fw.FMRanker(**IDS, columns=columns, l2=0.3, max_epochs=15, validation_time="day").fit(rows)
    assert (model.recommend(top=1).sort("user")["item"].to_numpy() == (steps[:, -1] + 1) % 50).mean() > 0.8


def test_cold_users_and_items_are_ranked_by_what_describes_them():
    users, items = (
        pl.DataFrame({name: range(300)}).with_columns(kind=pl.format("k{}", pl.first() % 5)) for name in IDS
    )
    columns = {"users": fw.SideTable(users, "user"), "items": fw.SideTable(items, "item")}
    model = fw.FMRanker(**FIXED, columns=columns).fit(tastes())
    assert own_kind(model.recommend(range(200, 300), candidates=range(200, 300))) > 0.95


def test_a_new_user_is_folded_in_from_three_items(model):
    seen = pl.DataFrame({"user": np.repeat(range(500, 505), 3), "item": np.arange(15).reshape(3, 5).T.ravel()})
    lists = model.recommend(range(500, 505), seen=seen)
    assert own_kind(lists) > 0.9 > 0.4 > own_kind(model.recommend(range(500, 505)))
    assert lists.join(seen, ["user", "item"]).is_empty()
    assert model.recommend(7, seen=seen).equals(model.recommend(7))


def test_updates_learn_new_ids_and_survive_saving(model, tmp_path):
    first, second = tastes(900, 1).with_columns(pl.col("user") + 150), tastes(300, 2, n_items=220)
    direct = pickle.loads(pickle.dumps(model)).partial_fit(first)
    assert own_kind(direct.recommend(first["user"].unique())) > 0.7
    direct.save(tmp_path / "m.fw")
    assert same_bits(fw.load(tmp_path / "m.fw").partial_fit(second), direct.partial_fit(second))
    assert direct.recommend(top=300).join(pl.concat([tastes(), first, second]), ["user", "item"]).is_empty()
    assert set(direct.item_vectors()["item"]) >= set(second["item"])
    assert clone(model).partial_fit(first).n_iter_ == 1


def test_rows_without_a_target_above_zero_or_a_weight_are_not_there(model):
    rows = pl.concat([tastes(), tastes(500, 1, n_items=300)]).with_columns(clicked=pl.int_range(3500) < 3000)
    assert same_bits(clone(model).fit(rows, "clicked"), model)
    assert same_bits(clone(model).fit(rows.drop("clicked"), sample_weight=rows["clicked"].cast(int) * 4), model)


def test_rows_that_are_kept_on_disk_teach_the_same_tastes(model, monkeypatch):
    for name, value in {"RESIDENT_BYTES": 0, "BUFFER_BYTES": 50_000, "_PIECE_ENTRIES": 1000}.items():
        monkeypatch.setattr(dataset, name, value)
    assert own_kind(clone(model).fit(tastes()).recommend()) > 0.9


def test_an_interrupted_fit_goes_on_to_the_same_bits(tmp_path, monkeypatch):
    ranker, epoch, calls = fw.FMRanker(4, **IDS, max_epochs=4, solver="adagrad"), SampledSolver.epoch, []
    whole = clone(ranker).fit(tastes())

    def failing(self, *arguments):
        calls.append(arguments[0])
        if len(calls) == 7:
            raise KeyboardInterrupt
        return epoch(self, *arguments)

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    monkeypatch.setattr(SampledSolver, "epoch", failing)
    with pytest.raises(KeyboardInterrupt):
        ranker.set_params(checkpoint=tmp_path / "c").fit(tastes())
    assert same_bits(ranker.fit(tastes()), whole) and calls[7] == 3


def test_tiny_tables_validation_sets_and_grid_search():
    assert fw.FMRanker(**IDS).fit({"user": [1], "item": ["a"]}).recommend(2)["item"].to_list() == ["a"]
    stopped = fw.FMRanker(8, **IDS, l2=0.6).fit(tastes(), eval_set=tastes(500, 1))
    assert 1 - min(r["valid_loss"] for r in stopped.history_) == pytest.approx(
        stopped.evaluate(tastes(500, 1), top=50)["ndcg"]
    )
    search = GridSearchCV(fw.FMRanker(**FIXED), {"n_factors": [0, 8]}, cv=ShuffleSplit(1, random_state=0))
    assert search.fit(tastes()).best_params_ == {"n_factors": 8}


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"item": None}, None, "Name both"),
        ({"item": "user"}, None, "cannot hold both"),
        ({"loss": "hinge"}, None, "loss must be one of"),
        ({"learning_rate": 1000}, None, "diverged"),
        ({"columns": {"both": fw.Cross("user", "item")}}, None, "'both' depends on both"),
        ({"columns": {"had": fw.History("user", "item", mode="all")}}, None, "holds each row's own item"),
        ({"columns": {"item": fw.Ignore()}}, None, "Nothing describes the items"),
        ({}, {"user": [1, 2], "item": [3, None]}, "row 1, column 'item': an empty cell is no id"),
        ({}, {"user": [], "item": []}, "has no rows"),
    ],
)
def test_mistakes_are_named(options, rows, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.FMRanker(**FIXED | options).fit(rows or tastes(300))


def test_the_commands(cli):
    tastes().write_csv("train.csv")
    tastes(500, 1).write_csv("test.csv")
    train = "train", "train.csv", "--task", "ranking", "--user", "user", "--item", "item"
    assert "for popularity" in cli(*train, "--loss", "warp", "--factors", 8, "--epochs", 8, "-o", "m.fw").out
    result = json.loads(cli("evaluate", "m.fw", "test.csv", "--json", "--top", 20).out)
    assert result["top"] == 20 and result["ndcg"] > 2 * result["popularity_ndcg"]
    Path("again.toml").write_text(cli("inspect", "m.fw", "--config").out)
    cli("train", "train.csv", "--config", "again.toml", "--no-early-stopping", "-o", "again.fw")
    assert same_bits(fw.load("again.fw"), fw.load("m.fw")) and fw.load("m.fw").loss == "warp"
    scores = cli("predict", "m.fw", "test.csv").out.split()[1:]
    np.testing.assert_allclose(list(map(float, scores)), fw.load("m.fw").predict("test.csv"))
    cli("update", "m.fw", "test.csv", "-o", "new.fw")
    assert same_bits(fw.load("new.fw"), fw.load("m.fw").partial_fit("test.csv"))
    assert "l1 does not apply to ranking" in cli(*train, "--l1", 1, "-o", "x.fw", status=2).err


def test_movielens_lists_are_well_ahead_of_popularity(real_data):
    folder = real_data / "movielens-small"
    rows = pl.read_csv(folder / "train.csv.gz").sample(fraction=1, shuffle=True, seed=0)
    model = fw.FMRanker(user="userId", item="movieId", early_stopping=False, max_epochs=16).fit(rows[16_000:])
    result = model.evaluate(rows[:16_000])
    assert result["ndcg"] > 1.4 * result["popularity_ndcg"]
