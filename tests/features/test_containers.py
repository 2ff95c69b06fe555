"""One value is one feature, whatever holds it: generated tables go through every container, for fit and for predict."""

import json
import unicodedata
import uuid
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import QUICK, entries

import fieldwise as fw

N_ROWS = 120
DECLARED = {name: fw.Categorical() for name in ("dose", "lot", "batch", "rate", "switch")} | {"share": fw.Binned()}
DECLARED |= {"slot": fw.Categorical(source="lot", hash_size=50), "past": fw.History("shop_id", "town", "at")}


def generated(seed):
    """A Polars frame with a column of each awkward sort, some of whose cells are missing."""
    rng = np.random.default_rng(seed)

    def column(values, dtype=None, has_nulls=True):
        picks = pl.Series(rng.integers(len(values), size=N_ROWS))
        return pl.Series(values, dtype=dtype).gather(picks.scatter(rng.choice(N_ROWS, 9 * has_nulls), None))

    start, words = datetime(2024, 3, 1), ["the", "box", "came", "late", "Good", "déjà", "none", "poor,"]
    return pl.DataFrame(
        {
            "shop_id": column(rng.integers(-5, 10**12, 9)),
            "code": column(["007", "7", "1e5", "12345678901234567890", "4.1", "4.10"]),
            "town": column(["Zürich", "São Paulo", "東京", 'a "b", c', "서울"]),
            "country": column(["NA", "DE", "FR", "ZA"]),
            "plan": column(["None", "Basic", "Gold"]),
            "dose": column(rng.integers(1, 99, 9) * 10.0 ** rng.choice([-9, -6, -5, -1, 0, 20, 30], 9)),
            "lot": column([start + timedelta(hours=12 * n, microseconds=500 * (n == 3)) for n in range(6)]),
            "batch": column([date(2024, 3, day) for day in range(1, 6)]),
            "rate": column(rng.integers(1, 999, 9) / 100, pl.Float32),
            "switch": column([True, False]),
            "flag": column([True, False]),
            "share": column(rng.integers(1, 20, 30) / 10, pl.Float32),
            "latitude": column(40.7 + rng.normal(0, 0.01, 60), pl.Float32),
            "price": column(rng.lognormal(3, 1, 60).round(4)),
            "at": column([start + timedelta(seconds=int(s)) for s in rng.integers(10**7, size=60)], has_nulls=False),
            "tags": column([["red", "wool"], ["Zürich"], ["7", "a b"], []]),
            "review": column([" ".join(rng.choice(words, 9)) for _ in range(200)]),
        }
    )


def containers(table, folder):
    frame, rows = table.to_pandas(), table.to_dicts()
    joined = table.with_columns(pl.col("tags").list.join("|"))
    joined.write_csv(folder / "polars.csv")
    joined.to_pandas().to_csv(folder / "pandas.csv", index=False)
    table.write_ndjson(folder / "polars.jsonl")
    decomposed = (unicodedata.normalize("NFD", json.dumps(row, default=str, ensure_ascii=False)) for row in rows)
    (folder / "python.jsonl").write_text("\n".join(decomposed), encoding="utf-8")
    table.write_parquet(folder / "polars.parquet")
    frame.to_parquet(folder / "pandas.parquet")
    held = {"polars": table, "pandas": frame, "arrow": table.to_arrow(), "dicts": rows}
    held |= {"pandas of arrow": table.to_pandas(use_pyarrow_extension_array=True)}
    held |= {"dicts of pandas": frame.to_dict("records"), "columns": table.to_dict(as_series=False)}
    return held | {path.name: path for path in folder.iterdir()}


def test_every_pairing_of_containers_scores_alike(tmp_path):
    table, y = generated(seed=1), np.random.default_rng(0).normal(size=N_ROWS)
    held = containers(table, tmp_path)
    reference = fw.FMRegressor(**QUICK, columns=DECLARED).fit(table, y)
    expected, features = reference.predict(table), reference.encode(table)["feature"]
    assert {"country=NA", "country=<missing>", "plan=None", "code=4.1", "code=4.10", "code=007"} <= set(features)
    assert not features.filter(~features.str.starts_with("review")).str.contains("<rare>").any()
    for fitted_on, rows in held.items():
        model = fw.FMRegressor(**QUICK, columns=DECLARED).fit(rows, y)
        assert model.feature_names_ == reference.feature_names_, fitted_on
        for scored, others in held.items():
            np.testing.assert_allclose(model.predict(others), expected, atol=1e-6, err_msg=f"{fitted_on}, {scored}")
    one_by_one = [reference.predict(row)[0] for row in held["dicts"][:20]]
    np.testing.assert_allclose(one_by_one, expected[:20], atol=1e-6)


