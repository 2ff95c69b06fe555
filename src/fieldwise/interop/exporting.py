"""Choose an export by its name, or by the ending of its file."""

from pathlib import Path
from typing import Any, Literal, get_args

from fieldwise.checks import check_choice
from fieldwise.errors import FieldwiseError
from fieldwise.files import check_not_an_input, check_writable
from fieldwise.interop.embeddings import write_embeddings
from fieldwise.interop.encoded_text import write_rows
from fieldwise.models.model import Model
from fieldwise.tables.paths import suffix_of
from fieldwise.tables.sources import paths_of

Format = Literal["onnx", "embeddings", "libsvm", "libffm"]
_TEXT_ENDINGS = {".libsvm": "libsvm", ".svm": "libsvm", ".libffm": "libffm", ".ffm": "libffm"}
_ENDINGS = {".onnx": "onnx", ".parquet": "embeddings"} | _TEXT_ENDINGS


def _format_of(path: Path) -> str:
    for ending, format in _ENDINGS.items():
        if ending == (suffix_of(path) if ending in _TEXT_ENDINGS else path.suffix.lower()):
            return format
    raise FieldwiseError(
        f"The name {path} does not say what to export. End it in one of {', '.join(_ENDINGS)}, or give --format."
    )


def export(
    model: Model, path: Path, data: Any = None, y: Any = None, format: str | None = None, n_threads: int = 1
) -> None:
    check_writable(path)
    check_not_an_input(path, paths_of(data))
    format = format or _format_of(path)
    check_choice("format", format, get_args(Format))
    if format in _TEXT_ENDINGS.values():
        if data is None:
            raise FieldwiseError(f"{format} text holds encoded rows. Give the rows to encode as well as the model.")
        write_rows(model, path, data, y, format == "libffm", n_threads)
    elif data is not None or y is not None:
        raise FieldwiseError(f"Exporting {format} takes only the model. To encode rows, write .libsvm or .libffm.")
    elif format == "embeddings":
        write_embeddings(model, path)
    else:
        from fieldwise.interop.onnx_export.model import write_onnx

        write_onnx(model, path)
