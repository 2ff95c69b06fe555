"""A file as people save it gives the clean file's result, or a message that names the cause."""

import gzip
import re
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.tables import text

TABLE = clicks(120).drop("score").with_columns(pl.col("city").replace("Lima", "Liège"))
TABLE[3, "price"] = None
CLEAN = TABLE.write_csv()
HEADER, *LINES = CLEAN.splitlines()


def joined(lines, header=HEADER):
    return "\n".join([header, *lines]) + "\n"


VARIANTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted": TABLE.write_csv(quote_style="always"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "no last newline": CLEAN.rstrip(),
    "spaces": CLEAN.replace(",", " , "),
    "blank lines": "\n" + joined([*LINES[:9], "", "  ", *LINES[9:], ""]),
    "upper-case header": joined(LINES, HEADER.upper()),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "pandas index": TABLE.to_pandas().to_csv(),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "column order": TABLE.select(TABLE.columns[::-1]).write_csv(),
    "labels as floats": joined([line + ".0" for line in LINES]),
    **{f"missing as {mark}": TABLE.write_csv(null_value=mark) for mark in ("NA", "NULL", "nan", "?", "#N/A")},
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="rows.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def fitted(source, target="clicked"):
    return fw.FMClassifier(**QUICK).fit(source, target)


@pytest.fixture(scope="module")
def clean():
    return fitted(TABLE)


def assert_as_clean(source, clean):
    expected = clean.decision_function(TABLE).tolist()
    assert clean.decision_function(source).tolist() == expected
    assert fitted(source).decision_function(TABLE).tolist() == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_train_and_predict_as_the_clean_file(variant, clean):
    assert_as_clean(saved(VARIANTS[variant]), clean)


def test_gzip_and_a_named_encoding(clean):
    assert_as_clean(saved(gzip.compress(CLEAN.encode()), "rows.csv.gz"), clean)
    assert_as_clean(fw.Files(saved(CLEAN.encode("utf-16")), encoding="utf-16"), clean)


def test_rows_of_separators_alone_teach_nothing(clean):
    with pytest.warns(fw.FieldwiseWarning, match="line 122 has only empty cells"):
        assert (fitted(saved(CLEAN + ",,,,\n,,,,\n")).factors_ == clean.factors_).all()


def test_a_row_of_totals_is_pointed_out(clean):
    with pytest.warns(fw.FieldwiseWarning, match="line 122 looks like a row of totals"):
        clean.predict(saved(CLEAN + "Total,,,1200.5,57\n"))


def test_several_files_match_their_columns_by_name(clean):
    saved(TABLE[:50].write_csv(), "part-1.csv")
    saved(TABLE[50:].select(TABLE.columns[::-1]).write_csv(separator=";"), "part-2.csv")
    for source in "part-*.csv", ["part-1.csv", Path("part-2.csv")]:
        assert clean.decision_function(source).tolist() == clean.decision_function(TABLE).tolist()


def test_without_a_header_columns_go_by_position(clean):
    with_target = fw.Files(saved("\n".join(LINES)), header=False)
    without = fw.Files(saved(TABLE.drop("clicked").write_csv(include_header=False), "new.csv"), header=False)
    numbered = TABLE.rename({name: f"x{i}" for i, name in enumerate(TABLE.columns)})
    expected = clean.decision_function(TABLE), fitted(numbered, "x4").decision_function(numbered)
    for model, scores in zip((clean, fitted(with_target, "x4")), expected, strict=True):
        for source in with_target, without:
            assert model.decision_function(source).tolist() == scores.tolist()


def test_a_quoted_cell_may_span_lines_and_chunks(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_LENGTH", 37)
    table = TABLE.with_columns(city='a "b",\n' + pl.col("city"))
    model = fitted(table)
    assert model.decision_function(saved(table.write_csv())).tolist() == model.decision_function(table).tolist()


def test_ids_keep_their_identity():
    ids = ["7", "007", "16777216", "16777217", "12345678901234567890", "12345678901234567891"]
    path = saved("user_id,clicked\n" + "".join(f"{id_},{i % 2}\n" for i, id_ in enumerate(ids * 3)))
    model = fitted(path)
    assert sorted(model.feature_names_[1:]) == sorted(f"user_id={id_}" for id_ in ids)
    assert model.decision_function(pd.read_csv(path, dtype=str)).tolist() == model.decision_function(path).tolist()
    for column in [7], [7.0, None], ["7"], ["7.0"], [7, "x"]:
        assert model.encode(pd.DataFrame({"user_id": column}))["feature"][0] == "user_id=7"


def with_cell(line, column, cell):
    cells = LINES[line - 2].split(",")
    cells[column] = cell
    return joined([*LINES[: line - 2], ",".join(cells), *LINES[line - 1 :]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16"), "--encoding"),
        (CLEAN.encode("utf-16-le"), "--encoding"),
        (with_cell(40, 3, "unknown"), "line 40, column 'price': 'unknown' is not a number"),
        (with_cell(40, 3, "inf"), "line 40, column 'price': 'inf' is infinite"),
        (with_cell(40, 3, '"1,234.5"'), "line 40, column 'price'.*thousands"),
        (with_cell(40, 4, ""), "line 40, column 'clicked'.*no target"),
        (with_cell(40, 4, "maybe"), "'maybe'.*line 40"),
        (with_cell(40, 2, "Oslo,Norway"), "line 40 has 6 cells"),
        (with_cell(40, 2, '"Oslo'), "line 40 has a stray or unclosed quote"),
        ("Who,,Where,,\n" + CLEAN, "header has two lines"),
        (CLEAN[:-9], "line 121 has"),
        ("Clicks in May\n" + CLEAN, "title above the header"),
        ("\n".join(LINES), "--no-header"),
        (joined(LINES, HEADER.replace("item", "user")), "two columns named 'user'"),
        ("price;clicked\n77.516;1\n950;0\n", "'77.516' may group thousands"),
        ("", "is empty"),
        (HEADER, "no rows"),
        ("x" * (2**24 + 9), "longer than the limit"),
        (",".join(map(str, range(50_001))), "the limit is 50,000"),
    ],
    ids=lambda value: re.sub(r"\W+", "-", str(value)[:20]),
)
def test_a_fault_is_named(content, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fitted(saved(content))


def test_files_that_cannot_be_read_are_named():
    TABLE.write_parquet("whole.parquet")
    cases = {
        saved(gzip.compress(CLEAN.encode())[:-30], "cut.csv.gz"): "not a whole gzip",
        saved(Path("whole.parquet").read_bytes()[:-30], "cut.parquet"): "not a whole Parquet",
        saved("", "book.xlsx"): "Save it as CSV",
        "absent.csv": "No file matches",
        ".": "is a folder",
    }
    for path, message in cases.items():
        with pytest.raises(fw.FieldwiseError, match=message):
            fitted(path)
