"""What the ranker's solvers share."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from fieldwise.checks import check_choice
from fieldwise.errors import FieldwiseError
from fieldwise.models.factorization import Factorization
from fieldwise.objectives.item_ranking import RANKING_LOSSES
from fieldwise.training.settings import Settings, names_in
from fieldwise.training.settings.groups import CommonSettings, RankingSettings
from fieldwise.training.solvers.base import Solver
from fieldwise.training.solvers.ranking.problem import RankingProblem
from fieldwise.training.solvers.ranking.validation import measure_of


def loss_of(settings: Settings) -> str:
    return settings.loss or RANKING_LOSSES[0]


class RankingSolver(Solver):
    problem: RankingProblem
    takes_any_metric = False

    @classmethod
    def title(cls, settings: Settings) -> str:
        return "ranking"

    @classmethod
    def applicable(cls, settings: Settings) -> set[str]:
        return {"model", "task", "solver", "loss"} | names_in(CommonSettings, RankingSettings)

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        check_choice("loss", loss_of(settings), RANKING_LOSSES)
        measure_of(settings.eval_metric)
        if settings.user is None or settings.item is None:
            raise FieldwiseError("Name both the column of users and the column of items (--user and --item).")

    @abstractmethod
    def finish(self) -> Factorization:
        """Gives the parameters as they stand, which the next epoch may change."""

    def ndcg(self, most_lists: int) -> float:
        assert self.problem.validation
        return self.problem.validation.ndcg(self.finish(), most_lists, self.settings.n_threads)

    def validate(self, valid: Any) -> float:
        """Gives one less the NDCG of the held-out rows."""
        assert self.problem.validation
        return 1 - self.ndcg(self.problem.validation.lists_per_epoch)
