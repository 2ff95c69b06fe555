"""Progress, and what was decided for each column, on a terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import IO, Any, cast

import rich.progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fieldwise.errors import printable
from fieldwise.features.encoder import Encoder
from fieldwise.streams import Expendable
from fieldwise.training.progress import Progress

_MOST_COLUMNS_SHOWN = 60


def plain(value: object) -> Text:
    """Text that neither Rich nor the terminal will act on."""
    return Text(printable(value))


def console_on(file: IO[str]) -> Console:
    return Console(file=file, highlight=False, markup=False, emoji=False, width=None if file.isatty() else 200)


def table_of(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    """Numbers are set to the right, floats with 5 significant digits."""
    rows, table = list(rows), Table(box=None, pad_edge=False, show_header=any(headers))
    for i, header in enumerate(headers):
        is_numeric = all(isinstance(row[i], int | float | None) for row in rows)
        table.add_column(plain(header), justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(plain(_spelled(cell)) for cell in row))
    return table


def _spelled(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:#.5g}".removesuffix(".")
    return "-" if cell is None else f"{cell:,}" if type(cell) is int else str(cell)


def columns_table(encoder: Encoder, most: int | None = None) -> Table:
    lines: list[Sequence[Any]] = list(encoder.describe())
    if most and len(lines) > most:
        lines[most:] = [(f"and {len(lines) - most:,} more", "", None, "see fieldwise inspect")]
    return table_of(("column", "kind", "features", "decided"), lines)


class ConsoleProgress(Progress):
    """On stderr. The bar shows only on a terminal, and only inside a `with` block."""

    def __init__(self) -> None:
        self.console = console_on(cast(IO[str], Expendable(sys.stderr)))
        parts = rich.progress.TextColumn("{task.description}", markup=False), rich.progress.BarColumn()
        rows = rich.progress.TextColumn("{task.completed:,} rows"), rich.progress.TimeRemainingColumn()
        self._bar = rich.progress.Progress(
            *parts,
            *rows,
            console=self.console,
            transient=True,
            redirect_stdout=False,
            disable=not self.console.is_terminal,
        )
        self._task = self._bar.add_task("Starting", total=None)

    def __enter__(self) -> ConsoleProgress:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def stage(self, name: str, total: int | None = None) -> None:
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(name, total=total)

    def advance(self, n_rows: int) -> None:
        self._bar.advance(self._task, n_rows)

    def columns(self, encoder: Encoder) -> None:
        self.console.print(columns_table(encoder, _MOST_COLUMNS_SHOWN))

    def epoch(self, record: dict[str, Any]) -> None:
        losses = "".join(
            f"  {name.replace('_', ' ')} {value:#.5g}" for name, value in record.items() if name != "epoch"
        )
        self.note(f"epoch {record['epoch']:>3}{losses}")

    def note(self, text: str) -> None:
        self.console.print(plain(text), soft_wrap=True)
