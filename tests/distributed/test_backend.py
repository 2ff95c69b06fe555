"""What is merged from the shards is what one machine learns."""

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from support import clicks

import fieldwise as fw
from fieldwise.distributed.shard import Shard
from fieldwise.features.coders.numbers import Sample
from fieldwise.tables.delimited import DelimitedFile


def every_kind(n_rows=900):
    rng = np.random.default_rng(0)
    table = clicks(n_rows).with_columns(
        row_id=pl.Series([f"r{i}" for i in range(n_rows)]),
        shop=pl.Series([f"s{int(value)}" for value in rng.pareto(0.4, n_rows)]),
        tags=pl.Series(["|".join(rng.choice(list("abcdefg"), rng.integers(4))) for _ in range(n_rows)]),
        words=pl.Series([f"buy w{rng.integers(400)} now" for _ in range(n_rows)]),
        seen=pl.Series([f"i{rng.integers(30)}|i{rng.integers(30)}" for _ in range(n_rows)]),
        vector=pl.Series(["1|2|3" if i == 5 else None for i in range(n_rows)]),
        when=1.7e9 + 5000.0 * rng.permutation(n_rows),
    )
    columns = {
        "price": fw.Numeric(),
        "score": fw.Binned(n_bins=9),
        "shop": fw.Categorical(min_count=3),
        "hashed": fw.Categorical(source="user", hash_size=8),
        "tags": fw.MultiValued(separator="|"),
        "words": fw.Text(),
        "item": fw.Categorical(),
        "seen": fw.Sequence(vocabulary="item"),
        "vector": fw.Vector(separator="|"),
        "when": fw.Timestamp(),
        "earlier": fw.History(user="user", item="item", time="when"),
        "ever": fw.History(user="user", item="item", mode="all"),
        "town": fw.SideTable(pl.DataFrame({"city": ["Oslo", "Lima"], "size": ["s", "l"]}), "city"),
        "pair": fw.Cross("shop", "city"),
    }
    return table, columns


@pytest.mark.parametrize(("n_workers", "suffix"), [(2, "csv"), (5, "parquet")])
def test_the_encoder_is_one_machines(fit_on, tmp_path, n_workers, suffix):
    table, columns = every_kind()
    for i, part in enumerate([table[:500], table[500:510], table[510:]]):
        getattr(part, f"write_{suffix}")(tmp_path / f"{i}.{suffix}")
    alone, shared = (fit_on(n, tmp_path / f"*.{suffix}", columns=columns, max_epochs=1) for n in (0, n_workers))
    assert shared.encoder.describe() == alone.encoder.describe()
    assert shared.encoder.feature_names() == alone.encoder.feature_names()
    np.testing.assert_equal(*(model.encoder.encode(next(model.batches(table))).state() for model in (shared, alone)))
    assert shared.encoder.left_out == {"row_id": "unique to each row"}
    assert (shared.target, shared.layout) == (alone.target, alone.layout)
    for name in ("n_rows", "target_mean", "baseline_loss"):
        assert shared.summary[name] == pytest.approx(alone.summary[name])
    np.testing.assert_allclose(shared.optimizer["counts"], alone.optimizer["counts"])
    assert shared.optimizer["n_steps"] == 900


def test_sparse_ids_and_their_scales_are_merged(fit_on):
    matrix = scipy.sparse.random_array((300, 500), density=0.01, random_state=np.random.default_rng(0)) * 5
    alone, shared = (fit_on(n, matrix, np.arange(300) % 2, fields=np.arange(500) % 3) for n in (0, 3))
    np.testing.assert_equal(shared.encoder.state(), alone.encoder.state())


def test_quantile_edges_of_unlike_shards_are_within_a_hundredth_in_rank():
    rng, merged = np.random.default_rng(0), Sample()
    shards = [rng.lognormal(shift, 1, size) for shift, size in [(0, 900_000), (3, 20_000), (-2, 200_000)]]
    for values in shards:
        (sample := Sample()).add(values)
        merged.merge(sample)
    everything = np.sort(np.concatenate(shards))
    ranks = np.searchsorted(everything, merged.quantile_edges(32)) / len(everything)
    assert ranks == pytest.approx(np.arange(1, 32) / 32, abs=0.01)
    assert (merged.least, merged.most, merged.n_seen) == (everything[0], everything[-1], len(everything))


