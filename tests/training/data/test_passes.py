"""Text is parsed once, and nothing about how it is coded, kept or shared among threads changes a model."""

import numpy as np
import polars as pl
import pytest
from support import QUICK, clicks

import fieldwise as fw
from fieldwise import rows
from fieldwise.features import feature_space
from fieldwise.tables import coded, delimited, spool, text
from fieldwise.tables.sources import open_table
from fieldwise.training.data import dataset

COLUMNS = {"tags": fw.MultiValued(), "note": fw.Text(), "both": fw.Cross("user", "city"), "price": fw.Binned()}


@pytest.fixture(scope="module")
def table():
    """`rare` has several spellings of each value, and many values that occur once."""
    table, rng = clicks(3000).drop("score"), np.random.default_rng(0)
    rare = [f"{value}{rng.choice(['', '.0', ' '])}" for value in rng.zipf(1.3, len(table))]
    return table.with_columns(
        tags=pl.format("{}|{}", "item", "city"), note=pl.format("from {} to {}", "city", "item"), rare=pl.Series(rare)
    )


def fitted(data, **settings):
    columns = COLUMNS | {"rare": fw.Categorical()}
    model = fw.FMClassifier(**QUICK | settings, columns=columns).fit(data, "clicked")
    return model.feature_names_, model.factors_.tobytes()


def test_coded_cells_give_the_model_of_plain_ones(table, tmp_path, monkeypatch):
    plain = fitted(table)
    table.write_csv(tmp_path / "t.csv")
    table.write_parquet(tmp_path / "t.parquet")
    monkeypatch.setattr(coded, "_FEWEST_ROWS", 1)
    assert fitted(table) == fitted(tmp_path / "t.csv") == fitted(tmp_path / "t.parquet") == plain


def test_a_spool_on_disk_forgotten_values_and_threads_give_the_model_of_parsing_anew(table, tmp_path, monkeypatch):
    table.write_csv(path := tmp_path / "t.csv")
    for module, name, value in (text, "CHUNK_LENGTH", 20_000), (feature_space, "MAX_CANDIDATES", 400):
        monkeypatch.setattr(module, name, value)
    with monkeypatch.context() as anew:
        anew.setattr(delimited.DelimitedFile, "is_parsed", False)
        expected = fitted(path, n_jobs=1)
    for module, name in (spool, "MEMORY_BYTES"), (dataset, "_SPOOL_BYTES"):
        monkeypatch.setattr(module, name, 50_000)
    for module, name in (rows, "_ROWS_PER_THREAD"), (dataset, "_PIECES_PER_THREAD"), (coded, "_MOST_SLOTS"):
        monkeypatch.setattr(module, name, 2)
    assert fitted(path, n_jobs=3) == expected


def test_a_fit_parses_its_text_once(table, tmp_path, monkeypatch):
    table.write_csv(path := tmp_path / "t.csv")
    parse, parsed = delimited._coded_cells, []
    monkeypatch.setattr(delimited, "_coded_cells", lambda chunk, *rest: parsed.append(chunk) or parse(chunk, *rest))
    model = fw.FMClassifier(**QUICK, columns={"both": fw.Cross("user", "city")}).fit(path, "clicked")
    assert sum(chunk.n_lines for chunk in parsed) == len(table)
    model.partial_fit(path, "clicked")
    assert sum(chunk.n_lines for chunk in parsed) == 2 * len(table)


def test_a_fault_in_a_repeated_value_is_named_by_its_first_line(table, tmp_path):
    price = pl.when(pl.int_range(pl.len()).is_in([1234, 2000])).then(pl.lit("dear")).otherwise("price")
    table.with_columns(price=price).write_csv(tmp_path / "t.csv")
    with pytest.raises(fw.FieldwiseError, match="line 1236, column 'price': 'dear'"):
        fitted(tmp_path / "t.csv")


def test_a_spool_whose_file_has_failed_or_changed_is_no_shorter_table(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_LENGTH", 20)
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 20 + "1,2,3\n")
    spooled = spool.Spooled(open_table(path))
    for _ in range(2):
        with pytest.raises(fw.FieldwiseError, match="line 22"):
            list(spooled.batches(["a"]))
    path.write_text("a,b\n" + "1,2\n" * 20)
    spooled = spool.Spooled(open_table(path))
    next(spooled.batches(["a"]))
    path.write_text("a,b\n" + "1,2\n" * 21)
    with pytest.raises(fw.FieldwiseError, match="changed while"):
        list(spooled.batches(["a"]))
