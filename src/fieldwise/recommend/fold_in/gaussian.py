"""Folds users in by the most probable vector, given their events and the Gaussian that known users' vectors follow.

With θ = (v, w) the vector and weight of the user's id, and θ₀ what the model has for that id, a score is linear in θ:

    score = score as it stands + ⟨θ − θ₀, (s − v₀, 1)⟩

so this is a small convex problem. A new user's prior is centred on the known users' mean. A known user's is centred on
θ₀, and its items of training hold it there too: each as firmly as it would if θ₀ fitted it best.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from fieldwise.features.coders.categories import CategoricalCoder
from fieldwise.models.model import Model
from fieldwise.recommend import inputs
from fieldwise.recommend.fold_in.events import Events, User
from fieldwise.recommend.recommender import Recommender
from fieldwise.training.solvers.ranking.sides import summed

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]  # from scores to a total and its gradient
_USERS_IN_PRIOR = 5000  # enough to estimate the covariance of some hundreds of factors
_SHORTLIST = 1024  # items that stand for each of three parts of a large catalogue


class Evidence(NamedTuple):
    """Rows that bear on one user: the sum of each one's vectors, its score as it stands, and the loss of them all."""

    sums: np.ndarray
    scores: np.ndarray
    loss: Loss


Gather = Callable[[User, np.ndarray, int], Evidence]  # from a user, its items of training and a draw


