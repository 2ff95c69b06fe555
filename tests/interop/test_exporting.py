import gzip
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import load_svmlight_file
from support import QUICK, brute_force, clicks

import fieldwise as fw
from fieldwise.models.factorization import Factorization

CITIES = pl.DataFrame({"city": ["Oslo", "Lima"], "land": ["Norway", "Peru"]})
COLUMNS = {
    "clicked": fw.Ignore(),
    "again": fw.Sequence(source="item", vocabulary="item"),
    "place": fw.SideTable(CITIES, "city"),
    "both": fw.Cross("city", "item"),
}


@pytest.fixture(scope="module", params=[fw.FMRegressor, fw.FFMRegressor])
def model(request):
    return request.param(**QUICK | {"n_factors": 3}, columns=COLUMNS).fit(clicks(), "score")


def read_libffm(text):
    lines = [line.split(" ") for line in text.splitlines()]
    rows = [[(int(f), int(j), float(x)) for f, j, x in (word.split(":") for word in line[1:])] for line in lines]
    return [float(line[0]) for line in lines], rows


def test_libffm_text_and_embeddings_give_the_models_scores(model, tmp_path):
    data = clicks(40, seed=1)
    model.export(tmp_path / "rows.libffm", data)
    model.export(tmp_path / "vectors.parquet")
    labels, rows = read_libffm((tmp_path / "rows.libffm").read_text())
    table = pl.read_parquet(tmp_path / "vectors.parquet")
    features = table.unique("id", maintain_order=True)
    factors = table["embedding"].to_numpy().reshape(model.factors_.shape)
    scores = [brute_force(model.intercept_, features["weight"].to_numpy(), factors, row) for row in rows]
    np.testing.assert_allclose(scores, model.predict(data), atol=1e-5)
    assert labels == data["score"].to_list()
    assert features["feature"].to_list() == model.feature_names_
    assert set(features.filter(column="city")["value"]) == {"<rare>", "Oslo", "Lima", "Pune"}
    assert features.filter(column="both")["value"].is_null().all()
    if isinstance(model, fw.FFMRegressor):
        assert table.filter(id=1)["towards"].to_list() == model.field_names_


def test_scikit_learn_reads_the_libsvm_text(model, tmp_path):
    data = clicks(40, seed=1)
    model.export(tmp_path / "rows.svm.gz", data.drop("score"), np.arange(40))
    shape = 40, len(model.feature_names_)
    matrix, labels = load_svmlight_file(tmp_path / "rows.svm.gz", n_features=shape[1], zero_based=True)
    expected = np.zeros(shape)
    for row, _, feature, value in model.encode(data).iter_rows():
        expected[row, model.feature_names_.index(feature)] += value
    np.testing.assert_allclose(matrix.toarray(), expected, rtol=1e-6)
    assert labels.tolist() == list(range(40))


def test_each_draw_keeps_its_own_embeddings(tmp_path):
    model = fw.FMClassifier(**QUICK).fit(clicks(), "clicked")
    draws = Factorization.zeros(model._model.scorer.n_features, 2, n_draws=3)
    draws.factors[..., :2] = np.random.default_rng(0).normal(size=(3, draws.n_features, 1, 2))
    model._fitted = replace(model._model, scorer=draws)
    model.export(tmp_path / "vectors.parquet")
    table = pl.read_parquet(tmp_path / "vectors.parquet")
    np.testing.assert_allclose(table.filter(draw=2)["embedding"].to_numpy(), model.factors_[2])


def test_the_linear_model_has_only_weights(tmp_path):
    model = fw.FMClassifier(**QUICK | {"n_factors": 0}).fit(clicks(), "clicked")
    model.export(tmp_path / "vectors.parquet")
    assert pl.read_parquet(tmp_path / "vectors.parquet").columns == ["id", "column", "feature", "value", "weight"]


@pytest.fixture
def saved(cli):
    data = pl.DataFrame({"tags": ["a|b", "", "b", ""], "bought": ["yes", "no", "no", "yes"]})
    data.write_csv("rows.csv")
    fw.FMClassifier(**QUICK).fit(data, "bought").save("model.fw")


def test_labels_are_0_and_1_and_a_row_without_entries_keeps_its_line(cli, saved):
    cli("export", "model.fw", "rows.csv", "-o", "rows.txt.gz", "--format", "libffm")
    assert gzip.decompress(Path("rows.txt.gz").read_bytes()) == b"1 0:1:0.5 0:2:0.5\n0\n0 0:1:1\n1\n"


def test_rows_without_a_target_get_the_label_0_and_a_warning(cli, saved):
    Path("new.csv").write_text("tags,sold\na,yes\n")
    assert "no column 'bought'" in cli("export", "model.fw", "new.csv", "-o", "new.svm").err
    assert Path("new.svm").read_text() == "0 2:1\n"
    cli("export", "model.fw", "new.csv", "-o", "new.svm", "--target", "sold")
    assert Path("new.svm").read_text() == "1 2:1\n"


def test_a_bad_row_leaves_the_old_output(cli, saved):
    Path("new.csv").write_text("tags,bought\na,yes\nb,maybe\n")
    Path("new.svm").write_text("old")
    assert "line 3" in cli("export", "model.fw", "new.csv", "-o", "new.svm", status=2).err
    assert Path("new.svm").read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o model.bin", "does not say what to export"),
        ("-o rows.libsvm", "Give the rows to encode"),
        ("rows.csv -o rows.parquet", "takes only the model"),
        ("rows.csv -o rows.csv --format libsvm", "also an input"),
        ("-o absent/model.onnx", "does not exist"),
    ],
)
def test_mistakes_name_their_remedy(cli, saved, arguments, message):
    assert message in cli("export", "model.fw", *arguments.split(), status=2).err
