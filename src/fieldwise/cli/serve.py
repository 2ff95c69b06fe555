"""fieldwise serve."""

import os
import re
import sys
from pathlib import Path

from fieldwise.errors import FieldwiseError, needing, printable

_TOKEN_VARIABLE = "FIELDWISE_TOKEN"


def _token(file: Path | None) -> bytes | None:
    """Never from a flag, which other users of the machine can read."""
    if file is None and _TOKEN_VARIABLE not in os.environ:
        return None
    token = (file.expanduser().read_bytes() if file else os.fsencode(os.environ[_TOKEN_VARIABLE])).strip()
    if not re.fullmatch(rb"[!-~]+", token):
        raise FieldwiseError(
            f"{file or _TOKEN_VARIABLE} must hold one token of ASCII characters without spaces. "
            "Make one with: python -c 'import secrets; print(secrets.token_urlsafe())'"
        )
    return token


def _note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def run(model: Path, /, *, host: str = "127.0.0.1", port: int = 8000, token_file: Path | None = None) -> None:
    """Answer /predict, /rank and /recommend over HTTP, and pick up the model file whenever it is replaced.

    Parameters
    ----------
    model
        A model file.
    host
        The address to listen on. The default, 127.0.0.1, admits only this machine.
    port
        By default 8000; 0 takes any free port.
    token_file
        A file with the bearer token that requests must send. By default it is FIELDWISE_TOKEN, if that is set.
    """
    token = _token(token_file)
    with needing("serve"):
        from fieldwise.serving.server import serve
    serve(model, host, port, token, _note)
