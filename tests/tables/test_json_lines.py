"""JSON Lines give what the same rows give as a frame, or a message with the line."""

import gzip
import json
from pathlib import Path

import pytest
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.tables import text
from fieldwise.tables.sources import open_table

TABLE = clicks(120).drop("score")
TABLE[3, "price"] = None
ROWS = TABLE.to_dicts()
CLEAN = TABLE.write_ndjson()


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="rows.jsonl"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def cells(source):
    table = open_table(source)
    batches = list(table.batches(table.names))
    return {name: [cell for batch in batches for cell in batch.columns[name].to_list()] for name in table.names}


VARIANTS = {
    "rows.jsonl": CLEAN,
    "part-0.json": CLEAN,
    "no-suffix": CLEAN,
    "rows.ndjson.gz": gzip.compress(CLEAN.encode()),
    "windows.jsonl": "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
    "blank-lines.jsonl": "\n" + CLEAN.replace("\n", "\n \n", 5),
    "nulls-left-out.jsonl": lines_of({key: value for key, value in row.items() if value is not None} for row in ROWS),
    "nan.jsonl": CLEAN.replace("null", "NaN"),
    "key-order.jsonl": lines_of(dict(reversed(row.items())) if i % 2 else row for i, row in enumerate(ROWS)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_hold_the_cells_of_the_frame(name):
    assert cells(saved(VARIANTS[name], name)) == TABLE.to_dict(as_series=False)


def test_a_fit_is_that_on_the_frame():
    on_file, on_frame = (fw.FMClassifier(**QUICK).fit(rows, "clicked") for rows in (saved(CLEAN), TABLE))
    assert on_file.decision_function("rows.jsonl").tolist() == on_frame.decision_function(TABLE).tolist()


def test_a_key_may_first_appear_in_a_late_chunk_or_another_part(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_LENGTH", 20)
    rows = [{"a": 1}] * 9 + [{"a": 2, "b": "x"}]
    expected = {"a": [1] * 9 + [2], "b": [None] * 9 + ["x"]}
    assert cells(saved(lines_of(rows))) == expected
    saved(lines_of(rows[:9]), "part-0.json"), saved("", "part-1.json"), saved(lines_of(rows[9:]), "part-2.json")
    assert cells("part-*") == expected


@pytest.mark.parametrize("other", [1.5, "x", True, 10**40])
def test_long_ids_stay_exact_beside_any_other_value(other):
    ids = cells(saved(lines_of({"id": value} for value in (2**53 + 1, other))))["id"]
    assert str(ids[0]) == str(2**53 + 1)


@pytest.mark.parametrize("last", [0.5, float("nan")], ids=["by Polars", "by the json module"])
def test_objects_become_columns_but_spark_vectors_stay_whole(last):
    dense = {"type": 1, "values": [0.5, 2.0]}
    rows = [{"user": {"id": 7, "geo": {"city": "Oslo"}}, "v": dense, "tags": ["a"]}, {"user": {"id": 8}, "x": last}]
    found = cells(saved(lines_of(rows)))
    assert (found["user.id"], found["user.geo.city"], found["tags"]) == ([7, 8], ["Oslo", None], [["a"], None])
    assert found["v"] == [{"size": None, "indices": None} | dense, None]


def test_a_bad_value_is_named_by_its_line():
    model = fw.FMClassifier(**QUICK).fit(TABLE, "clicked")
    with pytest.raises(fw.FieldwiseError, match="line 5, column 'price': 'free'"):
        model.predict(saved("\n\n" + lines_of([*ROWS[:2], ROWS[2] | {"price": "free"}])))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[:-9], "line 120 is not JSON"),
        (CLEAN + "3\n", "line 121: '3' is not an object"),
        (json.dumps(ROWS), "line 1.*not an object.*lines=True"),
        (json.dumps(ROWS, indent=2), "line 1 is not JSON.*lines=True"),
        (CLEAN.encode("utf-16-le"), "--encoding"),
        ("\n", "is empty"),
    ],
    ids=["cut", "number", "array", "indented", "utf-16", "empty"],
)
def test_a_fault_is_named(content, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        cells(saved(content))
