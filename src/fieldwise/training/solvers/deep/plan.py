"""What a deep model's settings mean, and what is chosen where they are silent."""

from __future__ import annotations

import inspect
from itertools import combinations
from math import ceil
from typing import Any

import numpy as np
from torch import nn

from fieldwise.errors import FieldwiseError
from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies import body_class
from fieldwise.training.data.problem import Problem
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.solvers.base import Grid
from fieldwise.training.solvers.deep.devices import device_named
from fieldwise.training.solvers.deep.starts import initial_fm

_ENOUGH_STEPS = 1000  # for a fit that has no validation to stop by
_MOST_CROSSES = 45  # all pairs of ten fields
_CROSSED_KINDS = (kinds.Categorical, kinds.Binned)


def unused(settings: Settings) -> set[str]:
    """Names the deep models' settings that mean nothing to this one."""
    body = body_class(settings.model)
    applies = {
        "hidden_units": body.has_layers,
        "batch_norm": body.has_layers,
        "pooling": not body.is_factorization or settings.pooling == "mean",
        "l1": body.has_linear,
        "init": body.starts_from_fm,
        "network": settings.model == "custom",
    }
    return {name for name in applies if not applies[name]}


def check(settings: Settings) -> None:
    if settings.n_factors == 0:
        raise FieldwiseError(f"{settings.model} needs at least 1 factor. For none, choose the linear model.")
    device_named(settings.device)
    if settings.model == "custom":
        check_module_class(settings.network)
    if settings.init is not None:
        initial_fm(settings)


def check_module_class(module_class: Any) -> None:
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise FieldwiseError(
            "Your own network must be a subclass of torch.nn.Module, passed from Python as network=TheClass: "
            "the class itself, not an instance."
        )
    try:
        signature = inspect.signature(module_class)
        signature.bind(1, 1, **{name: 3 for name in signature.parameters if name == "n_classes"})
    except TypeError:
        raise FieldwiseError(
            f"{module_class.__name__} is made with two numbers. Give it __init__(self, n_fields, n_factors)."
        ) from None


def default_crosses(encoder: Encoder) -> dict[str, kinds.Cross]:
    """The pairs of single-valued fields with the fewest combinations, as each of those is seen most often."""
    sizes = {
        coder.name: coder.size for coder in encoder.coders if isinstance(coder.kind, _CROSSED_KINDS) and coder.sources
    }
    smallest = sorted((name for name in sizes if sizes[name] > 2), key=sizes.__getitem__)[: _MOST_CROSSES + 1]
    pairs = sorted(combinations(smallest, 2), key=lambda pair: sizes[pair[0]] * sizes[pair[1]])[:_MOST_CROSSES]
    taken = {*encoder.field_names, *encoder.starts(), *encoder.left_out}
    return {name: kinds.Cross(*pair) for pair in pairs if (name := "×".join(pair)) not in taken}


def _width(problem: Problem) -> float:
    """A row's entries. A long list counts as a few, since its values are small."""
    return min(problem.width, 2 * len(problem.encoder.field_names) + 20)


def table_rate(problem: Problem) -> float:
    """AdaGrad's and FTRL's rate as a multiple of Adam's. The steps of a row's entries add up in its score."""
    return 200 * min((10 / max(_width(problem), 1)) ** 0.5, 1)


def _batch_size(problem: Problem) -> int:
    """A power of two that makes about 128 steps of an epoch."""
    return 2 ** round(np.log2(np.clip(problem.totals.n_rows / 128, 32, 2048)))


def defaults(problem: Problem, settings: Settings) -> dict[str, Any]:
    body, encoder = body_class(settings.model), problem.encoder
    n_factors = 4 if body.is_field_aware else 16
    if settings.init is not None:
        n_factors = initial_fm(settings)[1].n_factors or n_factors
    # The more terms a score has, the smaller each must be expected to be.
    width = _width(problem)
    n_embedded = width if body.embeds_crosses else width - len(encoder.pairs)
    l2 = np.clip(1.3 * n_embedded * max(n_embedded / 14, 1), 8, 150)
    linear_l2 = np.clip(max(0.3 * width, l2 / 5), 3, 30)
    batch_size = _batch_size(problem) if settings.batch_size == AUTO else settings.batch_size
    epochs_for_enough_steps = ceil(_ENOUGH_STEPS / ceil(problem.totals.n_rows / batch_size))
    stops_early = problem.valid and settings.early_stopping
    layers = {"hidden_units": (256, 128), "batch_norm": True} if body.has_layers else {}
    return layers | {
        "solver": "adam",
        "n_factors": n_factors,
        "learning_rate": 1e-3,
        "l2": float(round(l2)),
        "linear_l2": float(round(linear_l2)) if settings.l2 == AUTO else settings.l2,
        "dropout": 0.1,
        "max_epochs": 100 if stops_early else min(max(epochs_for_enough_steps, 3), 50),
        "batch_size": batch_size,
        "pooling": "attention" if _candidates(encoder, settings) and not body.is_factorization else "mean",
        "device": str(device_named(AUTO)),
    }


def grids(given: Settings) -> dict[str, Grid]:
    """Gives steps of about 2.5 times around the defaults, which are only a first guess."""
    every = {
        "l2": Grid((1.0, 2.5, 6.0, 15.0, 40.0, 100.0, 250.0, 600.0)),
        "learning_rate": Grid((4e-4, 1e-3, 2.5e-3)),
        "dropout": Grid((0.0, 0.1, 0.3)),
        "n_factors": Grid((4, 8, 16, 32) if given.init is None else ()),
    }
    return {name: grid for name, grid in every.items() if getattr(given, name) == AUTO}


def _candidates(encoder: Encoder, settings: Settings) -> list[list[int]]:
    """Pairs each sequence's field with the field whose vocabulary it shares, or else that of the item column."""
    starts, pairs = encoder.starts(), []
    by_column = {coder.source: coder.name for coder in encoder.coders if isinstance(coder.kind, kinds.Categorical)}
    for coder in encoder.coders:
        if isinstance(coder.kind, kinds.Sequence):
            candidate = coder.kind.vocabulary or by_column.get(settings.item or "")
        elif isinstance(coder.kind, kinds.History) and coder.kind.mode == "earlier":
            candidate = by_column.get(coder.kind.item)
        else:
            continue
        if candidate:
            pairs.append([starts[coder.name][1], starts[candidate][1]])
    return pairs


def architecture(encoder: Encoder, settings: Resolved, n_outputs: int = 1) -> Architecture:
    body, n_fields = body_class(settings.model), len(encoder.field_names)
    attention = _candidates(encoder, settings) if settings.pooling == "attention" else []
    if settings.pooling == "attention" and not attention:
        raise FieldwiseError(
            "pooling='attention' needs a sequence and its candidate item. Declare a column as "
            "Sequence(vocabulary='the item field'), or a History of earlier items."
        )
    return Architecture(
        name=settings.model,
        n_fields=n_fields,
        n_embedded=n_fields if body.embeds_crosses else n_fields - len(encoder.pairs),
        n_factors=int(settings.n_factors),
        field_aware=body.is_field_aware,
        n_outputs=n_outputs,
        training_only=[encoder.starts()[coder.name][1] for coder in encoder.training_only],
        hidden_units=[int(width) for width in settings.hidden_units],
        batch_norm=bool(settings.batch_norm),
        attention=attention,
        class_name=settings.network and settings.network.__name__,
    )
