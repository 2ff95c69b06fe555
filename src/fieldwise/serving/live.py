"""The model being served, which follows its file."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event

from fieldwise.errors import FieldwiseError
from fieldwise.features.records.encoder import batch_of, for_records
from fieldwise.models.model import Model
from fieldwise.recommend.lists import recommend
from fieldwise.serving.ranking import rank
from fieldwise.serving.scoring import score_records

_SECONDS_BETWEEN_LOOKS = 0.5


def warm(model: Model) -> None:
    """Take each path that a request can take, so that no request waits for a kernel to compile or load."""
    encoder = for_records(model.encoder)
    blank = dict.fromkeys(encoder.sources)
    zero = 0 if model.n_outputs == 1 else [0] * model.n_outputs
    record = blank | dict.fromkeys(model.target.inputs, zero)
    model.link.predict(score_records(model, [record]))
    if model.n_outputs == 1:
        rank(model, {}, [record])
    if not encoder.sparse:
        encoder.encode_batch(batch_of([blank], encoder.sources, "row"))
    with suppress(FieldwiseError):  # Not every model can recommend.
        recommend(model, [""], 1)


@dataclass(frozen=True)
class Loaded:
    model: Model
    at: float  # seconds since 1970
    is_stale: bool = False  # whether the file has since changed into one that cannot be served


class LiveModel:
    """`loaded` is replaced whole, and only by a warm model, so a request reads it once and needs no lock."""

    def __init__(self, path: Path, note: Callable[[str], None]) -> None:
        self.path, self._note = path.expanduser(), note
        self.n_reloads = self.n_failures = 0
        self._seen = self._identity()
        self.loaded = self._load()

    def _identity(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _load(self) -> Loaded:
        model = Model.load(self.path)
        warm(model)
        return Loaded(model, time.time())

    def refresh(self) -> None:
        if (identity := self._identity()) == self._seen:
            return
        self._seen = identity
        try:
            loaded = self._load()
        except Exception as error:  # Whatever is wrong with the new file, the old model goes on.
            self.n_failures += 1
            self.loaded = replace(self.loaded, is_stale=True)
            self._note(f"Keeping the old model. {str(error) or type(error).__name__}")
            return
        if self._identity() == identity:  # Or else it was written to after its checksum was read.
            self.n_reloads += 1
            self.loaded = loaded
            self._note(f"Reloaded {self.path}.")

    def follow(self, stop: Event) -> None:
        while not stop.wait(_SECONDS_BETWEEN_LOOKS):
            self.refresh()
