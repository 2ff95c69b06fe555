"""How fieldwise reports a problem that its user can mend."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class FieldwiseError(ValueError):
    """Bad input or settings. The message names the place and the remedy."""


class FieldwiseWarning(UserWarning):
    """Input that was accepted, but may not mean what its author thinks."""


def warn(message: str) -> None:
    warnings.warn(message, FieldwiseWarning, stacklevel=3)


def printable(value: object) -> str:
    """Text that a terminal will show, and not act on."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], str(value))


def quoted(value: object, limit: int = 60) -> str:
    """A user's value for a message: in quotes, with control characters escaped, and cut if long."""
    text = str(value)
    return repr(text if len(text) <= limit else text[:limit] + "…")


def listed(values: list, limit: int = 12) -> str:
    rest = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(map(quoted, values[:limit])) + rest


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise FieldwiseError(f"This needs {error.name}. Install it with: pip install 'fieldwise[{extra}]'") from None
