"""Files as pipelines write them: folders of parts, partitions, compression and other separators."""

import bz2
import lzma
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.tables.output import write_frames
from fieldwise.tables.sources import open_table

TABLE = clicks(120).drop("score").sort("city", maintain_order=True)
WRITERS = {"parquet": pl.DataFrame.write_parquet, "csv": pl.DataFrame.write_csv, "json": pl.DataFrame.write_ndjson}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pl.DataFrame):
        WRITERS[name.rpartition(".")[2]](content, name)
    else:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def cells(source):
    table = open_table(source)
    batches = list(table.batches(table.names))
    return {name: [cell for batch in batches for cell in batch.columns[name].to_list()] for name in table.names}


def fitted(source):
    return fw.FMClassifier(**QUICK).fit(source, "clicked")


@pytest.fixture(scope="module")
def clean():
    return fitted(TABLE)


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_partitioned_folder_trains_and_scores_as_its_table(suffix, clean):
    for (city,), rows in TABLE.partition_by("city", as_dict=True, include_key=False).items():
        for number, part in enumerate(rows.iter_slices(15)):
            saved(f"log/city={city}/part-{number}.{suffix}", part)
            saved(f"log/city={city}/.part-{number}.{suffix}.crc", b"crc\0\xfe")
    saved("log/_SUCCESS", "")
    expected = clean.decision_function(TABLE).tolist()
    assert fitted("log").decision_function(TABLE).tolist() == expected
    as_a_shell_would = sorted(Path("log").glob("*")), sorted(Path("log").glob("*/part*"))
    for source in "log", "log/*", "log/**", f"log/*/*.{suffix}", *as_a_shell_would:
        assert clean.decision_function(source).tolist() == expected
    assert clean.decision_function("log/city=Lima").tolist() == expected[: (TABLE["city"] == "Lima").sum()]


def test_partition_values_are_decoded_and_typed_as_their_files():
    for folder in "day=1/at=a%2Fb", "day=2/at=__HIVE_DEFAULT_PARTITION__":
        saved(f"log/{folder}/0.parquet", pl.DataFrame({"x": [5]}))
    assert cells("log") == {"x": [5, 5], "day": [1, 2], "at": ["a/b", None]}


def test_a_folder_that_was_spelled_out_is_no_column_and_a_file_s_own_column_wins():
    assert cells(saved("runs/seed=1/train.csv", "x,y\n1,2\n")) == {"x": ["1"], "y": ["2"]}
    saved("log/x=9/0.csv", "x,y\n1,2\n")
    assert cells("log") == {"x": ["1"], "y": ["2"]}


def test_small_files_are_one_batch_whose_rows_know_their_file(clean):
    for number, part in enumerate(TABLE.iter_slices(4)):
        saved(f"log/part-{number:02}.csv", part)
    saved("log/part-99.csv", "")
    assert [len(batch) for batch in open_table("log").batches(["user"])] == [120]
    saved("log/part-17.csv", TABLE[:4].with_columns(price=pl.Series(["1", "2", "free", "4"])))
    with pytest.raises(fw.FieldwiseError, match="part-17.csv, line 4, column 'price'"):
        clean.predict("log")


def test_parts_keep_their_own_types_and_decimal_marks(clean):
    for number, values in enumerate([[None], [2**53 + 1], [None], [0.5], ["x"]]):
        saved(f"log/{number}.parquet", pl.DataFrame({"id": values}))
    assert cells("log") == {"id": [None, 2**53 + 1, None, 0.5, "x"]}
    saved("text/0.csv", TABLE[:60].write_csv(separator=";", decimal_comma=True)), saved("text/1.csv", TABLE[60:])
    assert clean.decision_function("text").tolist() == clean.decision_function(TABLE).tolist()


def test_small_libsvm_files_score_as_one():
    lines = [f"{n % 2} {n % 5}:1 {7 + n % 3}:0.5\n" for n in range(30)]
    model = fw.FMClassifier(**QUICK).fit(saved("whole.svm", "".join(lines)))
    for start in range(0, 30, 10):
        saved(f"out/part-{start:02}", "".join(lines[start : start + 10]))
    np.testing.assert_array_equal(model.decision_function("out"), model.decision_function("whole.svm"))


@pytest.mark.parametrize(
    ("other", "message"), [("_delta_log/0.json", "Delta Lake table"), ("notes.md", "files of several kinds")]
)
def test_a_folder_that_is_more_than_its_parts_is_refused(other, message):
    saved("log/0.parquet", TABLE), saved(f"log/{other}", "{}")
    with pytest.raises(fw.FieldwiseError, match=message):
        open_table("log")


