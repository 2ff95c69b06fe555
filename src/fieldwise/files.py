"""Write a file wholly or not at all, and never over one that is still needed."""

import os
import re
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from fieldwise.errors import FieldwiseError

_DESCRIPTOR = re.compile(r"/(?:dev|proc/\w+)/fd/(\d+)")
_MOST_LINKS = 40  # as many as Linux follows
_WAITS_FOR_READERS = (0.02, 0.1, 0.4, 1.5, 3)  # seconds; in all, enough to load a model of some gigabytes


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only if the block succeeds."""
    path = Path(path).expanduser()
    check_writable(path)
    with _unwinding_on_sigterm(), _copying(path) if is_stream(path) else _renaming(path.resolve()) as unfinished:
        yield unfinished


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """As `replacing`, but yield an open file. The reader of a pipe then gets its bytes as they are written."""
    path = Path(path).expanduser()
    with ExitStack() as stack:
        yield stack.enter_context(_opened(path if is_stream(path) else stack.enter_context(replacing(path))))


@contextmanager
def _renaming(path: Path) -> Iterator[Path]:
    # The name is cut so that the longer one stays within a file system's 255 bytes.
    unfinished = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.part")
    try:
        unfinished.touch()
        mode = (path if path.exists() else unfinished).stat().st_mode
        yield unfinished
        with unfinished.open("r+b") as file:
            os.fsync(file.fileno())
        if sys.platform == "win32":  # There a mode says only "read-only", and such a file could not be removed.
            _replace_once_closed(unfinished, path)
        else:
            unfinished.chmod(mode)
            unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _replace_once_closed(source: Path, target: Path) -> None:
    """Windows refuses to replace a file that is open, as while a server loads it or a virus scanner reads it."""
    for seconds in _WAITS_FOR_READERS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


@contextmanager
def _copying(stream: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield (unfinished := Path(folder, "unfinished"))
        with unfinished.open("rb") as source, _opened(stream) as target:
            shutil.copyfileobj(source, target)


def _opened(path: Path) -> IO[bytes]:
    """Open for writing. A descriptor is used as it is: opening /dev/stdout anew would empty a log behind it."""
    descriptor = _descriptor_of(path)
    return path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb")


def _descriptor_of(path: Path) -> int | None:
    """Give the number of the open file that a path such as /dev/stdout or /dev/fd/3 stands for."""
    for _ in range(_MOST_LINKS):
        if found := _DESCRIPTOR.fullmatch(str(path)):
            return int(found[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """Tell whether the path is a pipe, a device or an open descriptor, none of which can be replaced."""
    return _descriptor_of(path) is not None or (path.exists() and not path.is_file() and not path.is_dir())


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Let the block clean up before SIGTERM or SIGHUP ends the process. A program's own handlers are left alone."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    endings = (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM))
    taken = {number for number in endings if is_main and signal.getsignal(number) == signal.SIG_DFL}
    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def check_writable(path: Path) -> None:
    path = path.expanduser()
    if is_stream(path):
        return
    folder = path.resolve().parent
    if path.is_dir():
        raise FieldwiseError(f"{path} is a folder. Name a file in it.")
    if not folder.is_dir():
        raise FieldwiseError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
    if not os.access(folder, os.W_OK):
        raise FieldwiseError(f"Cannot write {path}: no permission to write in {path.parent}. Choose another folder.")


def is_same_file(first: Path, second: Path) -> bool:
    """Tell whether two paths lead to one file, by any links, or would once it is written."""
    first, second = first.expanduser(), second.expanduser()
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def check_not_an_input(output: str | os.PathLike[str], inputs: Iterable[Path]) -> None:
    output = Path(output).expanduser()
    if output.is_file() and any(is_same_file(output, path) for path in inputs):
        raise FieldwiseError(f"{output} is also an input, which would be lost. Choose another output.")


def version_of(path: Path) -> tuple[int, ...]:
    """Give numbers that change when the file is written or replaced, and none if it does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def exclusive(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait until no other process is in such a block for the file. Where there are no locks, go on without one."""
    with ExitStack() as held:
        while sys.platform != "win32" and path.is_file():
            import fcntl

            file = held.enter_context(path.open("rb"))
            with suppress(OSError):
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    on_wait()
                    fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                break
            held.close()  # The holder replaced the file, so it is the new one that has to be locked.
        yield
