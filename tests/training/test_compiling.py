import subprocess

import numba
import numpy as np
import polars as pl
import pytest
from numba.core import event

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.kernels.sgd import ffm, ffm_tiles, fm
from fieldwise.training.compiling import compiling_ahead, later_fits
from fieldwise.training.rehearsal import rehearse
from fieldwise.training.settings import Settings

TRAINERS = (fm, "train_by_groups"), (fm, "train_by_queues"), (ffm, "train"), (ffm_tiles, "train")


def ids(n_columns):
    rng = np.random.default_rng(0)
    columns = {f"c{i}": np.char.add("v", rng.integers(9, size=300).astype(str)) for i in range(n_columns)}
    return pl.DataFrame(columns | {"y": rng.integers(2, size=300)})


@pytest.mark.parametrize("n_columns", [3, 20])
@pytest.mark.parametrize("estimator", [fw.FMClassifier, fw.FFMClassifier])
def test_a_rehearsal_calls_the_kernel_that_the_real_fit_needs(estimator, n_columns, monkeypatch):
    calls = []

    def recorded(kernel):
        return lambda *arguments: calls.append((kernel, numba.typeof(arguments))) or kernel(*arguments)

    for module, name in TRAINERS:
        monkeypatch.setattr(module, name, recorded(getattr(module, name)))
    first, *_ = later_fits(Settings(model="ffm" if estimator is fw.FFMClassifier else "fm"))
    rehearse(n_columns, [first])
    rehearsed = set(calls)
    calls.clear()
    estimator(first["n_factors"], learning_rate=0.01, l2=1.0, max_epochs=1).fit(ids(n_columns), "y")
    assert calls and set(calls) == rehearsed


@pytest.mark.parametrize(
    ("given", "compiles", "n_started"),
    [
        ({"n_jobs": 2}, True, 1),
        ({"n_jobs": 2}, False, 0),
        ({"n_jobs": 1}, True, 0),
        ({"n_jobs": 2, "n_factors": 8}, True, 0),
    ],
)
def test_processes_start_only_to_help_a_first_search_and_end_with_it(given, compiles, n_started, monkeypatch):
    started, start = [], subprocess.Popen
    data = Labelled.of(ids(3), "y")
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    with compiling_ahead(Settings(**given), data):
        for _ in range(2 * compiles):
            with event.trigger_event("numba:compile", data={"dispatcher": fm.score}):
                pass
        assert [process.poll() for process in started] == [None] * n_started
    assert None not in [process.poll() for process in started]
