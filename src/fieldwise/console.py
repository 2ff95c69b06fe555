"""Progress, and what was decided for each column, on a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Sequence
from typing import IO, TYPE_CHECKING, Any, cast

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fieldwise.errors import printable
from fieldwise.features.encoder import Encoder
from fieldwise.streams import Expendable
from fieldwise.training.progress import Progress

if TYPE_CHECKING:
    import rich.progress

_MOST_COLUMNS_SHOWN = 60
_FEW_COLUMNS, _FEW_CHANGES = 12, 4  # With the summary and some notes, a quiet fit then takes some 30 lines.
# A quiet log shows that the fit is alive by an epoch after so many seconds, and then at times that grow by a factor.
_FIRST_SIGN_OF_LIFE, _SILENCE_GROWTH = 30.0, 4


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


def columns_table(lines: Sequence[Sequence[Any]], most: int | None = None) -> Table:
    """Takes the lines that an encoder's `describe` gives."""
    if most and len(lines) > most:
        lines = [*lines[: most - 1], (f"and {len(lines) - most + 1:,} more", "", None, "see fieldwise inspect")]
    return table_of(("column", "kind", "features", "decided"), lines)


def _bar_on(console: Console) -> rich.progress.Progress:
    """Makes a bar with one task."""
    from rich import progress  # slow to load, and of no use in a log

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.TaskProgressColumn(text_format_no_percentage="{task.completed:,} rows"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[losses]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("Starting", total=None, losses="")
    return bar


class ConsoleProgress(Progress):
    """On stderr. The bar shows only on a terminal, and only inside a `with` block."""

    def __init__(self, is_verbose: bool = False) -> None:
        self.console, self.is_verbose = console_on(cast(IO[str], Expendable(sys.stderr))), is_verbose
        self._bar, self._losses = _bar_on(self.console) if self.console.is_terminal else None, ""
        self._started, self._next_sign_of_life = time.monotonic(), 0.0  # The first epoch shows that training began.
        self._kinds_shown: set[tuple[str, str]] = set()

    def __enter__(self) -> ConsoleProgress:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def stage(self, name: str, total: int | None = None) -> None:
        if self._bar:
            self._bar.remove_task(self._bar.task_ids[0])
            self._bar.add_task(name, total=total, losses=self._losses)

    def advance(self, n_rows: int) -> None:
        if self._bar:
            self._bar.advance(self._bar.task_ids[0], n_rows)

    def columns(self, encoder: Encoder) -> None:
        """When a quiet fit reads its table again, only the columns that changed are shown."""
        lines, most = encoder.describe(), _FEW_CHANGES if self._kinds_shown else _FEW_COLUMNS
        if self.is_verbose:
            self.console.print(columns_table(lines, _MOST_COLUMNS_SHOWN))
        elif new := [line for line in lines if line[:2] not in self._kinds_shown]:
            if len(new) > most:  # What was left out is likeliest to be a surprise.
                new.sort(key=lambda line: line[1] != "ignore")
            self.console.print(columns_table(new, most))
        self._kinds_shown = {line[:2] for line in lines}

    def epoch(self, record: dict[str, Any]) -> None:
        losses = [f"{name.replace('_', ' ', 1)} {value:#.5g}" for name, value in record.items() if name != "epoch"]
        self._losses, seconds = printable(losses[-1]), time.monotonic() - self._started
        if self.is_verbose or (seconds >= self._next_sign_of_life and not self.console.is_terminal):
            self._next_sign_of_life = max(_SILENCE_GROWTH * seconds, _FIRST_SIGN_OF_LIFE)
            self.note("  ".join([f"epoch {record['epoch']:>3}", *losses]))

    def detail(self, text: str) -> None:
        if self.is_verbose:
            self.note(text)

    def note(self, text: str) -> None:
        self.console.print(plain(text), soft_wrap=True)
