"""The deep models on a CUDA device, beside the CPU: pytest tests/test_gpu.py"""

import numpy as np
import pytest
import torch
from estimator_suite import EstimatorSuite, every_kind
from losses_support import JOBS, fitted, outputs, table_for
from sklearn.base import clone
from support import clicks, raw_scores

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.networks.bodies import BODIES
from fieldwise.training import checkpoints, registry
from fieldwise.training.backend import Backend
from fieldwise.training.data import dataset
from fieldwise.training.loop import Run
from fieldwise.training.settings import Settings
from fieldwise.training.solvers.deep import devices

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU = "cuda"
SMALL = {"n_factors": 4, "learning_rate": 0.003, "l2": 1.0, "max_epochs": 2, "batch_size": 64, "early_stopping": False}
NETWORKS = sorted(BODIES.keys() - {"custom"})


class TestSuite(EstimatorSuite):
    tolerance = 0.05  # A GPU adds a feature's gradients in no fixed order, and its layers use bfloat16.

    @pytest.fixture(params=[fw.DeepFMClassifier, fw.WideDeepRegressor])
    def estimator(self, request):
        return request.param(**SMALL, hidden_units=(16,), device=GPU)


def solver_on(device, model):
    table, columns = every_kind(clicks(128).drop("score"))
    given = Settings(**SMALL, model=model, columns=columns, device=device, dropout=0.0)
    problem = Backend().read(Labelled.of(table, "clicked"), None, given, dataset.Store())
    return registry.solver(problem, registry.resolved(problem, given))


@pytest.mark.parametrize("model", NETWORKS)
def test_gradients_and_a_step_agree_with_the_cpu(model, monkeypatch):
    monkeypatch.setattr(devices, "mixed_precision", lambda device: torch.autocast(device.type, enabled=False))
    monkeypatch.setattr(devices, "room_for_rows", lambda device: 0)  # so that both shuffle alike
    results = []
    for solver in solver_on("cpu", model), solver_on(GPU, model):
        gradients = solver.gradients(next(solver.batches(1)))
        solver.apply(gradients)
        tables = gradients.weights.terms, gradients.vectors.terms, solver.weights.whole(), solver.vectors.whole()
        results.append([tensor.numpy(force=True) for tensor in (gradients.loss, *gradients.layers, *tables)])
    for on_cpu, on_gpu in zip(*results, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, 1e-3, 1e-3)


@pytest.mark.parametrize("model", NETWORKS)
def test_a_step_never_waits_for_the_gpu(model):
    solver = solver_on(GPU, model)
    batches = solver.batches(1)
    solver.apply(solver.gradients(next(batches)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        solver.apply(solver.gradients(next(batches)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert solver.n_steps == 2


@pytest.mark.parametrize("loss", JOBS)
def test_each_loss_is_learnt_as_on_the_cpu_and_scored_alike_on_both(loss, tmp_path):
    rows, metric = table_for(loss, seed=1), JOBS[loss].metric
    on_cpu, on_gpu = (fitted("deepfm", loss, device=device) for device in ("cpu", GPU))
    assert on_gpu.evaluate(rows)[metric] == pytest.approx(on_cpu.evaluate(rows)[metric], rel=0.15)
    on_gpu.save(tmp_path / "model.fw")
    moved = fw.load(tmp_path / "model.fw").set_params(device="cpu")
    np.testing.assert_allclose(outputs(moved, rows), outputs(on_gpu, rows), 1e-3, 1e-4)


def test_rows_that_do_not_fit_the_gpu_are_prefetched(monkeypatch):
    for name, value in {"RESIDENT_BYTES": 0, "BUFFER_BYTES": 2**14, "_PIECE_ENTRIES": 256}.items():
        monkeypatch.setattr(dataset, name, value)
    monkeypatch.setattr(devices, "room_for_rows", lambda device: 0)
    table = clicks(1000).drop("clicked")
    assert fw.DeepFMRegressor(**SMALL, hidden_units=(16,), device=GPU).fit(table, "score").evaluate(table)["r2"] > 0.5


def test_a_fit_goes_on_from_its_checkpoint(tmp_path, monkeypatch):
    table, steps, step = clicks(600).drop("score"), [], Run.step
    estimator = fw.DeepFMClassifier(**SMALL | {"max_epochs": 4}, hidden_units=(16,), device=GPU)
    expected = raw_scores(clone(estimator).fit(table, "clicked"), table)

    def dying(run, *arguments):
        steps.append(len(run.history))
        if len(steps) == 3:
            raise KeyboardInterrupt
        step(run, *arguments)

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    monkeypatch.setattr(Run, "step", dying)
    with pytest.raises(KeyboardInterrupt):
        estimator.set_params(checkpoint=tmp_path / "checkpoint").fit(table, "clicked")
    np.testing.assert_allclose(raw_scores(estimator.fit(table, "clicked"), table), expected, atol=0.1)
    assert steps == [0, 1, 2, 2, 3]
