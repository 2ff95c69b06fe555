"""Write a file wholly or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fieldwise.errors import FieldwiseError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only if the block succeeds."""
    path = Path(path).expanduser()
    if _is_device(path):
        yield path
        return
    check_writable(path)
    path = path.resolve()
    # The name is cut so that the longer one stays within a file system's 255 bytes.
    unfinished = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        unfinished.touch()
        mode = (path if path.exists() else unfinished).stat().st_mode
        yield unfinished
        with unfinished.open("r+b") as file:
            os.fsync(file.fileno())
        unfinished.chmod(mode)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    if _is_device(path):
        return
    folder = path.expanduser().resolve().parent
    if path.is_dir():
        raise FieldwiseError(f"{path} is a folder. Name a file in it.")
    if not folder.is_dir():
        raise FieldwiseError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
    if not os.access(folder, os.W_OK):
        raise FieldwiseError(f"Cannot write {path}: no permission to write in {path.parent}. Choose another folder.")


def version_of(path: Path) -> tuple[int, ...]:
    """Give numbers that change when the file is written or replaced, and none if it does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_device(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()
