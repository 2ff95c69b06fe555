"""What a deep model's settings mean, and what is chosen where they are silent."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from itertools import combinations
from math import ceil
from typing import Any

import numpy as np
from torch import nn

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.networks.architecture import Architecture
from fieldwise.training.data.problem import Problem
from fieldwise.training.settings import AUTO, Settings, check_choice, check_number
from fieldwise.training.solvers.deep.devices import device_named
from fieldwise.training.solvers.deep.starts import factorization_for

FACTORIZED = ("torch-fm", "torch-ffm")
_OPTIONS = ("hidden_units", "batch_size", "batch_norm", "pooling", "device", "init", "network")
_MOST_LAYERS, _MOST_UNITS = 64, 2**16
_MOST_CROSSES = 45  # all pairs of ten fields
_CROSSED_KINDS = (kinds.Categorical, kinds.Binned)


def option(settings: Settings, name: str, default: Any = None) -> Any:
    value = settings.options.get(name)
    return default if value is None or (isinstance(value, str) and value == AUTO) else value


def _has_own_layers(settings: Settings) -> bool:
    return settings.model not in (*FACTORIZED, "custom")


def check(settings: Settings) -> None:
    unfit = [name for name in settings.options if name not in _OPTIONS]
    if not _has_own_layers(settings):
        unfit += [name for name in ("hidden_units", "batch_norm") if option(settings, name) is not None]
    if settings.model in FACTORIZED and option(settings, "pooling") == "attention":
        unfit.append("pooling")
    if settings.l1 and settings.model in ("mlp", "dcnv2", "finalmlp", "custom"):
        unfit.append("l1")
    if unfit:
        raise FieldwiseError(f"{listed(unfit)} does not apply to {settings.model}. Remove it.")
    if settings.n_factors == 0:
        raise FieldwiseError(f"{settings.model} needs at least 1 factor. For none, choose the linear model.")
    units = option(settings, "hidden_units", [1])
    if isinstance(units, str) or not isinstance(units, Sequence) or not 1 <= len(units) <= _MOST_LAYERS:
        raise FieldwiseError(f"hidden_units must list 1 to {_MOST_LAYERS} widths, such as [256, 128]; got {units!r}.")
    for width in units:
        check_number("Each of hidden_units", width, 1, _MOST_UNITS, whole=True, optional=False)
    check_number("batch_size", option(settings, "batch_size"), 1, whole=True)
    check_choice("batch_norm", option(settings, "batch_norm", AUTO), (AUTO, True, False))
    check_choice("pooling", option(settings, "pooling", AUTO), (AUTO, "attention", "mean"))
    device_named(option(settings, "device"))
    if settings.model == "custom":
        check_module_class(option(settings, "network"))
    if (init := option(settings, "init")) is not None:
        factorization_for(init, settings)


def check_module_class(module_class: Any) -> None:
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise FieldwiseError(
            "Your own network must be a subclass of torch.nn.Module, passed from Python as network=TheClass: "
            "the class itself, not an instance."
        )
    try:
        inspect.signature(module_class).bind(1, 1)
    except TypeError:
        raise FieldwiseError(
            f"{module_class.__name__} is made with two numbers. Give it __init__(self, n_fields, n_factors)."
        ) from None


def default_crosses(encoder: Encoder) -> dict[str, kinds.Cross]:
    """The pairs of single-valued fields with the fewest combinations, as each of those is seen most often."""
    sizes = {coder.name: coder.size for coder in encoder.coders if isinstance(coder.kind, _CROSSED_KINDS)}
    smallest = sorted((name for name in sizes if sizes[name] > 2), key=sizes.__getitem__)[: _MOST_CROSSES + 1]
    pairs = sorted(combinations(smallest, 2), key=lambda pair: sizes[pair[0]] * sizes[pair[1]])[:_MOST_CROSSES]
    taken = {*encoder.field_names, *encoder.starts(), *encoder.left_out}
    return {name: kinds.Cross(*pair) for pair in pairs if (name := "×".join(pair)) not in taken}


def _width(problem: Problem) -> float:
    """A row's entries. A long list counts as a few, since its values are small."""
    return min(problem.train.n_entries / problem.train.n_rows, 2 * len(problem.encoder.field_names) + 20)


def table_rate(problem: Problem) -> float:
    """AdaGrad's and FTRL's rate as a multiple of Adam's. The steps of a row's entries add up in its score."""
    return 200 * min((10 / max(_width(problem), 1)) ** 0.5, 1)


def defaults(problem: Problem, settings: Settings) -> dict[str, Any]:
    n_factors = 4 if settings.model == "torch-ffm" else 16
    if (init := option(settings, "init")) is not None:
        n_factors = factorization_for(init, settings)[1].n_factors
    # The more terms a score has, the smaller each must be expected to be.
    width = _width(problem)
    n_embedded = width - len(problem.encoder.pairs) * (settings.model == "widedeep")
    l2 = np.clip(1.3 * n_embedded * max(n_embedded / 14, 1), 8, 150)
    linear_l2 = np.clip(max(0.3 * width, l2 / 5), 3, 30)
    n_steps = ceil(problem.totals.n_rows / batch_size(problem, settings))
    max_epochs = 100 if problem.valid and settings.early_stopping else min(max(ceil(1000 / n_steps), 3), 50)
    return {
        "solver": "adam",
        "n_factors": n_factors,
        "learning_rate": 1e-3,
        "l2": float(round(l2)),
        "linear_l2": float(round(linear_l2)) if settings.l2 == AUTO else settings.l2,
        "dropout": 0.1,
        "max_epochs": max_epochs,
    }


def batch_size(problem: Problem, settings: Settings) -> int:
    """By default a power of two that makes about 128 steps of an epoch."""
    fitting = 2 ** round(np.log2(np.clip(problem.totals.n_rows / 128, 32, 2048)))
    return int(option(settings, "batch_size", fitting))


def _attention(encoder: Encoder, settings: Settings) -> list[list[int]]:
    """A sequence's candidate is the field whose vocabulary it shares, or else the field of the item column."""
    pooling, starts, pairs = option(settings, "pooling"), encoder.starts(), []
    if pooling == "mean" or settings.model in FACTORIZED:
        return []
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
    if pooling == "attention" and not pairs:
        raise FieldwiseError(
            "pooling='attention' needs a sequence and its candidate item. Declare a column as "
            "Sequence(vocabulary='the item field'), or a History of earlier items."
        )
    return pairs


def architecture(encoder: Encoder, settings: Settings) -> Architecture:
    n_fields, has_layers = len(encoder.field_names), _has_own_layers(settings)
    return Architecture(
        name=settings.model,
        n_fields=n_fields,
        n_embedded=n_fields - len(encoder.pairs) * (settings.model == "widedeep"),
        n_factors=int(settings.n_factors),
        hidden_units=[int(width) for width in option(settings, "hidden_units", (256, 128))] if has_layers else [],
        batch_norm=has_layers and bool(option(settings, "batch_norm", True)),
        attention=_attention(encoder, settings),
        class_name=option(settings, "network").__name__ if settings.model == "custom" else None,
    )
