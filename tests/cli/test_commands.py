import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import clicks

import fieldwise as fw

QUICK = ["--factors", 4, "--learning-rate", 0.1, "--l2", 0.01, "--epochs", 3]
TRAIN = ["train", "train.csv", "--target", "clicked", *QUICK]
TABLE = clicks(400).drop("score")


@pytest.fixture
def trained(cli):
    TABLE.write_csv("train.csv")
    return cli(*TRAIN, "-o", "model.fw")


def test_training_shows_columns_and_a_baseline(trained):
    assert "price   numeric" in trained.err
    assert "for a constant" in trained.out and "model.fw" in trained.out


def test_predict_and_evaluate_agree_with_python_and_scikit_learn(cli, trained):
    written = pl.read_csv(io.StringIO(cli("predict", "model.fw", "train.csv", "--keep", "user", "item").out))
    expected = fw.load("model.fw").predict_proba(TABLE)[:, 1]
    assert written.equals(TABLE.select("user", "item", prediction=expected))
    for name, read in ("out.csv.gz", pl.read_csv), ("out.parquet", pl.read_parquet):
        cli("predict", "model.fw", "train.csv", "-o", name)
        assert read(name).equals(written.select("prediction"))
    result = json.loads(cli("evaluate", "model.fw", "train.csv", "--json", "--by", "city", "--user", "user").out)
    assert result["auc"] == pytest.approx(roc_auc_score(TABLE["clicked"], expected))
    oslo = (TABLE["city"] == "Oslo").to_numpy()
    assert result["slices"]["Oslo"]["logloss"] == pytest.approx(log_loss(TABLE["clicked"].filter(oslo), expected[oslo]))
    assert "Pune" in cli("evaluate", "model.fw", "train.csv", "--by", "city").out


def test_an_undefined_metric_warns(cli, trained):
    TABLE.filter(clicked=1).write_csv("ones.csv")
    result = cli("evaluate", "model.fw", "ones.csv", "--json")
    assert json.loads(result.out)["auc"] is None and "warning: auc" in result.err


def test_the_task_and_the_positive_label(cli):
    clicks(200).with_columns(clicked=pl.col("clicked").replace_strict({0: "ignored", 1: "bought"})).write_csv(
        "train.csv"
    )
    assert (
        "'clicked' is 'bought'" in cli(*TRAIN, "--positive", "bought", "--class-weight", "bought=2", "-o", "m.fw").out
    )
    assert json.loads(cli("evaluate", "m.fw", "train.csv", "--json").out)["auc"] > 0.7
    cli("train", "train.csv", "--target", "score", "--model", "linear", *QUICK[2:], "-o", "m.fw")
    assert {"rmse", "mae"} <= set(json.loads(cli("evaluate", "m.fw", "train.csv", "--json").out))


def test_the_printed_configuration_repeats_a_default_fit(cli):
    TABLE.write_csv("train.csv")
    Path("side").mkdir()
    pl.DataFrame({"item": ["i1", "i2"], "brand": ["a", "b"]}).write_csv("side/items.csv")
    Path("side/first.toml").write_text(
        'target = "clicked"\nmodel = "ffm"\n[columns]\ncity = "ignore"\n'
        'both = {kind = "cross", fields = ["user", "item"]}\n'
        'items = {kind = "sidetable", data = "items.csv", key = "item"}\n'
    )
    cli("train", "train.csv", "--config", "side/first.toml", "-o", "first.fw")
    Path("again.toml").write_text(cli("inspect", "first.fw", "--config").out)
    cli("train", "train.csv", "--config", "again.toml", "-o", "again.fw")
    np.testing.assert_array_equal(fw.load("first.fw").factors_, fw.load("again.fw").factors_)
    assert "left out: as declared" in cli("inspect", "again.fw").out


