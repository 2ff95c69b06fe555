"""The size of a chain: the factors and sweeps that some work pays for, and what they are likely to reach."""

from __future__ import annotations

from functools import partial

from fieldwise.errors import FieldwiseError
from fieldwise.limits import require_memory
from fieldwise.training.data.problem import Problem
from fieldwise.training.settings import Resolved
from fieldwise.training.solvers.base import Challenge
from fieldwise.training.solvers.gibbs.design import n_lanes

N_KEPT_DRAWS = 16  # enough to tell a standard deviation to within a fifth
MOST_SWEEPS = 300  # The excess loss falls as 1 / sweeps, and past 300 is within the noise.
FEW_FIELDS = 12  # Wider rows cost more, gain less by factors, and take more sweeps to mix.
# The factors of a challenge, each with the fewest sweeps that make so many worth having.
_FACTORS_AND_SWEEPS = ((64, 600), (32, 100), (16, 60))
_FEWEST_FACTORS, _FEWEST_SWEEPS = 8, 50
_FACTOR_RATIO = 4  # the most, to the rival's. The priors do shrink spare factors, but only over many sweeps.
_SAMPLED = 2  # all rows over a fold's, from which on the fold is only a sample
_FEWEST_RACED = 16  # sweeps, for the half of them to be past the chain's start
_WORK_PER_VISIT, _VISITS_PER_FEATURE = 1.5, 25  # for each lane, in nanoseconds as timed on one machine
_WORK_PER_LATENT = 200  # likewise, to draw the latent normal of a row


def posterior_mean_rank(n_factors: int) -> int:
    """Gives the number of factors of the FM that stands for the mean of the draws."""
    return max(min(8 * n_factors, 64), 2 * n_factors)


def _loss_after(n_sweeps: int, losses: list[float]) -> float:
    """Forecasts a longer chain's loss. It falls as 1 / sweeps, so what is left to gain is the gain since halfway.

    The last loss is that of the model and not of the draws, and so is left out.
    """
    now, halfway = losses[-2], losses[len(losses) // 2 - 1]
    return now - (1 - len(losses) / n_sweeps) * (halfway - now)


class Budget:
    """What `work` buys for a fit on all rows, judging by the first of the search's folds."""

    def __init__(self, folds: list[Problem], work: float) -> None:
        self.fold, self.n_folds, self.work = folds[0], len(folds), work
        train = self.fold.train
        # The entries of a block count once in a sweep, and so are left out.
        n_entries = sum(piece.n_entries + piece.n_rows for piece in train.pieces)
        self.n_visits = n_entries + _VISITS_PER_FEATURE * self.fold.n_features
        self.probit_work = _WORK_PER_LATENT * train.n_rows if self.fold.objective.link == "logistic" else 0
        self.growth = self.fold.totals.n_rows / train.n_rows

    def _sweeps(self, n_factors: int) -> float:
        return self.work / ((_WORK_PER_VISIT * n_lanes(n_factors) * self.n_visits + self.probit_work) * self.growth)

    def _fits_in_memory(self, n_factors: int) -> bool:
        n_rows, n_features = self.fold.train.n_rows, self.fold.n_features
        n_floats = (n_lanes(n_factors) + n_lanes(posterior_mean_rank(n_factors))) * (2 * n_rows + 9 * n_features)
        n_floats += 3 * N_KEPT_DRAWS * (n_factors + 1) * n_features
        try:
            require_memory(int(self.growth * (60 * self.n_visits + 4 * n_floats)), "Gibbs sampling", "")
        except FieldwiseError:
            return False
        return True

    def _factor_counts(self, rival: Resolved) -> list[int]:
        """Gives the most factors that are worth having, and then the fewest, which win where the true rank is low."""
        choices = list(_FACTORS_AND_SWEEPS)
        if len(self.fold.encoder.field_names) > FEW_FIELDS:  # Factors that the rival did not need only slow the chain.
            choices = [(k, 2 * fewest) for k, fewest in choices if k < rival.n_factors]
        elif rival.n_factors:
            choices = [(k, fewest) for k, fewest in choices if k <= _FACTOR_RATIO * rival.n_factors]
        counts = [k for k, fewest in choices if self._sweeps(k) >= fewest][:1]
        if self._sweeps(_FEWEST_FACTORS) >= _FEWEST_SWEEPS and (rival.n_factors or not counts):
            counts.append(_FEWEST_FACTORS)
        # Far fewer factors than the rival's may win on a sample, but would gain less from the other rows.
        return [k for k in counts if self.growth < _SAMPLED or _FACTOR_RATIO * k >= rival.n_factors]

    def challenges(self, solver: str, rival: Resolved) -> list[Challenge]:
        challenges = []
        for n_factors in filter(self._fits_in_memory, self._factor_counts(rival)):
            n_sweeps = int(min(round(self._sweeps(n_factors), -1), MOST_SWEEPS))
            # A race may cost a third of what the fit may.
            n_raced = min(n_sweeps // 4, int(self._sweeps(n_factors) * self.growth / self.n_folds / 3))
            if 2 * n_raced >= _FEWEST_RACED:
                values = {"solver": solver, "n_factors": n_factors, "dropout": 0.0, "max_epochs": n_sweeps}
                challenges.append(Challenge(values, max(n_raced, _FEWEST_RACED), partial(_loss_after, n_sweeps)))
        return challenges
