import sys
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import onnx
import polars as pl
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from onnx_support import assert_same_predictions, columns_for, exported, padded, predictions
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.features.kinds import TIME_PARTS
from fieldwise.interop.onnx_export import graph
from fieldwise.models.factorization import Factorization
from fieldwise.objectives.links import Link


def table(n_rows=300, seed=0):
    rng = np.random.default_rng(seed)

    def lists(choices, lengths, separator="|"):
        return [separator.join(map(str, rng.choice(choices, length))) for length in lengths]

    lengths = rng.integers(0, 5, n_rows)
    return clicks(n_rows, seed).with_columns(
        age=pl.Series(rng.integers(10, 70, n_rows)).scatter([1, 5], None),
        views=pl.Series(rng.lognormal(2, 3, n_rows) - 5).scatter([2], None),
        flag=pl.Series(rng.choice(["true", "false", "", "7"], n_rows)),
        when=pl.Series(rng.uniform(1.6e9, 1.7e9, n_rows)).scatter([3], None),
        tags=pl.Series(lists([*"abcde", *range(400)], lengths, "|")),
        genres=pl.Series(lists([*"abcde", "7"], lengths, " ")),
        shares=pl.Series(lists([0.5, 1, 2.5], lengths, " ")),
        recent=pl.Series(lists([f"i{item}" for item in range(18)], lengths)),
        taste=pl.Series(lists([0, -0.5, 1.5], 3 * (lengths > 0))),
    )


ITEMS = pl.DataFrame(
    {"item": [f"i{i}" for i in range(12)], "maker": list("xyz") * 4, "styles": ["p|q", "q", "", "p|q|r"] * 3}
).with_columns(mass=pl.int_range(12) * 0.7)
EVERY_KIND = {
    "age": fw.Binned(edges=[18, 30, 45]),
    "age_id": fw.Categorical(source="age"),
    "views": fw.Numeric(),
    "log_views": fw.Numeric(source="views", log=True),
    "view_bins": fw.Binned(source="views"),
    "flag": fw.Categorical(),
    "when": fw.Timestamp(parts=TIME_PARTS),
    "tags": fw.MultiValued(normalize="sqrt"),
    "genres": fw.MultiValued(separator=" ", weights="shares", normalize="none"),
    "recent": fw.Sequence(vocabulary="item", max_length=2),
    "own_recent": fw.Sequence(source="recent"),
    "taste": fw.Vector(),
    "price": fw.Numeric(scale=False),
    "sizes": fw.Vector(source=["price", "age"]),
    "about": fw.SideTable(ITEMS, "item"),
    "seen": fw.History("user", "item", mode="all"),
    "city_flag": fw.Cross("city", "flag"),
    "lists": fw.Cross("genres", "about.styles", "recent", "views"),
    "never": fw.Cross("user", "item", min_count=1000),
}


def fitted(kind, **parameters):
    """With random parameters, so that every feature counts, and scores of about 1."""
    target, other = ("clicked", "score") if "Classifier" in kind.__name__ else ("score", "clicked")
    model = kind(**QUICK | {"max_epochs": 1, "learning_rate": 1e-4} | parameters).fit(table().drop(other), target)
    scorer, rng = model._model.scorer, np.random.default_rng(0)
    scorer.weights[:] = rng.normal(0, 0.03, scorer.weights.shape)
    scorer.factors[..., : scorer.n_factors] = rng.normal(0, 0.03, (*scorer.factors.shape[:3], scorer.n_factors))
    return model


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    model = fitted(fw.FMRegressor, columns=EVERY_KIND)
    return model, exported(model, tmp_path_factory.mktemp("onnx"))


@pytest.mark.parametrize(("kind", "n_factors"), [(fw.FMClassifier, 3), (fw.FMRegressor, 0), (fw.FFMRegressor, 3)])
def test_every_kind_of_column_matches(kind, n_factors, tmp_path):
    fitted(kind, columns=EVERY_KIND, n_factors=n_factors).save(tmp_path / "model.fw")
    model = fw.load(tmp_path / "model.fw")
    session = exported(model, tmp_path)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert_same_predictions(model, session, table(seed=1))


