"""Text files, plain or compressed, read in chunks of whole lines."""

from __future__ import annotations

import codecs
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.kernels import text as kernels
from fieldwise.limits import MAX_LINE_LENGTH

CHUNK_LENGTH = 2**24  # bytes or characters: about one batch of cells
_ROOM_FOR_A_LINE = 2**16  # behind a chunk, where all but a very long last line ends without a copy
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}  # modules, which some builds of Python lack
_LINE_END = re.compile(rb"[\n\r]")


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


def _is_utf8(encoding: str) -> bool:
    return encoding.lower() in ("utf-8", "utf8")


def open_text(path: Path, encoding: str) -> AbstractContextManager[TextIO]:
    """Open the file without its byte-order mark, and with every line end read as a newline."""
    return _opened(path, encoding, "rt", encoding="utf-8-sig" if _is_utf8(encoding) else encoding)


@contextmanager
def _opened(path: Path, encoding: str, /, mode: str, **options: str) -> Iterator[Any]:
    try:
        with _module_for(path).open(path, mode, **options) as file:
            yield file
    except UnicodeError:
        raise encoding_error(path, encoding) from None
    except (EOFError, OSError, getattr(_module_for(path), "LZMAError", zlib.error)) as error:
        if getattr(error, "errno", None):  # It is the system's, and not gzip's or bz2's.
            raise
        name = _module_for(path).__name__
        raise FieldwiseError(f"{path} is not a whole {name} file ({error}). Copy or compress it again.") from None


def _too_long(path: Path) -> FieldwiseError:
    return FieldwiseError(
        f"{path} has a line longer than the limit of {MAX_LINE_LENGTH:,} characters. Check its line ends."
    )


def read_line(file: TextIO, path: Path) -> str:
    line = file.readline(MAX_LINE_LENGTH + 1)
    if len(line) > MAX_LINE_LENGTH:
        raise _too_long(path)
    return line


def read_chunk(file: TextIO, path: Path) -> str:
    """Read the next whole lines, ending in a newline; return "" at the end of the file."""
    chunk = file.read(CHUNK_LENGTH)
    if chunk and not chunk.endswith("\n"):
        chunk += read_line(file, path).removesuffix("\n") + "\n"
    return chunk


def padded(data: bytes) -> np.ndarray:
    """Copies text to where the kernels may read a little past its end."""
    buffer = np.empty(len(data) + kernels.PADDING, np.uint8)
    buffer.data[: len(data)] = data
    return buffer[: len(data)]


def _rest_of_line(file: Any, path: Path, last: int = 0) -> bytes:
    """Reads on from the byte `last` to the end of its line, whichever of the three kinds of line end that has."""
    parts, n_characters = [], 0
    while last not in b"\n\r":
        ahead = file.peek(1)
        end = _LINE_END.search(ahead)
        parts.append(file.read(end.end() if end else len(ahead)) or b"\n")
        last, n_characters = parts[-1][-1], n_characters + len(parts[-1].decode(errors="ignore"))
        if n_characters > MAX_LINE_LENGTH:
            raise _too_long(path)
    if last == ord("\r") and file.peek(1).startswith(b"\n"):
        parts.append(file.read(1))
    return b"".join(parts)


def raw_chunks(path: Path, encoding: str, n_skipped: int = 0) -> Iterator[np.ndarray]:
    """Yields whole lines, after the first `n_skipped`, for `Chunk.of`. That has all the work that threads can share."""
    if not _is_utf8(encoding):
        with open_text(path, encoding) as text:
            for _ in range(n_skipped):
                text.readline()
            while chunk := read_chunk(text, path):
                yield padded(chunk.encode())
        return
    with _opened(path, encoding, "rb") as file:
        if file.peek(len(codecs.BOM_UTF8)).startswith(codecs.BOM_UTF8):
            file.read(len(codecs.BOM_UTF8))
        for _ in range(n_skipped):
            _rest_of_line(file, path)
        while file.peek(1):
            buffer = np.empty(CHUNK_LENGTH + _ROOM_FOR_A_LINE + kernels.PADDING, np.uint8)
            size = file.readinto(buffer.data[:CHUNK_LENGTH])
            rest = _rest_of_line(file, path, int(buffer[size - 1]))
            if len(rest) > _ROOM_FOR_A_LINE:
                yield padded(buffer[:size].tobytes() + rest)
            else:
                buffer.data[size : size + len(rest)] = rest
                yield buffer[: size + len(rest)]


class Chunk(NamedTuple):
    """Whole lines of valid UTF-8, each of which ends in a newline alone."""

    data: np.ndarray  # padded
    n_lines: int
    flags: int  # as in kernels/text.py

    @classmethod
    def of(cls, raw: np.ndarray, path: Path) -> Chunk:
        n_lines, flags = kernels.census(raw)
        if flags & kernels.HAS_RETURN:
            return cls.of(raw[: kernels.drop_returns(raw)], path)
        chunk = cls(raw, n_lines, flags)
        if flags & kernels.IS_NOT_ASCII:
            try:
                chunk.text()
            except UnicodeError:
                raise encoding_error(path, "utf-8") from None
        return chunk

    def text(self) -> str:
        return str(self.data.data, "utf-8")