def features(kind, trained, scored):
    """The first feature of each of `scored`, in a model of `trained`."""
    model = fw.FMRegressor(**QUICK, columns={"x": kind}).fit({"x": trained}, np.arange(len(trained)) % 3)
    return model.encode({"x": scored})["feature"].to_list()


def test_bytes_are_their_text_or_their_uuid():
    key = uuid.uuid5(uuid.NAMESPACE_OID, "a")
    trained = pa.array([b"k0", key.bytes, b"\xff\x00"], pa.binary())
    assert features(fw.Categorical(), [uuid.UUID(int=7)], [uuid.UUID(int=7).bytes]) == [f"x={uuid.UUID(int=7)}"]
    expected = ["x=k0", f"x={key}", "x=ff00"]
    for scored in ["k0", key, "ff00"], list(map(repr, trained.to_pylist())), trained.to_pylist():
        assert features(fw.Categorical(), trained, scored) == expected


def test_a_decimal_is_its_number_at_any_scale_and_width():
    amounts, huge = [Decimal("1.5"), Decimal("2")], [Decimal(10**40), Decimal(10**40 + 1)]
    forms = [
        pa.array(amounts, pa.decimal128(9, 1)),
        pa.array(amounts, pa.decimal256(50, 3)),
        [1.5, 2.0],
        ["1.50", "2.00"],
    ]
    for trained in forms[0], forms[2], forms[3]:
        assert all(features(fw.Categorical(), trained, scored) == ["x=1.5", "x=2"] for scored in forms)
    assert features(fw.Categorical(), pd.Series(huge), pa.array(huge)) == [f"x={number}" for number in huge]


def test_a_new_version_is_not_taken_for_an_old_one():
    assert features(fw.Categorical(), ["4.1", "4.2"], ["4.10"]) == ["x=<rare>"]


@pytest.mark.parametrize(
    ("values", "is_missing"),
    [
        (["NA", "", "DE", "FR"], False),
        (["None", "", "Basic", "Gold"], False),
        (["NA", "", "Oslo", "Lima"], True),
        (["None", "", "7", "8"], True),
        (["NA", "DE", "FR"], True),  # as R writes, and as pandas reads
    ],
)
def test_a_marker_is_a_value_if_it_looks_like_one_beside_empty_cells(values, is_missing):
    assert features(fw.Categorical(), values, values[:1]) == ["x=<missing>" if is_missing else f"x={values[0]}"]


def test_a_side_table_may_have_the_key_na():
    countries = fw.SideTable({"x": ["NA", "DE", "FR"], "zone": ["south", "north", "north"]}, "x")
    model = fw.FMRegressor(**QUICK, columns={"about": countries}).fit({"x": ["NA", "DE"]}, [1, 2])
    namibia, missing = entries(model, [{"x": "NA"}, {"x": None}])
    assert "about.zone=south" in namibia and "about.zone=south" not in missing


def test_a_ranker_knows_a_user_in_either_spelling():
    rows = {"user": ["Zoé", "Zoe\u0301", "Ann", "Ann"], "item": ["hat", "cap", "hat", "scarf"]}
    model = fw.FMRanker(2, user="user", item="item", max_epochs=2, early_stopping=False).fit(rows)
    assert model.recommend(["Zoé", "Zoe\u0301"], 3)["item"].to_list() == ["scarf", "scarf"]


def test_floats_too_large_for_ids_are_reported():
    with pytest.warns(fw.FieldwiseWarning, match=r"'x' holds ids above 2\*\*53"):
        features(fw.Categorical(), [2**60 + 1, 2**60 + 2], [float(2**60)])


def test_amounts_may_be_grouped_by_spaces():
    texts = ["1 425,16", "12\u202f000", "-1\xa0000\xa0000.5", "1'425.16", "425,5", "0,125"]
    model = fw.FMRegressor(**QUICK, columns={"x": fw.Numeric(scale=False)}).fit({"x": [0, 1]}, [0, 1])
    np.testing.assert_allclose(model.encode({"x": texts})["value"], [1425.16, 12e3, -1000000.5, 1425.16, 425.5, 0.125])
    for doubtful in "1,425", "14 25":
        with pytest.raises(fw.FieldwiseError, match="is not a number"):
            model.predict({"x": doubtful})


