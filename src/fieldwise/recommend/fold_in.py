"""Folds in users that an FM has never met: fit their ids' parameters to a few rows, with all else held still.

A user's vector and weight θ are those most probable under the Gaussian that the known users' follow. A score
is linear in θ, so this is a small convex problem:

    score = score with the id unknown + ⟨θ − θ₀, (s − v₀, 1)⟩       θ₀ = (v₀, w₀) is what an unknown id gets
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
from scipy.special import log_ndtr, logsumexp

from fieldwise.errors import quoted, warn
from fieldwise.features.coders.categories import CategoricalCoder
from fieldwise.models.model import Model
from fieldwise.recommend import inputs
from fieldwise.recommend.recommender import Recommender
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.interactions import ids_in
from fieldwise.training.solvers.ranking.sides import summed

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]  # from scores to a total and its gradients
Evidence = Callable[[list[int], int], tuple[np.ndarray, np.ndarray, Loss]]  # from rows and a draw: s, scores, loss
_USERS_IN_PRIOR = 5000  # enough to estimate the covariance of some hundreds of factors


def fold_in(recommender: Recommender, queries: Batch, numbers: np.ndarray, vectors: np.ndarray, seen: Table) -> None:
    """Changes in place the `vectors` of the queries whose users are new, and have rows in `seen`."""
    model, name = recommender.model, recommender.users.name
    coders = [coder for coder in model.encoder.coders if isinstance(coder, CategoricalCoder) and coder.source == name]
    if not coders or coders[0].size < 3 or (numbers >= 0).all():
        return
    asked, target = ids_in(queries, name), seen.find(model.target.name)
    known = filter(seen.find, [*model.encoder.sources, *recommender.query_columns, model.target.name])
    rows = inputs.whole(seen, [name, recommender.items.name, *known])
    new = asked.filter(pl.Series(numbers < 0) & (asked != ""))
    rows = rows.take(np.flatnonzero(ids_in(rows, name).is_in(new.implode()).to_numpy()))
    if not len(rows):
        return
    if model.target.task == "ranking":
        rows, evidence = _choices(recommender, rows)
    elif target is None:
        warn(f"{seen.label} has no column {quoted(model.target.name)}, so new users cannot be fitted to its rows.")
        return
    else:
        evidence = _outcomes(recommender, rows)
    fm, first = recommender.fm, model.encoder.starts()[coders[0].name][0]
    features = first + np.append(0, np.arange(1, coders[0].size, -(-coders[0].size // _USERS_IN_PRIOR)))
    users, query_rows = _groups(ids_in(rows, name)), _groups(asked)
    for draw in range(len(vectors)):
        thetas = np.column_stack([fm.factors[draw, features, 0, : fm.n_factors], fm.weights[draw, features]])
        unknown, mean = thetas[0].astype(float), thetas[1:].mean(0, dtype=float)
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(thetas[1:].T)))
        root = axes * np.sqrt(np.maximum(variances, 0))
        for user, events in users.items():
            change = _most_probable(*evidence(events, draw), unknown[:-1], mean - unknown, root)
            some = vectors[draw, query_rows[user]]
            some[:, -1] += (some[:, :-1] - unknown[:-1]) @ change[:-1] + change[-1]
            some[:, :-1] += change[:-1]
            vectors[draw, query_rows[user]] = some


def _groups(ids: pl.Series) -> dict[str, list[int]]:
    return dict(ids.to_frame("id").with_row_index().group_by("id").agg("index").iter_rows())


def _most_probable(
    sums: np.ndarray, scores: np.ndarray, loss: Loss, unknown: np.ndarray, mean: np.ndarray, root: np.ndarray
) -> np.ndarray:
    """Gives θ − θ₀ = mean + root · z, where z minimises the loss plus |z|² / 2."""
    from scipy.optimize import minimize  # slow to load

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        change = mean + root @ z
        total, gradients = loss(scores + sums @ change[:-1].astype(sums.dtype) + (change[-1] - unknown @ change[:-1]))
        gradient = np.append(gradients.astype(sums.dtype) @ sums - gradients.sum() * unknown, gradients.sum())
        return total + z @ z / 2, gradient @ root + z

    return mean + root @ minimize(objective, np.zeros(len(mean)), jac=True, method="L-BFGS-B").x


def _choices(recommender: Recommender, rows: Batch) -> tuple[Batch, Evidence]:
    """Gives, for a ranker, the rows that are interactions with known items, and a softmax over the whole catalogue."""
    target, items = recommender.model.target.name, recommender.items
    chosen = items.find(ids_in(rows, items.name))
    if target in rows.columns and target != items.name:
        chosen[~(rows.cells(target).numbers() > 0)] = -1
    rows, chosen = rows.take(np.flatnonzero(chosen >= 0)), chosen[chosen >= 0]
    about_users = [*recommender.users.table.columns]
    about_users += inputs.side_columns(recommender.model.encoder, about_users)
    columns = {name: rows.columns[name] for name in about_users if name in rows.columns}
    queries = recommender.query_vectors(recommender.described(replace(rows, columns=columns))[0])
    catalogue = recommender.catalogue.vectors
    assert catalogue is not None

    def evidence(events: list[int], draw: int) -> tuple[np.ndarray, np.ndarray, Loss]:
        scores = catalogue[draw] @ np.append(queries[draw, events[-1], :-1], np.float32(1))
        return catalogue[draw, :, :-1], scores.astype(float), partial(_softmax_loss, np.unique(chosen[events]))

    return rows, evidence


def _softmax_loss(chosen: np.ndarray, scores: np.ndarray) -> tuple[float, np.ndarray]:
    normaliser = logsumexp(scores)
    gradients = len(chosen) * np.exp(scores - normaliser)
    gradients[chosen] -= 1
    return len(chosen) * normaliser - scores[chosen].sum(), gradients


def _outcomes(recommender: Recommender, rows: Batch) -> Evidence:
    """Gives, for a classifier or a regressor, the likelihood of each row's target."""
    model = recommender.model
    targets, rows = model.target.read(rows), recommender.described(rows)[0]
    rows = inputs.described(model.encoder, rows, recommender.items)[0]
    encoder = inputs.opened(model.encoder, (rows, recommender.users))
    vectors = summed(recommender.fm, encoder.encode(rows).flat()).astype(float)

    def evidence(events: list[int], draw: int) -> tuple[np.ndarray, np.ndarray, Loss]:
        scores = vectors[draw, events, -1] + recommender.fm.bias[draw]
        return vectors[draw, events, :-1], scores, partial(_target_loss, model, targets[events])

    return evidence


def _target_loss(model: Model, targets: np.ndarray, scores: np.ndarray) -> tuple[float, np.ndarray]:
    """Gives the negative log likelihood of the targets, and its gradient by the scores."""
    link, objective = model.link, model.objective
    raw = link.raw(scores)
    if link.name == "probit":
        signs = 2 * targets - 1
        logs = log_ndtr(signs * raw)
        return -logs.sum(), -link.scale * signs * np.exp(-(raw**2) / 2 - logs) / np.sqrt(2 * np.pi)
    variance = 1.0
    if objective.standardizes:  # The noise is taken to be the model's own error, on held-out rows if it had any.
        errors = [record["valid_loss"] for record in model.history if "valid_loss" in record]
        variance = max(min(errors) if errors else model.history[-1]["train_loss"], 0.1 * link.scale) ** 2
    losses, gradients = objective.score_losses(raw, targets), objective.gradients(raw, targets)
    return losses.sum() / variance, link.scale * gradients / variance
