"""fieldwise export."""

import sys
from pathlib import Path

from fieldwise.cli.options import DEFAULT_READING, Output, Reading, Threads, check_output
from fieldwise.errors import printable
from fieldwise.interop.exporting import Format, export
from fieldwise.limits import thread_count
from fieldwise.models.model import Model


def run(
    model: Path,
    files: list[str] | None = None,
    /,
    *,
    output: Output,
    format: Format | None = None,
    target: str | None = None,
    threads: Threads = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Write a model as ONNX, its embeddings as Parquet, or rows as it encodes them.

    Parameters
    ----------
    model
        A model file.
    files
        For libsvm and libffm text: the rows to encode.
    output
        The file to write: .onnx, .parquet, .libsvm or .libffm. The last two may also end in .gz.
    format
        What to write; by default the ending of the output decides.
    target
        For libsvm and libffm text: the column of labels; by default as in training.
    """
    check_output(output, [model, *(files or [])])
    export(Model.load(model), output, reading.files(files) if files else None, target, format, thread_count(threads))
    print(f"Saved to {printable(output)}.", file=sys.stderr)
