"""Coded columns hold the very cells that were written, whatever the size of chunks and of hash tables."""

import csv
import gzip
import io
import random

import numpy as np
import polars as pl
import pytest

import fieldwise as fw
from fieldwise.features.vocabulary import texts_from, texts_state
from fieldwise.tables import ahead, coded, file_table, text
from fieldwise.tables.ahead import map_ahead
from fieldwise.tables.coded import Coded, written_out
from fieldwise.tables.sources import open_table

CELLS = ["", "a", "a\0", "é", "12345678", "123456789", "x12345678", 'say "hi"', '"', "a,b", "two\nlines", "\n", "\t"]
CELLS += ["w" * 63, "w" * 64, "w" * 200, "w" * 100 + "v" + "w" * 99, "a\n\nb," * 30]


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(file_table, "_BYTES_TO_READ_AHEAD", 0)
    monkeypatch.setattr(ahead, "thread_count", lambda _: 3)


@pytest.mark.parametrize("seed", range(24))
def test_csv_is_read_as_the_csv_module_reads_it(seed, tmp_path, monkeypatch, threads):
    rng = random.Random(seed)
    monkeypatch.setattr(text, "CHUNK_LENGTH", rng.choice([1, 50, 700, 10**5]))
    monkeypatch.setattr(text, "_ROOM_FOR_A_LINE", 80)
    monkeypatch.setattr(coded, "_MOST_SLOTS", rng.choice([2, 16, 2**10]))
    names, written = [f"c{i}" for i in range(rng.choice([1, 2, 5]))], io.StringIO()
    rows = [[rng.choice(CELLS[1:]), *rng.choices(CELLS, k=len(names) - 1)] for _ in range(80)]
    writer, lines = csv.writer(written, lineterminator="\n", quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])), []
    for row in [names, *rows]:
        written.write("\n" * (rng.random() < 0.1))
        lines.append(written.getvalue().count("\n") + 1)
        writer.writerow(row)
    content = written.getvalue()[: rng.choice([None, -1])].replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    encoding, path = rng.choice(["utf-8", "utf-8", "utf-16"]), tmp_path / rng.choice(["t.csv", "t.csv.gz"])
    data = content.encode("utf-8-sig" if encoding == "utf-8" and seed % 2 else encoding)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)

    batches = list(open_table(fw.Files(path, separator=",", encoding=encoding)).batches(names))
    read = [[cell or "" for cell in row] for batch in batches for row in pl.DataFrame(dict(batch.columns)).rows()]
    assert read == rows
    assert [line for batch in batches for line in batch.positions] == lines[1:]


def test_a_fault_in_a_later_chunk_is_named_by_its_line(tmp_path, monkeypatch, threads):
    faults = {
        "u.csv": (b"a,b\n" + b"1,2\n" * 200 + b'1,"2"3\n' + b"1\n" * 50, "line 202 has a stray"),
        "v.csv": (b"a,b\n" + b"1,2\n" * 20_000 + b"\xff,2\n", "not utf-8"),
        "t.svm": (b"1 2:1\n" * 201 + b"1 2:x\n" + b"1 y\n" * 50, "line 202: cannot read '2:x'"),
    }
    for name, (content, message) in faults.items():
        monkeypatch.setattr(text, "CHUNK_LENGTH", len(content) // 12)
        (tmp_path / name).write_bytes(content)
        with pytest.raises(fw.FieldwiseError, match=message):
            list(open_table(tmp_path / name).batches([]))


@pytest.mark.parametrize("most_slots", [16, 2**12])
@pytest.mark.parametrize(
    "values",
    [
        pl.Series(["", None, "a", "twelve bytes", "more than twelve bytes", "more than twelve bytes!"]),
        pl.Series([0, None, -1, 2**63 - 1]),
        pl.Series([0, 2**64 - 1, 2**63], dtype=pl.UInt64),
        pl.Series([True, False, None]),
        pl.Series(["b", None, "a"], dtype=pl.Categorical),
        pl.Series(["b", None, "a"], dtype=pl.Enum(["a", "b"])),
    ],
    ids=lambda values: str(values.dtype.base_type()),
)
def test_a_coded_column_is_its_cells(values, most_slots, monkeypatch):
    monkeypatch.setattr(coded, "_MOST_SLOTS", most_slots)
    rng = np.random.default_rng(0)
    series = values.gather(rng.integers(len(values), size=6000))[7:]
    column, rows = Coded.of(series), rng.permutation(5000)[:9]
    for own, expected in [
        (column, series),
        (column.gather(rows), series.gather(rows)),
        (Coded.end_to_end([column.gather(rows), column]), pl.concat([series.gather(rows), series])),
    ]:
        assert written_out(own).to_list() == expected.to_list()
        assert own.firsts.tolist() == np.unique(own.codes, return_index=True)[1].tolist() == sorted(own.firsts)
    assert len(column.values) == len(values)


def test_work_ahead_fails_where_map_would():
    def items():
        yield from (4, 2, 0, 1)
        raise KeyError

    results = map_ahead(lambda item: 4 // item, items(), 8)
    assert (next(results), next(results)) == (1, 2)
    with pytest.raises(ZeroDivisionError):
        next(results)
    results = map_ahead(abs, items(), 8)
    assert [next(results) for _ in range(4)] == [4, 2, 0, 1]
    with pytest.raises(KeyError):
        next(results)


def test_saved_texts_come_back_and_broken_ones_are_refused():
    for texts in [], [""], ["é", "", "more than twelve bytes", ""]:
        assert texts_from(texts_state(pl.Series(texts, dtype=pl.String))).to_list() == texts
    for data, lengths in (b"\xff", [1]), ("é".encode(), [1, 1]), (b"ab", [3, 2**64 - 1]), (b"ab", [1]):
        with pytest.raises(ValueError, match="utf-8|lengths"):
            texts_from({"text": np.frombuffer(data, np.uint8), "lengths": np.array(lengths, np.uint64)})
