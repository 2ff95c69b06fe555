"""Ranking the rows of each query by their grades. kernels/sgd/lambdas.py has the gradients.

The loss that is reported, and that stops a fit, is 1 − NDCG@10: the mean over the queries that have a relevant row.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.sgd import lambdas, losses
from fieldwise.objectives.base import Objective, Observed
from fieldwise.objectives.queries import TOP, Queries

HIGHEST_GRADE = 30  # Its gain, 2³⁰ − 1, already outweighs a query of any size with lower grades.


class LambdaRank(Objective):
    name, task, link = "lambdarank", "regression", "identity"
    goal = "a score that ranks each query's rows by {target}"
    loss_metric, second_metric, metrics = "ndcg_loss", "map", ("ndcg", "map", "mrr")
    needs_groups, kernel_loss, curvature = True, losses.LAMBDAS, 0.25

    def unfit_targets(self, targets: np.ndarray) -> tuple[np.ndarray, str]:
        problem = f"is not a grade from 0 to {HIGHEST_GRADE}. Give irrelevant rows 0, and better ones 1, 2 and so on."
        return (targets < 0) | (targets > HIGHEST_GRADE), problem

    def weighted_losses(self, predictions: np.ndarray, observed: Observed) -> tuple[np.ndarray, np.ndarray]:
        """Each row has its query's loss, and an equal share of its weight."""
        queries = Queries.of(np.broadcast_to(predictions, observed.targets.shape), observed)
        return queries.by_row(1 - queries.ndcg(TOP))

    def score_losses(self, scores: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """All rows get the mean loss, since a sum over rows would favour long queries."""
        query_losses, weights = self.weighted_losses(scores, Observed(targets, np.ones(len(targets)), None, groups))
        return np.full(len(targets), query_losses @ weights / (weights.sum() or 1))

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        assert groups is not None
        order = np.argsort(groups, kind="stable")
        starts, scratch = lambdas.starts_of(groups[order]), lambdas.scratch_for(0)
        found = np.empty((2, len(order)), np.float32)
        lambdas.of_queries(
            starts, scores[order].astype(np.float32), targets[order].astype(np.float32), scratch.top, *found
        )
        gradients, curvatures = found[:, np.argsort(order)].astype(float)
        return gradients, curvatures

    def tensor_loss(self, scores: Any, targets: Any, weights: Any, groups: Any = None) -> Any:
        """Its value is the reported loss, and its gradient the lambdas."""
        values, grades, row_weights, keys = (tensor.numpy(force=True) for tensor in (scores, targets, weights, groups))
        queries = np.unique_inverse(keys)[1]
        query_weights = (np.bincount(queries, row_weights) / np.bincount(queries))[queries]
        linear = scores @ scores.new_tensor(self.derivatives(values, grades, keys)[0] * query_weights)
        return linear - linear.detach() + float(self.score_losses(values, grades, keys) @ row_weights)

    def constant_score(self, mean: float, sample: Observed) -> float:
        return 0.0  # Only differences between scores count.

    def best_shift(self, scores: np.ndarray, observed: Observed) -> float:
        return 0.0
