import json
import pickle
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from ranking_support import FIXED, IDS, SOLVERS, own_kind, same_bits, tastes
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, ShuffleSplit

import fieldwise as fw
from fieldwise.training import checkpoints
from fieldwise.training.data import dataset
from fieldwise.training.solvers.ranking.ials import IALSSolver
from fieldwise.training.solvers.ranking.sampled import SampledSolver


@pytest.fixture(scope="module", params=SOLVERS)
def model(request):
    return fw.FMRanker(**FIXED, solver=request.param).fit(tastes())


def test_a_context_steers_the_list():
    def moods(seed):
        return tastes(seed=seed).with_columns(mood=pl.format("m{}", pl.col("user") % 5), user=pl.int_range(3000) % 300)

    model = fw.FMRanker(**IDS, n_factors=8, max_epochs=10, effort="low").fit(moods(0))
    assert (model.recommend(context={"mood": "m2"})["item"] % 5 == 2).mean() > 0.9
    assert model.evaluate(moods(1), per_row=True)["recall"] > 0.15  # by chance 0.05


def test_a_history_steers_the_list_and_never_holds_the_answer():
    rng = np.random.default_rng(0)
    steps = rng.integers(50, size=(300, 1)) + np.arange(6)
    rows = pl.DataFrame({"user": np.arange(1800) // 6, "item": steps.ravel() % 50, "day": np.arange(1800) % 6})
    columns = {"past": fw.History("user", "item", "day"), "day": fw.Ignore()}
    model = fw.FMRanker(**IDS, columns=columns, l2=0.3, max_epochs=15, validation_time="day").fit(rows)
    assert (model.recommend(top=1).sort("user")["item"].to_numpy() == (steps[:, -1] + 1) % 50).mean() > 0.8


@pytest.mark.parametrize("solver", SOLVERS)
def test_cold_users_and_items_are_ranked_by_what_describes_them(solver):
    users, items = (
        pl.DataFrame({name: range(300)}).with_columns(kind=pl.format("k{}", pl.first() % 5)) for name in IDS
    )
    columns = {"users": fw.SideTable(users, "user"), "items": fw.SideTable(items, "item")}
    model = fw.FMRanker(**FIXED, solver=solver, columns=columns).fit(tastes())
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


@pytest.mark.parametrize(("solver", "failing_call"), [("adagrad", 7), ("ials", 7), ("auto", 7), ("auto", 27)])
def test_an_interrupted_fit_goes_on_to_the_same_bits(tmp_path, monkeypatch, solver, failing_call):
    ranker, calls = fw.FMRanker(4, **IDS, max_epochs=4, solver=solver), []

    def counted(epoch):
        def run(self, *arguments):
            calls.append(arguments[0])
            if len(calls) == failing_call and self.settings.checkpoint:
                raise KeyboardInterrupt
            return epoch(self, *arguments)

        return run

    for solver_class in SampledSolver, IALSSolver:
        monkeypatch.setattr(solver_class, "epoch", counted(solver_class.epoch))
    whole, n_epochs = clone(ranker).fit(tastes()), len(calls)
    calls.clear()
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    with pytest.raises(KeyboardInterrupt):
        ranker.set_params(checkpoint=tmp_path / "c").fit(tastes())
    assert same_bits(ranker.fit(tastes()), whole) and len(calls) <= n_epochs + 4


def test_a_matrix_of_users_by_items_is_its_pairs_with_their_counts(model, cli):
    rows, test = (
        tastes().group_by("user", "item").len().sort("user", "item"),
        tastes(300, 1).unique().sort("user", "item"),
    )
    matrix = scipy.sparse.coo_array((np.ones(3000), tastes().to_numpy().T))
    test_matrix = scipy.sparse.csr_array((np.ones(len(test)), test.to_numpy().T))
    fitted = clone(model).set_params(user=None, item=None).fit(matrix)
    assert same_bits(fitted, clone(model).fit(rows, sample_weight="len"))
    assert fitted.evaluate(test_matrix) == fitted.evaluate(test)
    assert fitted.recommend(seen=test_matrix[:9]).equals(fitted.recommend(seen=test.filter(pl.col("user") < 9)))
    scipy.sparse.save_npz("plays.npz", matrix)
    flags = "--task", "ranking", "--solver", model.solver, "--factors", 8, "--epochs", 12, "--no-early-stopping"
    cli("train", "plays.npz", *flags, "-o", "m.fw")
    assert same_bits(fw.load("m.fw"), fitted)
    assert same_bits(fw.load("m.fw").partial_fit(test), fitted.partial_fit(test_matrix))
    for value in -1, np.nan:
        with pytest.raises(fw.FieldwiseError, match=r"row 1, column 0: .* is no count"):
            clone(model).fit(scipy.sparse.csr_array([[1, 0], [value, 1]]))
    Path("cut.npz").write_bytes(Path("plays.npz").read_bytes()[:200])
    assert "Cannot read cut.npz" in cli("train", "cut.npz", *flags, "-o", "x.fw", status=2).err


def test_tiny_tables_validation_sets_and_grid_search():
    assert fw.FMRanker(**IDS).fit({"user": [1], "item": ["a"]}).recommend(2)["item"].to_list() == ["a"]
    stopped = fw.FMRanker(8, **IDS, l2=0.6, effort="low").fit(tastes(), eval_set=tastes(500, 1))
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
        ({"solver": "gibbs"}, None, "must be one of 'auto', 'adagrad', 'ials'"),
        ({"confidence": 3}, None, "confidence is a setting of iALS"),
        ({"solver": "ials", "loss": "bpr"}, None, "iALS has its own loss"),
        ({"solver": "ials", "learning_rate": 0.1}, None, "does not apply to iALS"),
        ({"solver": "ials", "n_factors": 0}, None, "at least one factor"),
        ({"solver": "ials", "columns": {"user": fw.Ignore()}}, None, "needs a vector for each user"),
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