def test_labels_that_no_one_shard_has_both_of(fit_on, tmp_path):
    for label in ("no", "yes"):
        clicks(100).with_columns(clicked=pl.lit(label)).write_csv(tmp_path / f"{label}.csv")
    model = fit_on(2, tmp_path / "*.csv")
    assert (model.target.labels, model.summary["target_mean"]) == (("no", "yes"), 0.5)


@pytest.mark.parametrize("split", [{}, {"validation_time": "when"}, {"validation_group": "user"}])
def test_held_out_rows_and_scaling_are_one_machines(fit_on, split):
    table = clicks(1000).drop("clicked").with_columns(when=np.arange(1000), weight=np.arange(1000) % 3)
    alone, shared = (fit_on(n, table, "score", weight="weight", early_stopping=True, **split) for n in (0, 3))
    for name, value in alone.optimizer["scaling"].items():
        assert shared.optimizer["scaling"][name] == pytest.approx(value)
    if split:
        assert shared.summary["n_valid_rows"] == alone.summary["n_valid_rows"]
        assert shared.summary["baseline_loss"] == pytest.approx(alone.summary["baseline_loss"])
    else:
        assert shared.summary["n_valid_rows"] == pytest.approx(alone.summary["n_valid_rows"], rel=0.2)
    assert shared.summary["refitted"]


def test_the_driver_reads_no_rows(fit_on, remote, tmp_path, monkeypatch):
    readers, inside, batches = [], [], DelimitedFile.batches

    class Watched(remote):
        def call(self, *arguments):
            inside.append(True)
            result = super().call(*arguments)
            inside.pop()
            return result

    monkeypatch.setattr(DelimitedFile, "batches", lambda *given: readers.append(bool(inside)) or batches(*given))
    clicks(300).drop("score").write_csv(path := tmp_path / "clicks.csv")
    model = fit_on(Watched(2), path, valid=path, l2="auto", user="user", item="item")
    assert readers and all(readers)
    assert "interactions" in model.extras


def test_the_search_sees_every_shard(fit_on, monkeypatch):
    from fieldwise.training.tuning import search

    seen, choose = [], search.choose
    monkeypatch.setattr(search, "choose", lambda problem, *rest: seen.append(problem) or choose(problem, *rest))
    model = fit_on(4, clicks(400).drop("score"), l2="auto", early_stopping=True)
    assert [problem.unsplit().train.whole.weights.sum() for problem in seen] == [400]
    assert model.chosen["l2"] > 0


def test_a_bad_cell_on_any_worker_is_named_by_file_and_line(fit_on, tmp_path):
    clicks(100).write_csv(tmp_path / "a.csv")
    (tmp_path / "b.csv").write_text(clicks(100).write_csv() + "u1,i1,Oslo,1,1,\n")
    with pytest.raises(fw.FieldwiseError, match=r"b\.csv, line 102"):
        fit_on(3, tmp_path / "*.csv")


def test_warnings_about_columns_reach_the_driver(fit_on):
    with pytest.warns(fw.FieldwiseWarning, match="numbers with a unit"):
        fit_on(2, clicks(100).with_columns(price=pl.format("${}", "price")))


def test_no_rows(fit_on, tmp_path):
    (tmp_path / "empty.csv").write_text("user,clicked\n")
    with pytest.raises(fw.FieldwiseError, match="has no rows"):
        fit_on(2, tmp_path / "empty.csv")


def test_a_file_that_changes_before_a_replacement_reads_it(fit_on, remote, tmp_path):
    clicks(300).write_csv(path := tmp_path / "clicks.csv")
    losses = [True]

    def lose(worker, method):
        if method == Shard.learn.__name__ and losses:
            clicks(300, seed=1).write_csv(path)
            return losses.pop()

    with pytest.raises(fw.FieldwiseError, match="changed during the fit"):
        fit_on(remote(2, lose), path)


def test_workers_notice_the_order_and_read_again_with_the_crosses_that_are_found(fit_on):
    rng, row = np.random.default_rng(0), np.arange(3000)
    ids = dict(zip("abc", rng.choice(["x", "y"], (3, 3000)), strict=True))
    parity = sum(own == "x" for own in ids.values()) % 2
    rows = pl.DataFrame(ids | {"day": row // 30, "y": parity + rng.normal(0, 0.3, 3000)})
    with pytest.warns(fw.FieldwiseWarning, match="in order of 'day'"):
        model = fit_on(2, rows, "y", l2="auto", linear_l2=1.0, dropout=0.0, early_stopping=True)
    assert model.encoder.field_names == ["a", "b", "c", "a×b×c"] and model.summary["loss"] < 0.35
