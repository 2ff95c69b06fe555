"""The Python reference as Markdown, from the docstrings as `help` shows them.

The estimators' docstrings are put together on import, so a tool that only reads the source would miss them. The
estimators also share most of their members, so each member is described once, and a search finds it once.
"""

import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numpydoc.docscrape import NumpyDocString, Parameter

import fieldwise as fw
from fieldwise.features.kinds import Kind
from fieldwise.training.settings import DECLARED

_SIGNATURE_WIDTH = 90  # characters that fit the page
PUBLIC = {name: getattr(fw, name) for name in fw.__all__}
_FAMILIES = ("FM", "FFM", "DeepFM", "WideDeep", "Deep")  # in the order in which a reader should meet them
ESTIMATORS = [
    name for family in _FAMILIES for task in ("Classifier", "Regressor", "Ranker") if (name := family + task) in PUBLIC
]
KINDS = [name for name, value in PUBLIC.items() if inspect.isclass(value) and issubclass(value, Kind)]


def _docstring(value: Any) -> NumpyDocString:
    return NumpyDocString(inspect.getdoc(value) or "")


def _prose(lines: Iterable[str]) -> str:
    """Keeps a name such as <rest> from being taken for HTML."""
    return re.sub(r"(`[^`]*`)|<", lambda found: found[1] or "&lt;", "\n".join(lines))


def _signature(name: str, value: Callable[..., Any]) -> str:
    """Gives it without annotations, as the docstring has the types."""
    signature = inspect.signature(value)
    parameters = [own.replace(annotation=own.empty) for own in signature.parameters.values() if own.name != "self"]
    bare = signature.replace(parameters=parameters, return_annotation=signature.empty)
    lines = textwrap.fill(f"{name}{bare}", _SIGNATURE_WIDTH, subsequent_indent="    ")
    return f"```python\n{lines}\n```"


def _definitions(entries: list[Parameter], prefix: str = "") -> Iterator[str]:
    for name, type_, lines in entries:
        yield f"{prefix}{f'`{name}`: ' if name else ''}*{type_}*\n:   {' '.join(_prose(lines).split())}"


def _summary(docstring: NumpyDocString) -> str:
    return _prose([*docstring["Summary"], "", *docstring["Extended Summary"]])


def _examples(docstring: NumpyDocString) -> str:
    return re.sub(r"(?ms)^>>> .*?(?=\n\n|\Z)", r"```pycon\n\g<0>\n```", "\n".join(docstring["Examples"]))


def _described(name: str, value: Any) -> Iterator[str]:
    docstring = _docstring(value)
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        yield _signature(name, value)
    yield _summary(docstring)
    yield from _definitions(docstring["Parameters"])
    yield from _definitions(docstring["Returns"], "Returns ")
    yield _examples(docstring)


def _methods(estimator: str) -> dict[str, Any]:
    """Gives those that fieldwise defines. scikit-learn documents the others."""
    functions = inspect.getmembers(PUBLIC[estimator], inspect.isfunction)
    return {name: f for name, f in functions if not name.startswith("_") and f.__module__.startswith("fieldwise")}


def _entries(estimator: str, section: str) -> dict[str, tuple[str, str]]:
    return {name: (type_, _prose(lines)) for name, type_, lines in _docstring(PUBLIC[estimator])[section]}


def _shared(members_of: Callable[[str], dict[str, Any]]) -> list[tuple[str, dict[Any, list[str]]]]:
    """Lists each member's name with its forms, and for each form the estimators that have it."""
    owners: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for estimator in ESTIMATORS:
        for name, form in members_of(estimator).items():
            owners[name][form].append(estimator)
    return sorted(owners.items())


def _links(names: Iterable[str], page: str) -> str:
    return ", ".join(f"[`{name}`]({page}.md#{name.lower()})" for name in names)


def _owners(estimators: list[str]) -> str:
    lacking = [name for name in ESTIMATORS if name not in estimators]
    if not lacking:
        return "For all estimators."
    if len(lacking) < len(estimators) / 2:
        return f"For all estimators but {_links(lacking, 'estimators')}."
    return f"For {_links(estimators, 'estimators')}."


def _flag(name: str) -> str:
    if name not in DECLARED or not DECLARED[name].domain.flag_type:
        return ""
    return f"The flag is `{DECLARED[name].flag or '--' + name.replace('_', '-')}`. "


def _estimators() -> Iterator[str]:
    for name in ESTIMATORS:
        docstring = _docstring(PUBLIC[name])
        yield from (f"## `{name}`", _summary(docstring), _examples(docstring))
        yield f"**Parameters:** {_links(_entries(name, 'Parameters'), 'parameters')}"
        yield f"**Methods:** {_links(_methods(name), 'methods')}"
        yield f"**Attributes:** {_links(_entries(name, 'Attributes'), 'attributes')}"


def _section(section: str) -> Iterator[str]:
    for name, forms in _shared(lambda estimator: _entries(estimator, section)):
        yield f"## `{name}`"
        for (type_, text), owners in forms.items():
            yield from (f"*{type_}*", text, f"<small>{_flag(name)}{_owners(owners)}</small>")


def _all_methods() -> Iterator[str]:
    for name, forms in _shared(_methods):
        yield f"## `{name}`"
        for method, owners in forms.items():
            yield from (f"<small>{_owners(owners)}</small>", *_described(name, method))


def _names(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        yield from (f"## `{name}`", *_described(f"fw.{name}", PUBLIC[name]))


def pages() -> dict[str, str]:
    """Gives each page's text by its name."""
    others = sorted((name for name in PUBLIC if name not in (*ESTIMATORS, *KINDS)), key=str.swapcase)
    paragraphs = {
        "estimators": ["# Estimators", "Only the first parameter may be given by position.", *_estimators()],
        "parameters": ["# Parameters", *_section("Parameters")],
        "methods": ["# Methods", "The estimators also have scikit-learn's, such as `get_params`.", *_all_methods()],
        "attributes": ["# Fitted attributes", *_section("Attributes")],
        "kinds": ["# Column kinds", "[Declaring columns](../columns.md) shows how to use them.", *_names(KINDS)],
        "functions": ["# Functions and other names", *_names(others)],
    }
    return {name: "\n\n".join(own) for name, own in paragraphs.items()}
