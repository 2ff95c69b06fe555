"""What a fit tells its caller as it goes. This base class says nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from fieldwise.features.encoder import Encoder

Callback = Callable[[dict[str, Any]], object]


class Progress:
    callbacks: Sequence[Callback] = ()  # a user's, for the epochs that make the model's history

    def stage(self, name: str, total: int | None = None) -> None:
        """A new piece of work of `total` rows."""

    def advance(self, n_rows: int) -> None:
        pass

    def columns(self, encoder: Encoder) -> None:
        """The columns are decided."""

    def settings(self, values: dict[str, Any]) -> None:
        """A run starts with these."""
        self.detail("Settings: " + ", ".join(f"{name}={value}" for name, value in values.items()))

    def epoch(self, record: dict[str, Any]) -> None:
        """An epoch ended, with its "epoch", "train_loss" and perhaps "valid_loss"."""

    def detail(self, text: str) -> None:
        """A remark on the way there, which the result does not need."""

    def note(self, text: str) -> None:
        pass


QUIET = Progress()
