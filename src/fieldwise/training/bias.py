"""The last step of a fit: the bias is fitted once more, where training leaves it off.

That is so for a loss whose objective says it, and once the columns for training alone are left out.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.models.scorer import Scorer
from fieldwise.training import registry
from fieldwise.training.backend import Backend, as_at_prediction
from fieldwise.training.data.dataset import Dataset, Examples
from fieldwise.training.data.problem import Problem
from fieldwise.training.loop import Run
from fieldwise.training.settings import Resolved, Stream

_MOST_ENTRIES = 2**24  # of the rows that are scored for it
_FOLDS = 5
_ENOUGH_HELD_ROWS = 10_000  # over all folds: a share among so many is good to 0.005
_FEWEST_ROWS_TO_FOLD = 50


def _best_shift(scorer: Scorer, examples: Examples, problem: Problem, settings: Resolved) -> Any:
    scores = scorer.score(as_at_prediction(examples.rows, problem.encoder), settings.n_threads)
    scores = scores.T if problem.objective.n_outputs > 1 else scores[0]
    base_scores = 0 if examples.base_scores is None else examples.base_scores
    return problem.objective.best_shift(scores + base_scores, examples.observed)


def _optimism(examples: Examples, problem: Problem, settings: Resolved) -> float:
    """Cross-validates how much further a fit must be shifted for new rows than for its own."""
    fold_of = settings.random(Stream.FOLDS).permutation(len(examples)) % _FOLDS
    gaps = []
    for fold in range(min(-(-_ENOUGH_HELD_ROWS * _FOLDS // len(examples)), _FOLDS)):
        kept, held = (examples.take(np.flatnonzero(rows)) for rows in (fold_of != fold, fold_of == fold))
        run = Run(registry.solver(replace(problem, train=Dataset.of(kept), valid=None), settings), stops_early=False)
        for _ in range(settings.max_epochs):
            run.step()
        scorer = run.scorer()
        gaps.append(_best_shift(scorer, held, problem, settings) - _best_shift(scorer, kept, problem, settings))
    return float(np.mean(gaps))


def bias_shift(scorer: Scorer, problem: Problem, settings: Resolved, backend: Backend) -> Any:
    """Gives what to add to every score of `scorer`, which was fitted to `problem` with exactly these `settings`."""
    rows_to_use = problem.objective.refits_bias_on
    if not (rows_to_use or problem.encoder.training_only):
        return 0.0
    most_rows = int(_MOST_ENTRIES / (problem.width + problem.objective.n_outputs))
    if rows_to_use == "held-out" and problem.valid and problem.is_split:
        return _best_shift(scorer, backend.sample(problem.valid, most_rows, settings), problem, settings)
    examples = backend.sample(problem.train, most_rows, settings)
    shift = _best_shift(scorer, examples, problem, settings)
    if rows_to_use == "held-out" and _FEWEST_ROWS_TO_FOLD <= len(examples) == problem.train.n_rows:
        shift += _optimism(examples, problem, settings)
    return shift
