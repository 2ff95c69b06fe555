"""PyTorch's global state, borrowed and given back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fieldwise.errors import FieldwiseError

_CPU = torch.device("cpu")
_GENERATORS = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Modules draw from the global generators, so fits in several threads take turns at them."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    with _GENERATORS:
        states = [generator.get_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


@contextmanager
def threads(n_threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if before == n_threads:
        yield
        return
    torch.set_num_threads(n_threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def explaining_gpu_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise FieldwiseError(
            "The GPU ran out of memory. Lower batch_size, n_factors or hidden_units, raise min_count on the largest "
            f"columns, or use device='cpu' (--device cpu). PyTorch says: {str(error).partition('. If')[0]}"
        ) from None
