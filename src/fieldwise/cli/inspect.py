"""fieldwise inspect."""

import sys
from pathlib import Path

from fieldwise.cli.config import config_text
from fieldwise.cli.summary import print_summary
from fieldwise.console import columns_table, console_on
from fieldwise.models.model import Model


def run(model: Path, /, *, config: bool = False) -> None:
    """Show a model's settings, its quality in training, and what was decided for each column.

    Parameters
    ----------
    model
        A model file.
    config
        Print instead a TOML file that repeats the fit. Edit it, and pass it to train --config.
    """
    fitted = Model.load(model)
    if config:
        sys.stdout.buffer.write(config_text(fitted).encode())
        return
    print_summary(fitted, model)
    console = console_on(sys.stdout)
    console.print()
    console.print(columns_table(fitted.encoder))
    print("To get these settings as a file to edit, add --config.", file=sys.stderr)
