"""Prints a model's summary, for the commands that write one and for inspect."""

import sys
from pathlib import Path

from rich.filesize import decimal

from fieldwise.console import console_on, table_of
from fieldwise.explain.summary import summary_lines
from fieldwise.files import is_stream
from fieldwise.models.model import Model


def size_of(path: Path) -> str:
    return decimal(path.expanduser().stat().st_size)


def print_saved(lines: list[tuple[str, str]], path: Path, remark: str = "") -> None:
    if not is_stream(path):  # The lines would follow the model into /dev/stdout.
        console_on(sys.stdout).print(table_of(("", ""), [*lines, ("saved to", f"{path} ({size_of(path)}){remark}")]))


def print_summary(model: Model, path: Path, seconds: float | None = None) -> None:
    took = f", in {seconds:.1f} s" if seconds else ""
    lines = [*summary_lines(model), ("saved to" if seconds else "file", f"{path} ({size_of(path)}){took}")]
    console_on(sys.stdout).print(table_of(("", ""), lines))
