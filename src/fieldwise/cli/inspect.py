"""fieldwise inspect."""

import sys
from pathlib import Path

from fieldwise.cli.config import config_text
from fieldwise.cli.options import Threads
from fieldwise.cli.summary import print_summary
from fieldwise.console import columns_table, console_on, table_of
from fieldwise.limits import thread_count
from fieldwise.models.model import Model

_MOST_COLUMNS, _MOST_PAIRS = 60, 10  # about a screenful


def _print_importance(model: Model, n_threads: int) -> None:
    from fieldwise.explain.importance import Importance  # slow to load

    importance, console = Importance.of(model, None, n_threads), console_on(sys.stdout)
    ranked, total = list(importance.ranked().items()), importance.sizes.sum() or 1
    lines = [(name, size, f"{size / total:6.1%}") for name, size in ranked[:_MOST_COLUMNS]]
    console.print(table_of(("column", importance.units, "share"), lines))
    if len(ranked) > _MOST_COLUMNS:
        console.print(f"and {len(ranked) - _MOST_COLUMNS:,} more")
    pairs = importance.strongest_pairs(_MOST_PAIRS)
    console.print()
    console.print(table_of(pairs.columns, pairs.rows()) if len(pairs) else "No two columns interact.")


def run(model: Path, /, *, config: bool = False, importance: bool = False, threads: Threads = None) -> None:
    """Show a model's settings, its quality in training, and what was decided for each column.

    Parameters
    ----------
    model
        A model file.
    config
        Print instead a TOML file that repeats the fit. Edit it, and pass it to train --config.
    importance
        Print instead each column's importance and the strongest pairs, measured on the training rows that it keeps.
    """
    fitted = Model.load(model)
    if config:
        sys.stdout.buffer.write(config_text(fitted).encode())
        return
    if importance:
        _print_importance(fitted, thread_count(threads))
        return
    print_summary(fitted, model)
    console = console_on(sys.stdout)
    console.print()
    console.print(columns_table(fitted.encoder.describe()))
    print("To get these settings as a file to edit, add --config.", file=sys.stderr)
