"""Records must give the batch encoder's entries bit for bit, and its errors word for word."""

import sys
import weakref
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from estimator_suite import every_kind
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import clicks

import fieldwise as fw
from fieldwise.features.encoder import Encoder
from fieldwise.features.records import encoder as records
from fieldwise.features.records import readers, values
from fieldwise.features.records.encoder import for_records
from fieldwise.tables.cells import MISSING_MARKERS, canonical
from fieldwise.tables.sources import open_table

MISSING = [None, float("nan"), "", "  ", " NULL ", *MISSING_MARKERS, *map(str.upper, MISSING_MARKERS)]
IDS = [7, 7.0, "7", "7.00", " 7", "007", -0.0, 4.5, "4.50", 1e-7, 1e22, 16777217, 10**20, 10**40, True, "TRUE", "False"]
IDS += ["i1", " i1\t", "\xa0i1", "\x1fi1", "u3", "Oslo", "Rome", "Zürich", "a\0b", "٧.0", "never seen", ["i1"]]
IDS += [np.int64(7), np.float32(7), np.float32(0.1), np.str_("i1"), np.True_, date(2024, 1, 2), Decimal("7.0")]
NUMBERS = [8, 10.0, 12, 7.999999, -3, 0, 1e6, -1e30, 1e39, 10**400, 2**53 + 1, float("inf"), True, np.float32(9.1)]
NUMBERS += ["9.5", " 9.5 ", "1e1", "−3", "1_0", "٧", "1,5", "true", "cheap", Decimal("9.5"), [1], date(2024, 1, 2)]
TIMES = [datetime(2024, 1, 9, 5, 6, 7, 891234), datetime(2024, 1, 9, tzinfo=UTC), date(2024, 1, 9), date(1960, 1, 9)]
TIMES += ["2024-01-09", "2024-01-09T23:30:00Z", "2024-01-09 23:30:00.25+02:00", "2024-01-09T23:30:00-11:30", True]
TIMES += ["2024-02-30", "2024-01-09T24:00:00", "9 January 2024", "01/02/2024", 1704800000, "1704800000.5", 1.7e12, -5]
TIMES += ["2024-01-09T05:06:07.891999", "9999-12-31T23:59:59", "2024-01-09T23:59:60"]
LISTS = [[], ["a", "b"], ("b", "a", "b"), ["a", None, " ", "n/a", "new"], [7, "7", 7.0], {"a"}, np.array(["a", "i1"])]
LISTS += ["a|b", " a | b ||", "i1|i2|i3|i4|i1", "['a', 'b']", "7.0", 7, [["a"]], [True], [4.5]]
VECTORS = [[1, 2, 3], [0, None, 0.5], np.float32([0.1, 0.2, 0]), "1|2|3", "1||x", "[1, 2, 3]", [], [1], [1, 2, 1e39]]
TEXTS = ["Red shoes, red HAT!", "none", "none of_it 7.0", "ＲＥＤ 靴", 7, "true", "\x1c"]
ODD = dict.fromkeys(["user", "item", "city", "code"], IDS) | {"price": NUMBERS, "count": NUMBERS, "at": TIMES}
ODD |= {"tags": LISTS, "seen": LISTS, "picture": VECTORS, "title": TEXTS}


@pytest.fixture(scope="module")
def table():
    X, columns = every_kind(clicks(200).drop("score", "clicked"))
    codes = ["7", "007", "4.5", "true", "false", "", "16777217", "100000000000000000000", "Zürich", "1e-7"]
    X = X.with_columns(code=pl.Series(codes * 20), count=np.arange(200) ** 2 % 97)
    return X, columns | {
        "code": fw.Categorical(),
        "count": fw.Numeric(log=True),
        "bare": fw.Numeric(source="count", scale=False),
        "both": fw.Vector(source=["price", "count"]),
        "at": fw.Timestamp(parts=["hour", "elapsed", "day_number"]),
        "numbers": fw.Cross("raw_price", "count", "code"),
        "lists": fw.Cross("tags", "items.brand", "user"),
    }


def learnt(X, columns):
    table = open_table(X)
    encoder = Encoder.plan(table, columns)
    encoder.learn(table.batches)
    return encoder


@pytest.fixture(scope="module")
def encoder(table):
    return learnt(*table)


def outcome(encode):
    try:
        return {name: array.tolist() for name, array in encode().state().items()}
    except fw.FieldwiseError as error:
        return str(error)


