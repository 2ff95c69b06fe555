"""Whether a fit's loss and solver can use the exposure, offset and groups that its rows have."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.base_scores import read_exposures
from fieldwise.features.kinds import Ignore, kinds_from
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.objectives.base import Observed
from fieldwise.tables.table import QUERY, Batch
from fieldwise.training.monitor import needs_groups
from fieldwise.training.settings import Settings


def with_roles_checked(data: Labelled, settings: Settings) -> Labelled:
    """Refuses what does not suit the loss before any row is read, and takes libsvm text's queries for its groups."""
    if data.roles and settings.task == "ranking":
        raise FieldwiseError(
            f"{', '.join(data.roles)} does not apply to ranking a catalogue. Remove it, or see the loss lambdarank."
        )
    is_regression = settings.task == "regression"
    if data.exposure and not (is_regression and settings.regression.link == "log"):
        raise FieldwiseError("An exposure is for counts and amounts. Choose the loss poisson or tweedie, or remove it.")
    if is_regression and settings.regression.needs_groups and not data.group:
        if not (data.table.is_sparse and QUERY in data.table.names):
            raise FieldwiseError(
                f"The loss {settings.loss} ranks the rows of each query. Name the column of queries with group "
                "(--group), or write qid: in libsvm text."
            )
        data = replace(data, group=QUERY)
    if needs_groups(settings.eval_metric) and settings.task != "ranking" and not data.group:
        if not (data.table.is_sparse and QUERY in data.table.names):
            raise FieldwiseError(f"{settings.eval_metric} is measured within groups of rows. Give group (--group).")
        data = replace(data, group=QUERY)
    kinds = {name: kind for name, kind in kinds_from(settings.columns).items() if not isinstance(kind, Ignore)}
    sources = {getattr(kind, "source", None) or name for name, kind in kinds.items()}
    others = {data.target, data.weight, data.trials}
    return replace(data, declared=frozenset(sources.intersection(data.roles.values()) - others))


def outcomes_to_learn(data: Labelled, batch: Batch, target: Target, settings: Settings) -> Observed:
    """Gives the rows' outcomes as solvers take them. A row without exposure weighs nothing."""
    objective, (targets, weights, base_scores, groups) = target.objective, data.outcomes(batch, target)
    if data.exposure:
        weights = weights * objective.exposure_weights(read_exposures(batch.cells(data.exposure)))
    if base_scores is not None and objective.standardizes:  # Its loss depends on the residual alone.
        targets, base_scores = targets - base_scores, None
    base_scores = None if base_scores is None else base_scores.astype(np.float32)
    return Observed(
        targets, weights, base_scores, groups if objective.needs_groups or needs_groups(settings.eval_metric) else None
    )
