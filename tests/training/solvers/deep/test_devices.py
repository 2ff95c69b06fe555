"""What can be shown of the GPU's path without one. tests/test_gpu.py has the rest."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from estimator_suite import every_kind
from losses_support import JOBS, table_for
from support import clicks, raw_scores
from torch.utils._python_dispatch import TorchDispatchMode

import fieldwise as fw
from fieldwise.distributed.cluster import threads_that_fit
from fieldwise.features.labelled import Labelled
from fieldwise.networks.bodies import BODIES
from fieldwise.training import registry
from fieldwise.training.backend import Backend
from fieldwise.training.data.dataset import Store
from fieldwise.training.settings import Settings
from fieldwise.training.solvers.deep import devices, solver, updates

SMALL = {"n_factors": 4, "l2": 1.0, "learning_rate": 0.003, "batch_size": 32, "max_epochs": 2, "early_stopping": False}


class Recorder(TorchDispatchMode):
    """Lists each operation with its arguments: tensors by their shapes, and the rest by value."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        shapes = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda tensor: tuple(tensor.shape), (arguments, keywords)
        )
        self.calls.append((operation, str(shapes)))
        return operation(*arguments, **keywords or {})


def solver_without_values(monkeypatch, table, roles, **settings):
    """PyTorch's meta device holds shapes alone, so whatever would wait for a GPU's values raises an error there."""
    monkeypatch.setattr(devices, "device_named", lambda *_, **__: torch.device("meta"))
    monkeypatch.setattr(devices, "room_for_rows", lambda device: 2**30)
    given = registry.with_task(Settings(**SMALL | settings))
    problem = Backend().read(Labelled.of(table, "y", **roles), None, given, Store())
    return registry.solver(problem, registry.resolved(problem, given))


@pytest.mark.parametrize("model", sorted(BODIES.keys() - {"custom"}))
def test_no_step_on_lists_and_sequences_asks_the_device_for_a_value(model, monkeypatch):
    table, columns = every_kind(clicks(64).drop("score").rename({"clicked": "y"}))
    deep = solver_without_values(monkeypatch, table, {}, model=model, columns=columns)
    for batch in deep.batches(1):
        deep.apply(gradients := deep.gradients(batch))
    assert deep.n_steps == 2
    with pytest.raises(RuntimeError):
        gradients.loss.item()


@pytest.mark.parametrize("loss", [loss for loss in JOBS if loss != "lambdarank"])
def test_steps_on_plain_rows_are_the_same_calls_so_a_graph_can_replay_them(loss, monkeypatch):
    monkeypatch.setattr(solver, "Vectors", updates.LazyVectors)
    job = JOBS[loss]
    deep = solver_without_values(monkeypatch, table_for(loss, 96), job.roles, model="deepfm", **job.parameters or {})
    deep.n_steps, steps = 100, []  # Batch norm's momentum has then settled.
    for batch in deep.batches(1):
        with Recorder() as recorder:
            deep.apply(deep.gradients(batch))
        steps.append(recorder.calls)
    assert len(steps[0]) > 100 and steps[0] == steps[1] == steps[2]


@pytest.mark.parametrize("vectors", [updates.Vectors, updates.LazyVectors])
def test_steps_that_keep_their_shapes_learn_what_the_others_do(vectors, monkeypatch):
    for name in "Vectors", "LazyVectors":
        monkeypatch.setattr(solver, name, vectors)
    table, columns = every_kind(clicks(200).drop("score"))
    estimator = fw.WideDeepClassifier(**SMALL, hidden_units=[8], columns=columns, device="cpu", n_jobs=1)
    expected = raw_scores(estimator.fit(table, "clicked"), table)
    monkeypatch.setattr(solver, "totals", lambda *gradients, keeps_shape: updates.totals(*gradients, keeps_shape=True))
    np.testing.assert_allclose(raw_scores(estimator.fit(table, "clicked"), table), expected, atol=1e-4)


@pytest.fixture
def listed_gpu(monkeypatch):
    """PyTorch says that there is a GPU, on which nothing runs."""
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    devices._first_that_works.cache_clear()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    yield
    devices._first_that_works.cache_clear()


def test_auto_falls_back_to_the_cpu_if_a_trial_step_fails(listed_gpu):
    devices.try_a_step(torch.device("cpu"))
    table = clicks(100).drop("score")
    with pytest.warns(fw.FieldwiseWarning, match="trial step failed on the GPU, so the CPU is used"):
        assert fw.DeepFMClassifier(**SMALL).fit(table, "clicked").score(table, table["clicked"]) > 0.5


def test_running_out_of_memory_names_the_remedy(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20 GiB. If reserved memory is large, try")

    monkeypatch.setattr(solver.DeepSolver, "gradients", exhausted)
    with pytest.raises(fw.FieldwiseError, match=r"GPU ran out of memory. Lower batch_size.*allocate 20 GiB$"):
        fw.DeepFMClassifier(**SMALL).fit(clicks(100).drop("score"), "clicked")


def test_batches_are_scored_on_a_device_only_when_it_is_named(cli):
    table, columns = every_kind(clicks(200).drop("score"))
    estimator = fw.DeepFMClassifier(**SMALL, hidden_units=[8], columns=columns, device="cpu").fit(table, "clicked")
    model = estimator._model
    assert devices.predicting_on(model, "auto") is model
    rows = model.encoder.encode(next(model.batches(table)))
    # "cpu:0" is the CPU under another name, and so takes the path of a device.
    np.testing.assert_allclose(replace(model.scorer, device="cpu:0").score(rows), model.scorer.score(rows), atol=1e-5)
    estimator.save("model.fw")
    table.write_parquet("rows.parquet")
    assert "CUDA devices" in cli("predict", "model.fw", "rows.parquet", "--device", "cuda:99", status=2).err


def test_workers_with_gpus_are_sized_by_the_machines_that_have_them():
    machines = [{"CPU": 64}, {"CPU": 16, "GPU": 4}]
    assert threads_that_fit(machines, 4, None, need_gpus=False) == 16
    assert threads_that_fit(machines, 4, None, need_gpus=True) == 4
    assert threads_that_fit(machines, 4, 8, need_gpus=True) is None