def assert_same(encoder, rows):
    expected = outcome(lambda: encoder.encode(next(open_table(rows).batches(encoder.sources))))
    assert outcome(lambda: for_records(encoder).encode(rows)) == expected, rows


def test_every_kind_is_encoded_alike_and_without_polars(table, encoder, monkeypatch):
    monkeypatch.setattr(records, "batch_of", None)
    rows = table[0].to_dicts()
    assert_same(encoder, rows)
    assert_same(encoder, rows[:1])
    assert {type(coder) for coder in encoder.coders} >= set(readers.READERS)


@pytest.mark.parametrize("column", ODD)
def test_each_odd_value(table, column):
    X, columns = table
    readers = {"user": ["rated"], "item": ["item", "items"], "at": ["at", "past"], "seen": ["seen", "item"]}
    readers |= {"price": ["price", "raw_price", "both"], "count": ["count", "bare"]}
    kept = {name: columns[name] for name in readers.get(column, [column])}
    encoder = learnt(X, dict.fromkeys(X.columns, fw.Ignore()) | kept)
    for value in ODD[column] + MISSING:
        assert_same(encoder, [X.row(3, named=True) | {column: value}])


@settings(max_examples=50)
@given(st.data())
def test_odd_values_in_company(table, encoder, data):
    rows = table[0].slice(data.draw(st.integers(0, 190)), data.draw(st.integers(1, 3))).to_dicts()
    for column in data.draw(st.sets(st.sampled_from(list(ODD)), min_size=1, max_size=2)):
        for row in rows:
            row[column] = data.draw(st.sampled_from(ODD[column] + MISSING[:3]))
    assert_same(encoder, rows)


@pytest.mark.parametrize(
    "kind",
    [
        fw.Text(source="title", char_ngrams=2),
        fw.Text(source="title", word_pairs=True),
        fw.MultiValued(source="title", separator=" ", normalize="sqrt"),
        fw.MultiValued(source="picture", weights="picture"),
        fw.Sequence(source="seen", max_length=2),
        fw.Timestamp(source="day", format="%Y-%d-%m"),
    ],
)
def test_options_of_kinds(table, kind):
    X = table[0].with_columns(day=pl.col("at").dt.strftime("%Y-%d-%m"))
    assert_same(learnt(X, dict.fromkeys(X.columns, fw.Ignore()) | {"field": kind}), X.head(12).to_dicts())


def test_many_numbers_round_alike(table):
    X = table[0].select("price", "count")
    encoder = learnt(X, {"price": fw.Numeric(), "count": fw.Numeric(log=True), "bins": fw.Binned(source="count")})
    rng = np.random.default_rng(0)
    numbers = rng.standard_cauchy(3000) * 10.0 ** rng.integers(-8, 17, 3000)
    assert_same(encoder, [{"price": x, "count": x} for x in [*numbers.tolist(), *range(100)]])


@given(st.lists(st.text(" \t\x1c\x85.-0٧7aNnulTRUE\\/", max_size=6) | st.text(max_size=3), min_size=30))
@example([f"{chr(code)}7.0" for code in range(sys.maxunicode) if chr(code).isspace()])
def test_spelling_is_canonical(texts):
    assert list(map(values.tidy, texts)) == canonical(pl.Series(texts)).to_list()


@given(st.lists(st.floats(1e-4, 9e14) | st.floats(-9e14, -1e-4), min_size=30))
def test_floats_are_spelled_alike(numbers):
    batch = next(open_table({"x": numbers}).batches(["x"]))
    assert list(map(values.text_of, numbers)) == batch.cells("x").texts().to_list()


@pytest.mark.parametrize("name", ["criteo", "adult", "amazon-access"])
def test_real_rows_typed_and_as_text(real_data, name):
    path = next((real_data / name).glob("train.csv*"))
    typed, text = (pl.read_csv(path, n_rows=1500, infer_schema_length=length) for length in (1500, 0))
    encoder = learnt(typed.head(1000), {})
    for rows in typed, text:
        assert_same(encoder, rows.tail(500).to_dicts())


def test_its_tables_go_with_the_encoder(table):
    encoder = learnt(table[0].select("user"), {})
    assert for_records(encoder) is for_records(encoder)
    for_records(encoder).split(frozenset(["user"]))
    slots = weakref.ref(for_records(encoder).lexicon.slots)
    del encoder
    assert slots() is None
