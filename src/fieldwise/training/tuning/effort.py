"""What each value of the setting `effort` allows.

Work is counted and never timed, so that choices do not depend on the machine. Its unit is about a nanosecond of one
core, as the solvers' `row_work` estimates it.
"""

from dataclasses import dataclass

# The trials' budget at normal effort, in epochs of the default model on all rows and in work.
_MOST_EPOCHS = 800  # A small table's search has ended by then.
_WORK = 9e9  # about the longest that one waits without turning to something else
_FEWEST_EPOCHS = 8  # as much again as a large table's fit


@dataclass(frozen=True)
class Effort:
    scale: float  # of the budget
    most_crosses: int  # each is a field more to train, store and serve
    n_checks: int  # other settings to try on all rows, where the trials saw only a sample
    n_deep_checks: int  # likewise for a deep model, which has no trials; each may cost half of its fit

    def budget(self, epoch_work: float) -> float:
        return self.scale * max(min(_MOST_EPOCHS * epoch_work, _WORK), _FEWEST_EPOCHS * epoch_work)

    def allowance(self, epoch_work: float) -> float:
        """Gives the most that the final fit of a challenging solver may cost. It needs no refit, but many sweeps."""
        return self.scale * max(_WORK, 6 * _FEWEST_EPOCHS * epoch_work)


EFFORTS = {"low": Effort(0.15, 0, 0, 0), "normal": Effort(1, 8, 3, 2), "high": Effort(5, 16, 6, 8)}
