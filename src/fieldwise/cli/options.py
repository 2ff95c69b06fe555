"""Flags that several commands share."""

import os
import stat
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from fieldwise.errors import FieldwiseError
from fieldwise.files import check_not_an_input, check_writable
from fieldwise.tables.sources import Files, paths_of

Output = Annotated[Path, Parameter(name=("--output", "-o"))]
OptionalOutput = Annotated[Path | None, Parameter(name=("--output", "-o"))]
Names = Annotated[list[str] | None, Parameter(consume_multiple=True)]
Threads = Annotated[int | None, Parameter(help="The number of threads; by default all. It does not change results.")]
Verbose = Annotated[bool, Parameter(help="Show every column, every epoch and every setting that is tried.")]


@Parameter(name="*", group="Reading files")
@dataclass(frozen=True, kw_only=True)
class Reading:
    separator: str | None = None
    """What stands between cells, or "tab". By default it is found among , tab ; | and ::"""
    encoding: str | None = None
    """The encoding of text files; by default UTF-8."""
    no_header: bool = False
    """The first line is data. Columns are then named x0, x1, and so on."""
    decimal: str | None = None
    """The decimal mark, "." or ",". By default it is found from the numbers."""

    def files(self, paths: Sequence[str | Path], configured: dict[str, Any] | None = None) -> Files:
        """Flags take precedence over the `configured` arguments of `Files`."""
        flags = asdict(self) | {"header": False if self.no_header else None, "no_header": None}
        return Files(list(paths), **(configured or {}) | given(flags))


DEFAULT_READING = Reading()


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Roles:
    exposure: str | None = None
    """For the losses poisson and tweedie: a column of each row's time at risk. A model reads it again later."""
    offset: str | None = None
    """A column of base scores, which are added to the raw score. A model reads it again later."""
    group: str | None = None
    """A column of queries, whose rows are validated and ranked together. In libsvm text it is qid."""


NO_ROLES = Roles()


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def check_output(output: Path | None, inputs: Sequence[str | Path]) -> None:
    """Check, before any work, that the output can be written, and would not replace an input."""
    if output is None:
        _check_stdout(inputs)
        return
    check_writable(output)
    if output.expanduser().is_file():
        check_not_an_input(output, paths_of(list(inputs)))


def _check_stdout(inputs: Sequence[str | Path]) -> None:
    """Refuse `>> rows.csv`, which would have a command read its own output."""
    try:
        status = os.fstat(sys.stdout.fileno())
        paths = paths_of(list(inputs)) if stat.S_ISREG(status.st_mode) else []
    except (OSError, FieldwiseError):  # stdout has no descriptor; or an input is absent, which its reader will say.
        return
    if read := [path for path in paths if os.path.samestat(status, path.stat())]:
        raise FieldwiseError(f"stdout goes to {read[0]}, which is also an input. Choose another output.")
