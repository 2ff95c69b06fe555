"""When a deep model's learning rate is cut, and how long it may go without a gain."""

from dataclasses import dataclass
from math import ceil

from fieldwise.training.loop import has_stalled

CUT = 0.1
_MOST_CUTS = 2
_STEPS_TO_JUDGE = 64  # fewer show only noise
_STEPS_TO_START = 400  # vectors start near a saddle point, which looks like a plateau


@dataclass(frozen=True)
class Schedule:
    steps_per_epoch: int
    max_epochs: int

    @property
    def window(self) -> int:
        """The epochs without a gain that make a plateau."""
        return ceil(_STEPS_TO_JUDGE / self.steps_per_epoch)

    def cuts(self, losses: list[float]) -> list[int]:
        """The epochs after which the rate is cut, given the validation losses so far."""
        cuts: list[int] = []
        for epoch in range(ceil(_STEPS_TO_START / self.steps_per_epoch), len(losses) + 1):
            if has_stalled(losses[:epoch], self.window) and (not cuts or epoch >= cuts[-1] + self.window):
                cuts.append(epoch)
        return cuts[:_MOST_CUTS]

    def share(self, epoch: int, losses: list[float] | None) -> float:
        """Of the learning rate. Without validation no plateau shows, so the last fifth of the epochs is cut."""
        if losses is None:
            return CUT if epoch > 0.8 * self.max_epochs + 0.5 else 1.0
        return CUT ** len(self.cuts(losses[: epoch - 1]))

    def patience(self, losses: list[float]) -> int:
        """A fit stops only once a cut rate has had its chance."""
        cuts = self.cuts(losses)
        return 2 * self.window if cuts and len(losses) >= cuts[0] + self.window else self.max_epochs
