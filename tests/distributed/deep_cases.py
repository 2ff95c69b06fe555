"""Deep models on a process group of three, without Ray. test_on_ray.py runs these in the namespace."""

import multiprocessing

import numpy as np
import polars as pl
import pytest
import torch.distributed as group
from support import QUICK, clicks

from fieldwise.distributed.deep.solver import AllReduceBackend, Peers
from fieldwise.errors import FieldwiseError
from fieldwise.features.labelled import Labelled
from fieldwise.training.fit import fit
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Settings

SIZE = 3


def join(store, ranks):
    group.init_process_group("gloo", init_method=f"file://{store}", rank=ranks.get(), world_size=SIZE)


def fit_here(table, valid, settings):
    data = Labelled.of(table, "clicked")
    backend = AllReduceBackend(Peers(1), QUIET, "cpu") if group.is_initialized() else None
    return fit(data, settings, None if valid is None else data.companion(valid), backend=backend)


@pytest.fixture(scope="module")
def both(isolated, tmp_path_factory):
    """One machine's model, and each worker's."""
    isolated.require_inside()
    context = multiprocessing.get_context("fork")  # This process has run nothing yet, so it has no threads.
    ranks = context.SimpleQueue()
    for rank in range(SIZE):
        ranks.put(rank)
    with context.Pool(SIZE, join, (tmp_path_factory.mktemp("group") / "store", ranks)) as pool:

        def call(table, valid=None, **settings):
            job = table.drop("score"), valid, Settings(**QUICK | {"learning_rate": 0.003} | settings)
            shared = pool.starmap_async(fit_here, [job] * SIZE, 1).get(120)
            return fit_here(*job), shared

        yield call


@pytest.mark.parametrize(("model", "n_rows"), [("deepfm", 200), ("widedeep", 200), ("deepfm", 2)])
def test_a_step_on_all_rows_is_one_machines(both, model, n_rows):
    """With two rows, a worker has none."""
    table = clicks(200).sort("clicked")[:: 199 if n_rows == 2 else 1]
    options = {"batch_size": 1000, "batch_norm": False, "hidden_units": [8], "eval_metric": "calibration_ratio"}
    alone, shared = both(table, clicks(50, 1), model=model, dropout=0.0, **options)
    batch = next(alone.batches(table))
    np.testing.assert_allclose(shared[0].predict(batch), alone.predict(batch), atol=1e-4)
    assert shared[0].history == [pytest.approx(record, abs=1e-4) for record in alone.history]


def test_a_mistake_on_one_worker_is_raised_on_all(both):
    table = clicks(300).with_columns(clicked=pl.Series([0, 1] * 149 + [1, None]))
    with pytest.raises(FieldwiseError, match="row 299"):
        both(table, model="deepfm")


def test_workers_agree_and_learn_as_well_as_one_machine(both):
    options = {"batch_size": 128, "hidden_units": [16]}
    alone, shared = both(clicks(3001), clicks(2000, 1), model="deepfm", max_epochs=6, **options)
    for model in shared[1:]:
        np.testing.assert_equal(model.scorer.state(), shared[0].scorer.state())
    assert shared[0].history[-1]["valid_loss"] < min(alone.history[-1]["valid_loss"] + 0.01, 0.55)
