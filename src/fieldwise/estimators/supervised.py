"""Fitting to a target, and the predictions of classifiers and regressors."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import column_or_1d

from fieldwise.distributed.dispatch import fit_anywhere
from fieldwise.errors import FieldwiseError
from fieldwise.estimators.base import Estimator
from fieldwise.estimators.explaining import Explains
from fieldwise.estimators.exporting import Exports
from fieldwise.estimators.recommending import Recommends
from fieldwise.estimators.scoring import Ranks
from fieldwise.evaluation.outcomes import evaluate, labelled_for
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target, as_label
from fieldwise.models.layout import Layout
from fieldwise.training import fit
from fieldwise.training.settings import thread_count


def flat_targets(y: Any) -> Any:
    if y is None or isinstance(y, str):
        return y
    if not hasattr(y, "shape") and not hasattr(y, "__arrow_c_stream__") and not hasattr(y, "__arrow_c_array__"):
        y = (
            y
            if isinstance(y, list | tuple) and not any(isinstance(value, list | tuple) for value in y[:1])
            else np.asarray(y)
        )
    return column_or_1d(y, warn=True) if len(getattr(y, "shape", ())) > 1 else y


def _validation_rows(eval_set: Any, train: Labelled) -> Labelled:
    if isinstance(eval_set, list) and eval_set and isinstance(eval_set[0], tuple):
        if len(eval_set) > 1:
            raise FieldwiseError("eval_set takes one (X, y) pair. Pass only the one to stop on.")
        eval_set = eval_set[0]
    X, y, weights = (*eval_set, None, None)[:3] if isinstance(eval_set, tuple) else (eval_set, None, None)
    if y is None and train.target not in train.given.names:
        raise FieldwiseError("eval_set needs its own targets. Pass (X, y).")
    return train.companion(Layout.of(train.given, train.columns).open(X), flat_targets(y), weights)


class Supervised(Explains, Exports, Ranks, Recommends, Estimator):
    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, eval_set: Any = None, trials: Any = None
    ) -> Self:
        """Learn the columns' encoding and the model.

        X is a frame, a matrix, or one or more paths. `y`, `sample_weight` and `trials` are each a column's
        name or a value for each row. With `trials`, such as impressions, `y` counts the positives among them.
        `eval_set` is the rows to stop on: `(X, y)`, `(X, y, weights)`, or X alone if it has the named target.
        """
        settings, data = self._settings(), Labelled.of(X, flat_targets(y), sample_weight, trials)
        valid = None if eval_set is None else _validation_rows(eval_set, data)
        with self._progress() as progress:
            return self._keep(fit_anywhere(data, settings, valid, progress))

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        trials: Any = None,
        by: str | None = None,
        user: str | None = None,
    ) -> dict[str, Any]:
        """Metrics by name, as `fieldwise evaluate --json` gives them. By default `y` is the training target's column.

        The column `by` adds the metrics of each of its values, under "slices". The column `user` adds "user_auc".
        """
        data = labelled_for(self._model, X, flat_targets(y), sample_weight, trials)
        return evaluate(self._model, data, by, user, thread_count(self.n_jobs))

    def _partial_fit(
        self, X: Any, y: Any, weights: Any, trials: Any, forget_after: int | None, target: Target | None
    ) -> Self:
        with self._progress() as progress:
            if not self.__sklearn_is_fitted__():
                settings = self._settings(max_epochs=1, early_stopping=False, checkpoint=None)
                self._fitted = fit.fit(
                    Labelled.of(X, flat_targets(y), weights, trials), settings, None, progress, target
                )
                return self
            data = labelled_for(self._model, X, flat_targets(y), weights, trials)
            changes = {
                name: getattr(self, name, None) for name in ("learning_rate", "l2", "linear_l2", "dropout", "n_jobs")
            }
            self._fitted = fit.update(self._model, data, forget_after, progress, **changes)
            return self


class Classifier(ClassifierMixin, Supervised):
    _task = "classification"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        trials: Any = None,
        forget_after: int | None = None,
    ) -> Self:
        """One more epoch, on these rows. New ids get features, and with `forget_after`, ids that this many
        updates in a row have not had lose theirs. A first call whose rows have one label needs `classes`."""
        target = None if classes is None else Target("y", self._task, tuple(np.unique(classes).tolist()))
        if target and len(target.labels) != 2:
            raise FieldwiseError(
                f"Only binary classification is supported, but classes has {len(target.labels)} labels."
            )
        if (
            target
            and self.__sklearn_is_fitted__()
            and set(map(as_label, target.labels)) != set(map(as_label, self.classes_))
        ):
            raise FieldwiseError(f"classes={classes!r} is not the same as in the first call, {self.classes_!r}.")
        return self._partial_fit(X, y, sample_weight, trials, forget_after, target)

    @property
    def classes_(self) -> np.ndarray:
        """The negative label and the positive label."""
        labels = self._model.target.labels
        return np.array(labels, None if type(labels[0]) is type(labels[1]) else object)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, of shape (rows, 2)."""
        positive = self._predictions(X)
        if len(positive) == 1:  # Stacking would take longer than scoring the row did.
            chance = positive.item()
            return np.array([[1 - chance, chance]])
        return np.column_stack([1 - positive, positive])

    def predict(self, X: Any) -> np.ndarray:
        return self.classes_[(self._predictions(X) > 0.5).astype(int)]

    def decision_function(self, X: Any) -> np.ndarray:
        """The raw score. Of a model with several draws: the log odds of their mean probability."""
        return self._for_each_row(X, self._model.link.decision)


class Regressor(RegressorMixin, Supervised):
    _task = "regression"

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, forget_after: int | None = None) -> Self:
        """One more epoch, on these rows. New ids get features, and with `forget_after`, ids that this many
        updates in a row have not had lose theirs."""
        return self._partial_fit(X, y, sample_weight, None, forget_after, None)

    def predict(self, X: Any) -> np.ndarray:
        return self._predictions(X)
