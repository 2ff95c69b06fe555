"""Where a deep model trains and predicts."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from fieldwise.errors import FieldwiseError, warn
from fieldwise.models.model import Model
from fieldwise.models.network import NetworkScorer
from fieldwise.networks.architecture import Architecture
from fieldwise.networks.entries import TensorRows
from fieldwise.networks.network import Network
from fieldwise.networks.runtime import seeded
from fieldwise.rows import Rows
from fieldwise.training.settings.declaring import AUTO, is_auto
from fieldwise.training.solvers.deep.updates import Layers, LazyVectors, SparseGradient, totals


def device_named(name: Any, or_any: bool = False) -> torch.device:
    """The name "auto" means a GPU that works, or else the CPU. With `or_any`, so does an absent GPU's."""
    if is_auto(name):
        return _first_that_works()
    if (name := str(name)) == "cpu":
        return torch.device(name)
    if not (found := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise FieldwiseError(f"device must be 'auto', 'cpu', 'cuda' or such as 'cuda:1'; got {name!r}.")
    if int(found[1] or 0) < (n_gpus := torch.cuda.device_count()):
        return torch.device("cuda", int(found[1] or torch.cuda.current_device()))
    if or_any:
        return device_named(AUTO)
    raise FieldwiseError(f"device is {name!r}, but PyTorch finds {n_gpus} CUDA devices. Choose 'auto' or 'cpu'.")


@cache
def _first_that_works() -> torch.device:
    """PyTorch also lists a GPU that it has no kernels for, or whose driver or memory is not enough."""
    if torch.cuda.is_available():
        try:
            try_a_step(gpu := torch.device("cuda", torch.cuda.current_device()))
            return gpu
        except (RuntimeError, AssertionError) as error:  # PyTorch raises both
            cause = str(error).partition("\n")[0]
            warn(f"A trial step failed on the GPU, so the CPU is used. Set device='cpu' to skip the trial. {cause}")
    return torch.device("cpu")


@torch.enable_grad()
def try_a_step(device: torch.device) -> None:
    """Trains a tiny DeepFM for one step, with the kinds of kernel that a fit needs. Raises what PyTorch does."""
    shape = Architecture(name="deepfm", n_fields=2, n_embedded=2, n_factors=4, hidden_units=[8], batch_norm=True)
    rows = Rows.of(np.arange(24) % 5, offsets=np.arange(9) * 3, fields=np.tile([0, 1, 1], 8))
    entries = TensorRows(rows, shape.n_fields, device).whole()
    with seeded(0, device):
        network = Network(shape, dropout=0.1).to(device, torch.float32)
        table = LazyVectors(*(torch.ones(size, dtype=torch.float32, device=device) for size in ((5, 4), 5)))
        vectors, layers = table.read(entries.features).requires_grad_(), Layers(network.parameters())
        fields = network.embed(entries, lambda _: entries.values, lambda _: vectors)
        with mixed_precision(device):
            loss = network(fields).float().square().sum()
    *by_layer, by_vector = torch.autograd.grad(loss, [*layers.parameters, vectors], materialize_grads=True)
    layers.step(by_layer, 0.1)
    table.step(next(totals(SparseGradient(entries.features, by_vector), keeps_shape=True)), rate=0.1, l2=0.1)
    if not table.whole().sum().isfinite():
        raise RuntimeError("Its results were not finite.")


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    """bfloat16 has the range of float32, so it needs no loss scaling. GPUs have it from Ampere on."""
    has_it = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.autocast("cuda", torch.bfloat16) if has_it else nullcontext()


def room_for_rows(device: torch.device) -> int:
    """In bytes. On the CPU, the data set already keeps what fits."""
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 0


def predicting_on(model: Model, name: Any, or_any: bool = False) -> Model:
    """Gives the model that scores batches on the named GPU. The name "auto" leaves it on the CPU."""
    if is_auto(name) or (device := device_named(name, or_any)).type == "cpu":
        return model
    if not isinstance(model.scorer, NetworkScorer):
        raise FieldwiseError("Only a deep model predicts on a GPU. Remove --device.")
    return replace(model, scorer=replace(model.scorer, device=str(device)))
