"""How fieldwise reports a problem that its user can mend."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Control characters but for tab and newline, and the marks that reverse the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class FieldwiseError(ValueError):
    """Bad input or settings. The message names the place and the remedy.

    It is a `ValueError`, so code written for scikit-learn's estimators catches it too.

    Examples
    --------
    >>> import fieldwise as fw
    >>> try:
    ...     fw.FMClassifier().fit("absent.csv", "clicked")
    ... except fw.FieldwiseError as error:
    ...     print(error)
    No file matches absent.csv.
    """


class FieldwiseWarning(UserWarning):
    """Input that was accepted, but may not mean what its author thinks.

    Examples
    --------
    A pipeline that should stop at doubtful input turns these warnings into errors:

    >>> import pathlib, tempfile, warnings
    >>> import fieldwise as fw
    >>> with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
    ...     warnings.simplefilter("error", fw.FieldwiseWarning)
    ...     path = pathlib.Path(folder, "ratings.csv")
    ...     _ = path.write_text("user,item,stars\\nann,tea,4\\n,,\\n")
    ...     try:
    ...         fw.FMRegressor().fit(path, "stars")
    ...     except fw.FieldwiseWarning as warning:
    ...         print("line 3 has only empty cells" in str(warning))
    True
    """


def warn(message: str) -> None:
    warnings.warn(message, FieldwiseWarning, stacklevel=3)


def printable(value: object) -> str:
    """Escape control characters, so that a terminal shows the text and does not act on it."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], str(value))


def quoted(value: object, limit: int = 60) -> str:
    """Spell a user's value for a message: in quotes, with control characters escaped, and cut if long."""
    text = str(value)
    return repr(text if len(text) <= limit else text[:limit] + "…")


def listed(values: list, limit: int = 12) -> str:
    rest = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(map(quoted, values[:limit])) + rest


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise FieldwiseError(f"This needs {error.name}. Install it with: pip install 'fieldwise[{extra}]'") from None