def test_rows_score_alike_alone_and_there_may_be_none(every_kind):
    model, session = every_kind
    rows = table(12, seed=2)
    for row in rows.iter_slices(1):
        assert_same_predictions(model, session, row)
    assert predictions(session, columns_for(session, rows.clear())).shape == (0,)


def test_inputs_are_the_columns_that_the_model_reads(tmp_path):
    model = fw.FMClassifier(**QUICK, columns={"score": fw.Ignore()}).fit(clicks(), "clicked")
    inputs = {column.name: column.type for column in exported(model, tmp_path).get_inputs()}
    assert inputs == dict.fromkeys(["user", "item", "city"], "tensor(string)") | {"price": "tensor(double)"}


SPELLINGS = [
    "7",
    "7.0",
    "7.00",
    "07",
    " 7 ",
    "7.5",
    "TRUE",
    "False",
    "true",
    "",
    " ",
    "NA",
    "n/a",
    "\\N",
    "?",
    "é",
    "a",
]


@given(st.lists(st.lists(st.sampled_from([*SPELLINGS, "i1", " i2", "new", "newer"]), max_size=6), min_size=1))
def test_spellings_repeats_and_unseen_values_match(every_kind, lists):
    model, session = every_kind
    joined, firsts = pl.Series(["|".join(items) for items in lists]), pl.Series([[*items, ""][0] for items in lists])
    rows = table(20).sample(len(lists), with_replacement=True, seed=0)
    assert_same_predictions(model, session, rows.with_columns(tags=joined, recent=joined, flag=firsts, item=firsts))


def test_every_start_of_a_month_matches(every_kind):
    model, session = every_kind
    years = [1, 1600, 1900, 1969, 1970, 2000, *range(2020, 2025), 2100, 2400]
    starts = np.array([datetime(year, month, 1, tzinfo=UTC).timestamp() for year in years for month in range(1, 13)])
    times = np.concatenate([starts, starts - 0.5])
    assert_same_predictions(model, session, table(len(times)).with_columns(when=times))


def test_dates_in_training_are_passed_as_seconds(tmp_path):
    rows = table().select("user", "clicked", "when")
    dated = rows.with_columns(pl.from_epoch(pl.col("when").cast(int)).dt.to_string("%Y-%m-%d %H:%M:%S"))
    model = fw.FMClassifier(**QUICK).fit(dated, "clicked")
    session = exported(model, tmp_path)
    found = predictions(session, columns_for(session, rows.with_columns(pl.col("when").floor())))
    np.testing.assert_allclose(found, model.predict_proba(dated)[:, 1], atol=1e-5)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("price", np.inf, "'price' is infinite"),
        ("age", "1,5", "'age' is not a number"),
        ("when", 1e21, "'when' is too large for a time"),
        ("tags", "[a, b]", "'tags' is in brackets"),
        ("shares", "1 1 1 1 1 1", "'shares' must hold one weight for each item"),
        ("city", "Oslo\r", "'city' has a tab, a line end"),
        ("tags", "a| \xa0b", "'tags' has a tab, a line end"),
        ("taste", "1|2", "'taste' is not 3 numbers"),
    ],
)
def test_a_cell_that_would_be_misread_fails_by_name(every_kind, column, cell, message):
    _, session = every_kind
    with pytest.raises(InvalidArgument, match=message):
        predictions(session, columns_for(session, table(8).with_columns(pl.lit(cell).alias(column))))


def test_predictions_average_over_draws_after_the_probit(tmp_path):
    model = fw.FMClassifier(**QUICK).fit(clicks().drop("score"), "clicked")
    draws, rng = Factorization.zeros(model._model.scorer.n_features, 4, n_draws=5), np.random.default_rng(0)
    for array in (draws.bias, draws.weights, draws.factors):
        array[:] = rng.normal(0, 0.4, array.shape)
    model._fitted = replace(model._model, scorer=draws, link=Link("probit", offset=-0.3))
    assert_same_predictions(model, exported(model, tmp_path), clicks(50, seed=1))


