import gzip

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fieldwise.distributed.parts import split_table
from fieldwise.distributed.sgd.rounds import round_ends, rows_by_round
from fieldwise.rows import Rows
from fieldwise.tables.sources import open_table
from fieldwise.training.data import dataset
from fieldwise.training.data.dataset import Dataset, Examples, Piece, Store


def write(path, ids):
    frame = pl.DataFrame({"id": ids, "note": 'two\n"lines"'}, schema={"id": int, "note": str})
    if path.suffix == ".parquet":
        frame.write_parquet(path)
    else:
        path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(frame.write_csv().encode()))
    return path


def ids_of(part):
    return [int(value) for batch in part.batches(["id"]) for value in batch.columns["id"]]


@given(
    sizes=st.lists(st.integers(1, 300), min_size=1, max_size=7),
    suffix=st.sampled_from([".csv", ".csv.gz", ".parquet"]),
    n_workers=st.integers(1, 9),
)
def test_every_row_goes_to_one_worker(tmp_path_factory, sizes, suffix, n_workers):
    folder, ends = tmp_path_factory.mktemp("parts"), np.cumsum(sizes)
    paths = [write(folder / f"{i}{suffix}", np.arange(ends[i] - size, ends[i])) for i, size in enumerate(sizes)]
    parts = split_table(open_table(paths), n_workers)
    assert len(parts) == n_workers
    assert sorted(row for part in parts for row in ids_of(part)) == list(range(ends[-1]))


@pytest.mark.parametrize("sizes", [[4000], [3500, 500], [100, 3000, 900]])
def test_fewer_files_than_workers_are_shared_evenly(tmp_path, sizes):
    paths = [write(tmp_path / f"{i}.csv", np.arange(size) + 1000) for i, size in enumerate(sizes)]
    assert [len(ids_of(part)) for part in split_table(open_table(paths), 4)] == pytest.approx([1000] * 4, rel=0.2)


def test_enough_files_are_dealt_out_whole(tmp_path):
    paths = [write(tmp_path / f"{day}.csv", np.full(100 + day, day)) for day in range(6)]
    assert [set(ids_of(part)) for part in split_table(open_table(paths), 3)] == [{0, 3}, {1, 4}, {2, 5}]


def test_a_period_in_the_rows_does_not_sort_them_to_workers():
    for part in split_table(open_table({"id": np.arange(4000) % 4}), 4):
        assert np.bincount(ids_of(part)) == pytest.approx([250] * 4, abs=10)


@pytest.mark.parametrize("n_rows", [1, 7, 5000])
def test_rounds_use_every_row_once_across_chunks(monkeypatch, n_rows):
    for name, value in {"RESIDENT_BYTES": 0, "BUFFER_BYTES": 20_000, "_PIECE_ENTRIES": 256}.items():
        monkeypatch.setattr(dataset, name, value)
    train = Dataset.of(Examples(Rows.of(np.arange(n_rows)), np.zeros(n_rows), np.ones(n_rows)))
    ends = round_ends(train, 4, epoch=1)
    rounds = list(rows_by_round(train, ends, np.random.default_rng(0)))
    assert len(rounds) == len(ends) - 1
    assert sorted(row for runs in rounds for chunk, order in runs for row in chunk.rows.features[order]) == list(
        range(n_rows)
    )


def test_rounds_grow_and_stay_within_memory():
    train = Dataset(Store(), [Piece(0, 10**9, 39 * 10**9, 39 * 10**9)])
    first, second = (np.diff(round_ends(train, 16, epoch)) * 10**9 / 16 for epoch in (1, 2))
    assert first[0] == pytest.approx(64, rel=0.01)
    assert 2**24 < 39 * first.max() <= 2**25
    assert 2**24 < 39 * second[0] <= 2**25
