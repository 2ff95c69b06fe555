"""Makes an estimator's constructor, and the tables in its docstring, from the groups of settings that it inherits."""

import inspect
import re
from dataclasses import Field, dataclass, fields
from textwrap import fill
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T", bound=type)
_INDENT = " " * 4


def _spelled(annotation: str) -> str:
    """Spells a type as numpydoc does: `int | Auto` as `int or "auto"`."""
    text = re.sub(r"Literal\[(.*?)\]", r"{\1}", annotation)
    return re.sub(r"\bAny\b", "object", text).replace("Auto", '"auto"').replace(" | ", " or ")


def _entry(head: str, doc: str) -> str:
    return f"{head}\n{fill(doc, 100, initial_indent=_INDENT, subsequent_indent=_INDENT)}"


def _parameter(estimator: type, field: Field[Any]) -> str:
    """A class that only changes a setting's default inherits its description."""
    namesakes = (getattr(base, "__dataclass_fields__", {}).get(field.name) for base in estimator.__mro__)
    declared = next(other.metadata["declared"] for other in namesakes if other and other.metadata)
    return _entry(f"{field.name} : {_spelled(str(field.type))}, default={field.default!r}", declared.doc)


def _attribute(name: str, attribute: property) -> str:
    annotation = inspect.get_annotations(attribute.fget)["return"]  # type: ignore[arg-type]
    return _entry(f"{name} : {_spelled(annotation)}", " ".join(str(attribute.__doc__).split()))


@dataclass_transform(eq_default=False)
def estimator(cls: T) -> T:
    """Gives the class its `__init__`, and puts Parameters and Attributes before the Examples of its docstring."""
    dataclass(eq=False, repr=False)(cls)
    by_name = {field.name: field for field in fields(cls)}
    parameters = [_parameter(cls, by_name[name]) for name in inspect.signature(cls).parameters]
    attributes = [
        _attribute(name, value)
        for name, value in inspect.getmembers(cls)
        if isinstance(value, property) and name.endswith("_") and not name.startswith("_")
    ]
    summary, heading, examples = inspect.cleandoc(cls.__doc__ or "").partition("Examples\n")
    sections = ["Parameters", "-" * 10, *parameters, "", "Attributes", "-" * 10, *attributes, "", ""]
    cls.__doc__ = summary + "\n".join(sections) + heading + examples
    return cls
