"""A flag for each setting, made from its declaration."""

from collections.abc import Iterable
from dataclasses import field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from cyclopts import Parameter

from fieldwise.errors import FieldwiseError
from fieldwise.features.target import as_label
from fieldwise.training.registry import MODELS
from fieldwise.training.settings import DECLARED

_MORE_HELP = {
    "model": f" One of {', '.join(name for name in MODELS if name != 'custom')}.",
    "class_weight": ' Write weights as "no=1,yes=5".',
    "checkpoint": " By default OUTPUT.checkpoint.",
    "random_state": " By default 0.",
}


def _flag(name: str) -> tuple[str, Any, Any]:
    declared = DECLARED[name]
    kind, spelled = declared.domain.flag_type, declared.flag or f"--{name.replace('_', '-')}"
    is_negation = spelled.startswith("--no-")
    parameter = Parameter(
        name=spelled,
        help=("Do not " + declared.doc[0].lower() + declared.doc[1:] if is_negation else declared.doc)
        + _MORE_HELP.get(name, ""),
        consume_multiple=kind in (list[int], list[str]),
        allow_leading_hyphen=name in ("positive", "class_weight"),  # as in the label -1
    )
    return name, Annotated[(str if kind is dict else kind) | None, parameter], field(default=None)


def _flags(names: Iterable[str]) -> Any:
    flags = [_flag(name) for name in names if DECLARED[name].domain.flag_type]
    made = make_dataclass("Flags", flags, frozen=True, kw_only=True)
    made.__module__ = __name__  # Cyclopts does not look into a class that seems to be of the standard library.
    return Parameter(name="*", group="Settings")(made)


if TYPE_CHECKING:
    TrainFlags: TypeAlias = Any
    CompareFlags: TypeAlias = Any
else:
    _OF_ONE_FIT = {"model", "checkpoint", "workers", "ray_address"}
    TrainFlags = _flags(sorted(DECLARED, key=lambda name: name not in ("model", "task", "positive")))
    CompareFlags = _flags(name for name in DECLARED if name not in _OF_ONE_FIT)


def _weights_by_label(text: str) -> Any:
    if text == "balanced":
        return text
    try:
        return {as_label(label): float(weight) for label, weight in (pair.rsplit("=", 1) for pair in text.split(","))}
    except ValueError:
        raise FieldwiseError(f"--class-weight must be 'balanced', or such as 'no=1,yes=5'; got {text!r}.") from None


def values_of(flags: Any) -> dict[str, Any]:
    """Gives the settings whose flags were used, by the settings' names."""
    values = {name: value for name, value in (vars(flags) if flags else {}).items() if value is not None}
    for name, value in values.items():
        if (DECLARED[name].flag or "").startswith("--no-"):
            values[name] = not value
        elif DECLARED[name].domain.flag_type is dict:
            values[name] = _weights_by_label(value)
    return values