def fold_in(recommender: Recommender, events: Events, vectors: np.ndarray) -> None:
    model, fm, name = recommender.model, recommender.fm, recommender.users.name
    coders = [coder for coder in model.encoder.coders if isinstance(coder, CategoricalCoder) and coder.source == name]
    if not coders or coders[0].size < 3:  # Two users at least are needed for a covariance.
        return
    coder, first = coders[0], model.encoder.starts()[coders[0].name][0]
    features = first + coder.encode(events.rows).features  # `first` itself is that of an unknown id
    sample = first + np.arange(1, coder.size, -(-coder.size // _USERS_IN_PRIOR))
    gather = (_choices if model.target.task == "ranking" else _outcomes)(recommender, events)
    for draw, (factors, weights) in enumerate(zip(fm.factors[:, :, 0, : fm.n_factors], fm.weights, strict=True)):
        thetas = np.column_stack([factors[sample], weights[sample]])
        mean, (variances, axes) = thetas.mean(0, dtype=float), np.linalg.eigh(np.atleast_2d(np.cov(thetas.T)))
        root = axes * np.sqrt(np.maximum(variances, 0))
        for user in events.by_user():
            feature = features[user.events[0]]
            is_known, old = feature != first, np.append(factors[feature], weights[feature]).astype(float)
            trained_on = recommender.seen_by(np.array([user.number if is_known else -1]), recommender.catalogue)
            centre = np.zeros_like(old) if is_known else mean - old
            change = _most_probable(gather(user, trained_on.features, draw), old[:-1], centre, root)
            some = vectors[draw, user.queries]
            some[:, -1] += (some[:, :-1] - old[:-1]) @ change[:-1] + change[-1]
            some[:, :-1] += change[:-1]
            vectors[draw, user.queries] = some


def _most_probable(evidence: Evidence, old: np.ndarray, centre: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Gives θ − θ₀ = centre + root · z, where z minimises the loss plus |z|² / 2. `old` is v₀."""
    from scipy.optimize import minimize  # slow to load

    sums, scores, loss = evidence

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        change = centre + root @ z
        total, gradients = loss(scores + sums @ change[:-1].astype(sums.dtype) + (change[-1] - old @ change[:-1]))
        by_theta = np.append(gradients.astype(sums.dtype) @ sums - gradients.sum() * old, gradients.sum())
        return total + z @ z / 2, by_theta @ root + z

    return centre + root @ minimize(objective, np.zeros(len(centre)), jac=True, method="L-BFGS-B").x


def _choices(recommender: Recommender, events: Events) -> Gather:
    """Takes a ranker's events as draws from a softmax over the catalogue."""
    about_users = [*recommender.users.table.columns]
    about_users += inputs.side_columns(recommender.model.encoder, about_users)
    columns = {name: events.rows.columns[name] for name in about_users if name in events.rows.columns}
    queries = recommender.query_vectors(recommender.described(replace(events.rows, columns=columns))[0])
    catalogue = recommender.catalogue.vectors
    assert catalogue is not None

    def gather(user: User, trained_on: np.ndarray, draw: int) -> Evidence:
        chosen, sums = np.unique(events.items[user.events]), catalogue[draw, :, :-1]
        scores = catalogue[draw] @ np.append(queries[draw, user.events[-1], :-1], np.float32(1))
        if len(scores) > 4 * _SHORTLIST:
            items, log_shares = _shortlist(scores, sums @ sums[chosen].sum(0), chosen)
            chosen, sums, scores = np.searchsorted(items, chosen), sums[items], scores[items] + log_shares
        scores = scores.astype(float)
        counts = len(trained_on) * _softmax(scores)[1]  # The old events are taken to be just what the model expects.
        counts[chosen] += 1
        return Evidence(sums, scores, partial(_softmax_loss, counts))

    return gather


def _shortlist(scores: np.ndarray, likeness: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Picks the items that score best, those most like the chosen, and an even sample of the rest.

    Gives them in order, with the log of how many items each stands for.
    """
    shares, spacing = np.zeros(len(scores)), len(scores) // _SHORTLIST
    shares[::spacing] = spacing
    for values in scores, likeness:
        shares[np.argpartition(values, -_SHORTLIST)[-_SHORTLIST:]] = 1
    shares[chosen] = 1
    items = np.flatnonzero(shares)
    return items, np.log(shares[items])


def _softmax(scores: np.ndarray) -> tuple[float, np.ndarray]:
    """Gives the log of the normaliser, and the probabilities."""
    odds = np.exp(scores - scores.max())
    return scores.max() + np.log(odds.sum()), odds / odds.sum()


def _softmax_loss(counts: np.ndarray, scores: np.ndarray) -> tuple[float, np.ndarray]:
    log_normaliser, chances = _softmax(scores)
    return counts.sum() * log_normaliser - counts @ scores, counts.sum() * chances - counts


def _outcomes(recommender: Recommender, events: Events) -> Gather:
    """Takes a classifier's or a regressor's events by the likelihood of their targets."""
    model, catalogue = recommender.model, recommender.catalogue.vectors
    assert catalogue is not None
    targets, rows = model.target.read(events.rows), recommender.described(events.rows)[0]
    queries = recommender.query_vectors(rows).astype(float)
    rows = inputs.described(model.encoder, rows, recommender.items)[0]
    encoder = inputs.opened(model.encoder, (rows, recommender.users))
    vectors = summed(recommender.fm, encoder.encode(rows).flat()).astype(float)

    def gather(user: User, trained_on: np.ndarray, draw: int) -> Evidence:
        query, items, fresh = queries[draw, user.events[-1]], catalogue[draw, trained_on], vectors[draw, user.events]
        old_scores = items[:, :-1] @ query[:-1] + items[:, -1] + query[-1]
        sums = np.vstack([fresh[:, :-1], items[:, :-1] + query[:-1]])
        scores = np.append(fresh[:, -1] + recommender.fm.bias[draw], old_scores)
        # The old targets are not kept. Any will do, since only the curvature of their loss is used.
        loss = partial(_target_loss, model, np.resize(targets[user.events], len(scores)))
        old_gradients = np.append(np.zeros(len(fresh)), loss(scores)[1][len(fresh) :])
        return Evidence(sums, scores, partial(_less_linear_term, loss, old_gradients))

    return gather


def _less_linear_term(loss: Loss, coefficients: np.ndarray, scores: np.ndarray) -> tuple[float, np.ndarray]:
    total, gradients = loss(scores)
    return total - coefficients @ scores, gradients - coefficients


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
