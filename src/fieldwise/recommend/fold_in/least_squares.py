"""Folds users into an iALS model, by the exact solve that training approaches, over their old and fresh events."""

import numpy as np

from fieldwise.recommend.fold_in.events import Events
from fieldwise.recommend.recommender import Recommender
from fieldwise.training.solvers.ranking.ials import confidences_of, saved_pair_weights
from fieldwise.training.solvers.ranking.least_squares import penalties_of

_LEAST_PENALTY = 1e-6  # as a share of the Gramian's mean diagonal, which keeps the system solvable at l2 = 0


def fold_in(recommender: Recommender, events: Events, vectors: np.ndarray) -> None:
    chosen, state, seen = recommender.model.chosen, recommender.model.optimizer, recommender.interactions.seen
    assert recommender.catalogue.vectors is not None
    items, gram = recommender.catalogue.vectors[0, :, :-1], recommender.item_gram
    old_weights = saved_pair_weights(state, len(seen.features))
    for user in events.by_user():
        old = slice(*seen.offsets[user.number : user.number + 2]) if user.number >= 0 else slice(0)
        fresh, repeats = np.unique(events.items[user.events], return_inverse=True)
        weights = np.append(old_weights[old], np.bincount(repeats, events.weights[user.events]))
        confidences = confidences_of(weights, state["typical_weight"], chosen["confidence"]).astype(float)
        partners = items[np.append(seen.features[old], fresh)].astype(float)
        mass = len(items) + confidences.sum()
        penalty = penalties_of(mass, state["mean_user_mass"], chosen["l2"], chosen["l2_exponent"])
        penalty = max(penalty * state["item_scale"] ** 2, _LEAST_PENALTY * gram.trace() / len(gram), np.finfo("f").tiny)
        hessian = gram + (partners.T * confidences) @ partners + penalty * np.eye(len(gram))
        vectors[0, user.queries] = np.append(np.linalg.solve(hessian, (1 + confidences) @ partners), 0)