@pytest.mark.parametrize(("kind", "with_fields"), [(fw.FMClassifier, False), (fw.FFMClassifier, True)])
def test_models_of_sparse_text_take_padded_ids(kind, with_fields, tmp_path):
    def write(name, fields, ids):
        rng = np.random.default_rng(0)
        rows = [
            [(rng.choice(fields), rng.choice(ids), rng.integers(1, 9) / 2) for _ in range(n % 6)] for n in range(99)
        ]
        lines = [[str(n % 2), *(f"{f}:" * with_fields + f"{j}:{x}" for f, j, x in row)] for n, row in enumerate(rows)]
        (tmp_path / name).write_text("".join(" ".join(line) + "\n" for line in lines))
        return rows

    write("train", [1, 4, 40_000], [0, 5, 2**40])
    rows = write("test", [1, 2, 4, 40_000], [0, 3, 5, 2**40])
    model = kind(**QUICK).fit(tmp_path / "train")
    session = exported(model, tmp_path)
    expected = model.predict_proba(tmp_path / "test")[:, 1]
    np.testing.assert_allclose(predictions(session, padded(session, rows)), expected, atol=1e-5)
    with pytest.raises(InvalidArgument, match="negative"):
        predictions(session, padded(session, [[(1, -1, 1.0)]]))


def test_a_matrix_keeps_the_fields_of_its_columns(tmp_path):
    matrix = scipy.sparse.random_array((80, 6), density=0.5, random_state=np.random.default_rng(0)).tocsr() * 3
    model = fw.FFMRegressor(**QUICK, fields=list("aabcbc")).fit(matrix, matrix.sum(1))
    rows = [[(0, j, x) for j, x in enumerate(row) if x] for row in matrix.toarray()]
    session = exported(model, tmp_path)
    assert [column.name for column in session.get_inputs()] == ["ids", "values"]
    np.testing.assert_allclose(predictions(session, padded(session, rows)), model.predict(matrix), atol=1e-5)


def test_kinds_that_onnx_cannot_compute_are_refused_by_name(tmp_path):
    columns = {"city": fw.Text(char_ngrams=2)}
    columns |= {"price": fw.Timestamp(), "price_id": fw.Categorical(source="price")}
    model = fw.FMClassifier(**QUICK, columns=columns).fit(clicks(), "clicked")
    with pytest.raises(fw.FieldwiseError, match=r"'city' is Text with char_ngrams.*'price' is a Time"):
        model.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_column_named_like_the_output_is_refused(tmp_path):
    model = fw.FMClassifier(**QUICK).fit(clicks().rename({"score": "prediction"}), "clicked")
    with pytest.raises(fw.FieldwiseError, match="cannot be named 'prediction'"):
        model.export(tmp_path / "model.onnx")


def test_a_model_too_large_for_onnx_is_refused(every_kind, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "MAX_BYTES", 10_000)
    with pytest.raises(fw.FieldwiseError, match="2 GiB"):
        every_kind[0].export(tmp_path / "model.onnx")


def test_a_missing_extra_gives_its_install_command(every_kind, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("fieldwise.interop.onnx_export.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(fw.FieldwiseError, match=r"pip install 'fieldwise\[onnx\]'"):
        every_kind[0].export(tmp_path / "model.onnx")


def test_a_ranker_exports_its_scores_and_its_rows(tmp_path):
    rows = clicks().select("user", "item")
    model = fw.FMRanker(4, user="user", item="item", max_epochs=2, early_stopping=False).fit(rows)
    assert_same_predictions(model, exported(model, tmp_path), rows)
    model.export(tmp_path / "rows.svm", rows)
    assert [line[:2] for line in (tmp_path / "rows.svm").read_text().splitlines()] == ["1 "] * len(rows)
    labelled = rows.with_columns(clicks()["clicked"])
    model.fit(labelled, "clicked").export(tmp_path / "rows.svm", labelled)
    assert [int(line[0]) for line in (tmp_path / "rows.svm").read_text().splitlines()] == labelled["clicked"].to_list()
