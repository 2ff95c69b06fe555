"""Text files, plain or compressed, read in chunks of whole lines."""

import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import IO, Any, TextIO

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.kernels import ragged
from fieldwise.limits import MAX_LINE_LENGTH

CHUNK_LENGTH = 2**24  # characters: about one batch of cells
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}  # modules, which some builds of Python lack


def encoding_error(path: Path, encoding: str) -> FieldwiseError:
    return FieldwiseError(
        f"{path} is not {encoding} text. Name its encoding with --encoding (encoding= of fieldwise.Files), "
        "such as cp1252, utf-16 or gb18030."
    )


def _module_for(path: Path) -> Any:
    return import_module(_COMPRESSIONS.get(path.suffix.lower(), "io"))


def compressing(file: IO[bytes], path: Path) -> AbstractContextManager[IO[bytes]]:
    """Wrap a file that is open for writing in the compression that `path` ends in, if any."""
    return _module_for(path).open(file, "wb") if path.suffix.lower() in _COMPRESSIONS else nullcontext(file)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open the file without its byte-order mark, and with every line end read as a newline."""
    codec = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
    try:
        with _module_for(path).open(path, "rt", encoding=codec) as file:
            yield file
    except UnicodeError:
        raise encoding_error(path, encoding) from None
    except (EOFError, OSError, getattr(_module_for(path), "LZMAError", zlib.error)) as error:
        if getattr(error, "errno", None):  # It is the system's, and not gzip's or bz2's.
            raise
        name = _module_for(path).__name__
        raise FieldwiseError(f"{path} is not a whole {name} file ({error}). Copy or compress it again.") from None


def read_line(file: TextIO, path: Path) -> str:
    line = file.readline(MAX_LINE_LENGTH + 1)
    if len(line) > MAX_LINE_LENGTH:
        raise FieldwiseError(
            f"{path} has a line longer than the limit of {MAX_LINE_LENGTH:,} characters. Check its line ends."
        )
    return line


def read_chunk(file: TextIO, path: Path) -> str:
    """Read the next whole lines, ending in a newline; return "" at the end of the file."""
    chunk = file.read(CHUNK_LENGTH)
    if chunk and not chunk.endswith("\n"):
        chunk += read_line(file, path).removesuffix("\n") + "\n"
    return chunk


def count_byte(data: bytes, character: str) -> int:
    """Count an ASCII character, several times faster than `bytes.count` and while other threads run."""
    return ragged.count_equal(np.frombuffer(data, np.uint8), np.uint8(ord(character)))
