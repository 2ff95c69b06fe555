"""Prints a model's summary, for the commands that write one and for inspect."""

import sys
from pathlib import Path

from rich.filesize import decimal

from fieldwise.console import console_on, table_of
from fieldwise.explain.summary import summary_lines
from fieldwise.models.model import Model


def size_of(path: Path) -> str:
    return decimal(path.expanduser().stat().st_size)


def print_summary(model: Model, path: Path, seconds: float | None = None) -> None:
    took = f", in {seconds:.1f} s" if seconds else ""
    lines = [*summary_lines(model), ("saved to" if seconds else "file", f"{path} ({size_of(path)}){took}")]
    console_on(sys.stdout).print(table_of(("", ""), lines))
