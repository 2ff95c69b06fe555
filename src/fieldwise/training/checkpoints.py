"""A fit's progress on disk, so that a run that was killed can go on and end with the same bits."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from fieldwise.errors import FieldwiseError, warn
from fieldwise.files import check_writable, version_of
from fieldwise.models import archive
from fieldwise.training.settings import Settings

SECONDS_BETWEEN = 60.0


class Checkpoint:
    """Keeps the plain results of finished stages, and the state of the current one. Without a path, nothing."""

    def __init__(self, path: Path | None = None, identity: str = "") -> None:
        self.path, self._identity = path, identity
        self._results: dict[str, Any] = {}
        self._current: dict[str, Any] = {}
        self._written, self._has_warned = time.monotonic(), False
        if path and path.exists():
            saved = archive.read(path, "checkpoint")
            if saved["identity"] == identity:
                self._results, self._current = saved["results"], saved["current"]
                with suppress(OSError):
                    os.utime(path)  # which marks it as this run's, to be removed at its end
            else:
                warn(f"{path} is from a run with other data or settings, so this one starts from the beginning.")

    @classmethod
    def of(cls, settings: Settings, data_digest: str) -> Checkpoint:
        if settings.checkpoint is None:
            return cls()
        identity = json.dumps([settings.plain(), data_digest, archive.__version__], default=str)
        return cls(Path(settings.checkpoint).expanduser(), xxhash.xxh3_128_hexdigest(identity.encode()))

    def once(self, stage: str, work: Callable[[], Any]) -> Any:
        """The result of `work`, in plain values, unless an earlier run left it."""
        if stage not in self._results:
            self._results[stage] = work()
        return self._results[stage]

    def load(self, stage: str) -> dict[str, Any] | None:
        return self._current.pop(stage, None)

    def save(self, stage: str, state: Callable[[], dict[str, Any]]) -> None:
        if self.path and time.monotonic() - self._written >= SECONDS_BETWEEN:
            saved = {"identity": self._identity, "results": self._results, "current": {stage: state()}}
            try:
                check_path(self.path)
                archive.write(self.path, "checkpoint", saved)
            except FieldwiseError as error:
                if not self._has_warned:
                    warn(f"The fit goes on without a new checkpoint. {error}")
                self._has_warned = True
            self._written = time.monotonic()


def check_path(path: Path) -> None:
    """Refuse a place where a checkpoint cannot be written, or would replace another kind of file."""
    path = path.expanduser()
    check_writable(path)
    if path.exists() and not archive.holds(path, "checkpoint"):
        raise FieldwiseError(f"{path} is not a fieldwise checkpoint, and would be lost. Name another checkpoint.")


@contextmanager
def removed_on_success(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Remove the checkpoint that a fit in the block wrote or went on from, and never another file."""
    if path is None:
        yield
        return
    path = Path(path).expanduser()
    before = version_of(path)
    yield
    with suppress(OSError):  # The model is worth more than a tidy folder.
        if version_of(path) != before and archive.holds(path, "checkpoint"):
            path.resolve().unlink()