@pytest.mark.parametrize("time", [1710513000_000, 1710513000_000_000, 1710513000_000_000_000, 2024031514, 24031514])
def test_a_time_may_be_in_any_unit_or_in_digits(time):
    found = features(fw.Timestamp(parts=["hour", "weekday", "month"]), [time] * 2, [str(time), "2024-03-15 14:30"])
    assert found == ["x.hour=14", "x.weekday=Fri", "x.month=3"] * 2


def test_milliseconds_near_1970_are_known_by_their_column():
    days = pl.Series([date(1950, 2, 1), date(1970, 7, 1), date(1990, 9, 1)])
    for trained in days, days.dt.epoch("ms"):
        assert features(fw.Timestamp(parts=["month"]), trained, days.dt.epoch("ms")[1:2]) == ["x.month=7"]


def test_durations_are_seconds_also_as_pandas_writes_them(tmp_path):
    frame = pd.DataFrame({"wait": pd.to_timedelta([-1, 0.25, 7, 50], "h"), "y": [1, 2, 3, 4]})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    typed, text = (fw.FMRegressor(**QUICK).fit(rows, "y") for rows in (frame, tmp_path / "rows.csv"))
    assert typed.columns_ == text.columns_ == {"wait": fw.Numeric()}
    np.testing.assert_array_equal(typed.predict(tmp_path / "rows.csv"), text.predict(frame))


def test_an_arrow_extension_type_is_read_as_it_is_stored():
    months = pa.Table.from_pandas(pd.DataFrame({"x": pd.period_range("2024-01", periods=2, freq="M")}))["x"]
    assert features(fw.Categorical(), months, months) == ["x=648", "x=649"]


def test_numbers_too_small_for_times_are_reported():
    with pytest.warns(fw.FieldwiseWarning, match="give Timestamp a format"):
        features(fw.Timestamp(), [31122024, 15032024], [31122024])


def test_a_history_compares_dates_with_milliseconds():
    rows = {"user": ["a", "a"], "item": ["hat", "cap"], "at": [1710513000_000, 1710599400_000]}
    model = fw.FMRegressor(**QUICK, columns={"past": fw.History("user", "item", "at")}).fit(rows, [1, 2])
    found = model.encode([{"user": "a", "item": "hat", "at": "2024-03-16"}]).filter(field="past")
    assert found["feature"].to_list() == ["past=hat"]


def test_spark_vectors_are_their_dense_lists():
    vectors = [{"type": 0, "size": 3, "indices": [2], "values": [0.5]}, {"type": 1, "values": [1.0, 0.0, -2.0]}, None]
    table = pa.table({"x": pa.array(vectors)})
    model = fw.FMRegressor(**QUICK).fit(table, [1, 2, 3])
    for rows in table, table.to_pandas(), table.to_pylist(), [{"x": x} for x in ([0, 0, 0.5], [1, 0, -2], None)]:
        assert entries(model, rows) == [{"x[2]": 0.5}, {"x[0]": 1, "x[2]": -2}, {}]
    assert model.predict({"x": vectors[0]})[0] == model.predict(table)[0] and len(model.explain(table))
    for change, message in ({"indices": [3]}, "outside"), ({"indices": []}, "an index for each"), ({"size": 4}, "of 3"):
        with pytest.raises(fw.FieldwiseError, match=f"row 0, column 'x'.*{message}"):
            model.predict([{"x": vectors[0] | change}])


def test_a_series_or_a_dict_is_one_row():
    frame = pd.DataFrame({"town": ["a", "b", "a"], "price": [1.5, 2.0, 7.0]})
    model = fw.FMRegressor(**QUICK).fit(frame, [1, 2, 3])
    assert model.predict(frame.iloc[1]) == model.predict(frame[1:2])
    assert model.explain(frame.iloc[1].to_dict()).equals(model.explain(frame[1:2]))


def test_columns_labelled_by_numbers_are_matched_by_label():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=[10, 20])
    model = fw.FMRegressor(**QUICK).fit(frame, frame[10])
    for rows in frame[[20, 10]], frame.to_numpy(), frame.set_axis([0, 1], axis=1):
        np.testing.assert_array_equal(model.predict(rows), model.predict(frame))
    with pytest.warns(fw.FieldwiseWarning, match="by position"):
        model.predict(frame.set_axis([10, 30], axis=1))
