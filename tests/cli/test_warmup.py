import os
import subprocess
import sys

from numba.core import config
from support import QUICK, clicks

import fieldwise as fw


def test_a_model_s_kernels_are_compiled_ahead(cli, tmp_path):
    table = clicks(100).drop("score")
    table.write_csv("rows.csv")
    fw.FMClassifier(**QUICK | {"n_factors": 28}).fit(table, "clicked").save("model.fw")
    assert "kernels for this CPU" in cli("warmup", "model.fw").out
    one_row = f"import fieldwise as fw; fw.load('model.fw').predict({table.row(0, named=True)})"
    for arguments in ["-m", "fieldwise", "predict", "model.fw", "rows.csv"], ["-c", one_row]:
        ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
        assert "Compiling" not in ended.stderr


def test_what_cannot_work_is_refused_before_compiling(cli, tmp_path, monkeypatch):
    assert "absent.fw" in cli("warmup", "absent.fw", status=2).err
    assert "Remove --factors" in cli("warmup", "absent.fw", "--factors", 4, status=2).err
    assert "--factors" in cli("warmup", "--factors", 5000, status=2).err
    (tmp_path / "file").touch()
    monkeypatch.setattr(config, "CACHE_DIR", os.fspath(tmp_path / "file"))
    assert "NUMBA_CACHE_DIR" in cli("warmup", status=2).err