def test_poly2_is_the_linear_model_with_every_pair_crossed(cli, trained):
    cli("train", "train.csv", "--target", "clicked", "--model", "poly2", *QUICK[2:], "-o", "poly2.fw")
    expected = fw.FMClassifier(0, learning_rate=0.1, l2=0.01, max_epochs=3, columns={"pairs": fw.Cross()})
    np.testing.assert_array_equal(fw.load("poly2.fw").coef_, expected.fit(TABLE, "clicked").coef_)


def test_update_equals_partial_fit(cli, trained):
    TABLE.with_columns(user="new" + pl.col("user")).write_csv("new.csv")
    expected = fw.load("model.fw").partial_fit("new.csv", "clicked")
    cli("update", "model.fw", "new.csv", "-o", "model.fw")
    np.testing.assert_array_equal(fw.load("model.fw").factors_, expected.factors_)


def test_users_text_stays_text(cli):
    TABLE.rename({"city": "[red]\x1b[2J"}).with_columns(user=pl.lit("=1+1"), price=-pl.col("price")).write_csv(
        "train.csv"
    )
    assert "[red]\\x1b[2J" in cli(*TRAIN, "-o", "model.fw").err
    assert cli("predict", "model.fw", "train.csv", "--keep", "user", "price").out.splitlines()[1].startswith("'=1+1,-")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "train.csv", "-o", "m.fw"], "--target"),
        (["train", "train.csv", "--target", "click", "-o", "m.fw"], "no column 'click'. Its columns are"),
        (["train", "absent.csv", "--target", "clicked", "-o", "absent/m.fw"], "folder absent does not exist"),
        ([*TRAIN, "-o", "train.csv"], "also an input"),
        ([*TRAIN, "--model", "gbm", "-o", "m.fw"], "must be one of"),
        ([*TRAIN, "--threads", "many", "-o", "m.fw"], "--threads"),
        ([*TRAIN, "--batch-size", "8", "-o", "m.fw"], "does not apply"),
        ([*TRAIN, "--config", "train.csv", "-o", "m.fw"], "not TOML"),
        ([*TRAIN, "--encoding", "klingon", "-o", "m.fw"], "unknown"),
        (TRAIN, "--output"),
        (["predict", "train.csv", "train.csv"], "not a fieldwise model"),
        (["predict", "absent.fw", "train.csv"], "absent.fw: No such file"),
        (["evaluate", "model.fw", "train.csv", "--by", "town"], "no column 'town'"),
        (["train", "train.csv", "--target", "", "-o", "m.fw"], "name is empty"),
        (["fit"], "fit"),
    ],
)
def test_a_mistake_exits_2_with_one_message(cli, trained, arguments, message):
    result = cli(*arguments, status=2)
    assert message in result.err and result.err.count("error: ") == 1 and not result.out


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("arguments", [["--help"], ["predict", "model.fw", "train.csv", "-o", "out.csv"]])
def test_heavy_libraries_stay_unloaded(trained, arguments):
    code = "import sys; from fieldwise.cli.app import run; print(run(), {'sklearn', 'torch', 'ray'} & set(sys.modules))"
    assert run_python(code, *arguments).endswith("0 set()\n")


def test_pandas_needs_no_pyarrow():
    code = """
import sys
sys.modules["pyarrow"] = None
import fieldwise as fw, pandas as pd
frame = pd.DataFrame({"a": ["x", None], "b": pd.array([1, None]), "c": pd.Categorical(["p", "q"]), "y": [0, 1]})
print(fw.FMClassifier(4, learning_rate=0.3, l2=0.0).fit(frame, "y").predict(frame))
"""
    assert run_python(code) == "[0 1]\n"


@pytest.mark.parametrize("name", ["a1a", "heart_scale", "criteo_train.ffm", "criteo_sample.txt"])
def test_other_tools_sample_files_train(cli, real_data, name):
    path = real_data / "formats" / name
    cli("train", path, "--target", "label", "--model", "ffm", "-o", "model.fw")
    assert json.loads(cli("evaluate", "model.fw", path, "--json").out)["auc"] > 0.7
