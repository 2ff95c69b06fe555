"""Standard streams that cannot cost a run: one that is closed, full, or in a narrow encoding."""

import codecs
import io
import os
import sys
from contextlib import suppress
from typing import IO, Any

_RESPELL = "fieldwise.respell"  # the name of an error handler for `str.encode`
_IN_ASCII = {"−": "-", "×": "x", "±": "+/-", "…": "...", "·": "*"}  # the signs in our own messages


def _respelled(error: Any) -> tuple[str, int]:
    text = "".join(_IN_ASCII.get(character, character) for character in error.object[error.start : error.end])
    return text.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error(_RESPELL, _respelled)


class Expendable:
    """A stream for progress and warnings, which drops what cannot be written."""

    def __init__(self, stream: IO[str] | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):  # A closed file raises the second.
            if self._stream is not None:
                self._stream.write(text.encode(self.encoding, _RESPELL).decode(self.encoding))
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            if self._stream is not None:
                self._stream.flush()

    def isatty(self) -> bool:
        return self._stream is not None and not self._stream.closed and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def prepare_standard_streams() -> None:
    """Set up the streams of a command's own process."""
    # A closed descriptor would go to the next file that is opened, and with it whatever a C library prints.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or os.fdopen(1, "w")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors=_RESPELL)
    sys.stderr = Expendable(sys.stderr or os.fdopen(2, "w"))