def test_an_unfinished_job_is_pointed_out():
    saved("log/0.csv", "x\n1\n"), saved("log/_temporary/1.csv", "x\n2\n")
    with pytest.warns(fw.FieldwiseWarning, match="may not have finished"):
        assert cells("log") == {"x": ["1"]}


@pytest.mark.parametrize(("suffix", "module"), [("bz2", bz2), ("xz", lzma)])
def test_compressed_text_is_read_and_written(suffix, module):
    write_frames([TABLE], f"rows.csv.{suffix}")
    whole = Path(f"rows.csv.{suffix}").read_bytes()
    assert module.decompress(whole).decode() == TABLE.write_csv()
    assert cells(f"rows.csv.{suffix}") == cells(saved("rows.csv", TABLE))
    for damaged in whole[:-20], b"user,item\nplain,text\n":
        with pytest.raises(fw.FieldwiseError, match="not a whole"):
            cells(saved(f"cut.csv.{suffix}", damaged))


def test_json_lines_are_written():
    write_frames([TABLE[:50], TABLE[50:]], "rows.jsonl")
    assert pl.read_ndjson("rows.jsonl").equals(TABLE)


@pytest.mark.parametrize("separator", ["::", None])
def test_two_colons_separate_titles_with_commas_and_quotes(separator):
    rows = [["1", "Tea, Toast (1995)", "A|B|C"], ["2", '"Live" Cats: II', "A"], ["3", 'The 5" Disk', "B|C"]]
    path = saved("movies.dat", "".join("::".join(row) + "\n" for row in rows) + '4::"Quoted"::B\n')
    found = cells(fw.Files(path, separator=separator, header=False))
    assert [list(row) for row in zip(*found.values(), strict=True)] == [*rows, ["4", "Quoted", "B"]]


def test_quotes_may_be_escaped_as_spark_escapes_them():
    text = r'a,b|"say \"hi\", Bo",C:\tmp|"5\"","C:\\tmp, x"|'.replace("|", "\n")
    assert cells(saved("spark.csv", text)) == {"a": ['say "hi", Bo', '5"'], "b": [r"C:\tmp", r"C:\tmp, x"]}
    plain = pl.DataFrame({"a": ["ends, in\\", 'has \\" inside'], "b": ["x", "y"]})
    assert cells(saved("plain.csv", plain)) == plain.to_dict(as_series=False)


def test_two_colons_in_names_are_no_separator_and_hive_s_is_one():
    assert cells(saved("pig.csv", "a::x,a::y\n1,2\n")) == {"a::x": ["1"], "a::y": ["2"]}
    assert cells(fw.Files(saved("000000_0", "1\x01a b\n"), header=False)) == {"x0": ["1"], "x1": ["a b"]}


def test_a_typed_header_names_columns_without_their_types():
    lines = "".join(f"{n % 9}\t{n % 3} {n % 5 + 3}\t{n % 4}\n" for n in range(90))
    path = saved("log.inter", "who:token\ttags:token_seq\trating:float\n" + lines)
    for target in "rating", "rating:float":
        columns = fw.FMRegressor(**QUICK).fit(path, target).columns_
        assert {name: type(kind) for name, kind in columns.items()} == {"who": fw.Categorical, "tags": fw.MultiValued}


def test_a_ranker_reads_a_typed_header_too():
    lines = "".join(f"{n % 9}\t{n % 7}\t{n % 7} {n % 7 + 1}\n" for n in range(50))
    path = saved("log.inter", "user_id:token\titem_id:token\ttags:token_seq\n" + lines)
    assert type(fw.FMRanker(**QUICK, user="user_id", item="item_id").fit(path).columns_["tags"]) is fw.MultiValued


def test_pandas_index_is_no_column_and_its_categories_are_ids():
    frame = TABLE.to_pandas().assign(shop=np.arange(120) % 40).astype({"shop": "category"})
    frame.sample(frac=1, random_state=0).to_parquet("rows.parquet")
    table = open_table("rows.parquet")
    assert table.names == list(frame.columns) and table.types == {"shop": "token"}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_that_changes_between_passes_is_refused(suffix):
    table = open_table(saved(f"rows.{suffix}", TABLE))
    list(table.batches(["user"]))
    saved(f"rows.{suffix}", TABLE[:100])
    with pytest.raises(fw.FieldwiseError, match="changed while it was being read"):
        list(table.batches(["user"]))
