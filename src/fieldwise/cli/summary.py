"""Prints a model's summary, for the commands that write one and for inspect."""

import shlex
import subprocess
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


def _next_steps(model: Model, path: Path) -> list[tuple[str, str]]:
    name = subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))
    use = f"recommend {name} --for USER" if model.target.task == "ranking" else f"predict {name} ROWS"
    return [("next", f"fieldwise evaluate {name} HELD_OUT_ROWS"), ("", f"fieldwise {use}")]


def print_summary(model: Model, path: Path, seconds: float | None = None) -> None:
    """Given the `seconds` that training took, it is the summary of a new model."""
    if seconds:
        last = [("saved to", f"{path} ({size_of(path)}), in {seconds:.1f} s"), *_next_steps(model, path)]
    else:
        last = [("file", f"{path} ({size_of(path)})")]
    console_on(sys.stdout).print(table_of(("", ""), [*summary_lines(model), *last]))
