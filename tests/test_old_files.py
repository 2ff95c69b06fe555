"""A model file or pickle of every format version and family still opens, predicts the same, and goes on learning.

`python tests/test_old_files.py` adds the files that the current version lacks. Never replace one.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from estimator_suite import every_kind
from sklearn.base import clone
from support import QUICK, clicks, raw_scores

import fieldwise as fw
from fieldwise.cli.app import run
from fieldwise.models.archive import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"
SPARSE_ROWS = "1 0:0:1 1:1:2\n0 0:0:1 0:2:1 1:1:1\n"
SPARSE = ("sparse", "imported")


def rows_for(path):
    return path.with_name("rows.ffm" if path.stem in SPARSE else "rows.parquet")


@pytest.mark.parametrize(
    "path",
    sorted([*FIXTURES.glob("*/*.fw"), *FIXTURES.glob("*/*.pickle")]),
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_an_old_file_opens_whole(path):
    model, rows = fw.load(path) if path.suffix == ".fw" else pickle.loads(path.read_bytes()), rows_for(path)
    assert clone(model).get_params().keys() == model.get_params().keys()
    np.testing.assert_allclose(raw_scores(model, rows), json.loads(path.with_suffix(".json").read_text()), atol=1e-4)
    assert len(model.explain(rows, top=1))
    if path.stem == "gibbs":
        assert (np.diff(model.predict_interval(rows)) > 0).all()
    if path.stem == "ranker":
        assert len(model.recommend("u1", 3)) == 3
    if path.stem != "imported":
        before = raw_scores(model, rows)
        assert (raw_scores(model.partial_fit(rows), rows) != before).any()


def test_the_current_version_has_fixtures():
    assert len(list(FIXTURES.glob(f"v{FORMAT_VERSION}/*.fw"))) >= 8


def add_fixtures(folder):
    folder.mkdir(exist_ok=True)
    table, columns = every_kind(clicks(60).drop("score"))
    if not (folder / "rows.parquet").exists():
        table.head(8).write_parquet(folder / "rows.parquet")
        (folder / "rows.ffm").write_text(SPARSE_ROWS)
    small, deep = (
        table.select("user", "item", "price", "clicked"),
        {"n_factors": 2, "hidden_units": [4], "max_epochs": 2},
    )
    fits = {
        "fm": (fw.FMClassifier(**QUICK, columns=columns), table),
        "ffm": (fw.FFMRegressor(**QUICK, solver="ftrl"), small),
        "sparse": (fw.FFMClassifier(**QUICK), folder / "rows.ffm"),
        "gibbs": (fw.FMRegressor(2, solver="gibbs", max_epochs=8), small),
        "ranker": (fw.FMRanker(**QUICK, user="user", item="item"), small),
        "deepfm": (fw.DeepFMClassifier(**deep, columns=columns), table),
        "classes": (fw.FFMClassifier(**QUICK), small.with_columns(table["city"])),
        "counts": (
            fw.FMRegressor(**QUICK, loss="tweedie", columns={"item": fw.Categorical(training_only=True)}),
            small,
        ),
        "widedeep": (fw.WideDeepRegressor(**deep), small),
    }
    for name in (*fits, "imported"):
        if (path := folder / f"{name}.fw").exists():
            continue
        if name == "imported":
            (text := folder / "xlearn.txt").write_text("bias: 0.1\ni_0: 0.2\ni_1: 0.3\nv_0: 0.5\nv_1: 2\n")
            run(["import", str(text), "--from", "xlearn", "--task", "classification", "-o", str(path)])
            text.unlink()
        else:
            model, rows = fits[name]
            roles = {"exposure": "price"} if name == "counts" else {}
            target = "city" if name == "classes" else None if name in SPARSE else "clicked"
            model.fit(rows, target, **roles).save(path)
        path.with_suffix(".pickle").write_bytes(pickle.dumps(fw.load(path)))
        path.with_suffix(".json").write_text(json.dumps(raw_scores(fw.load(path), rows_for(path)).tolist()) + "\n")


if __name__ == "__main__":
    add_fixtures(FIXTURES / f"v{FORMAT_VERSION}")
