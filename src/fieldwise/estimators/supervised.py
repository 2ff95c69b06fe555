"""Fitting to a target, and the predictions of classifiers and regressors."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from fieldwise.errors import FieldwiseError
from fieldwise.estimators.base import Estimator
from fieldwise.estimators.explaining import Explains
from fieldwise.estimators.exporting import Exports
from fieldwise.estimators.inputs import flat_targets
from fieldwise.estimators.parameters import RegressionParameters
from fieldwise.estimators.recommending import Recommends
from fieldwise.estimators.scoring import Ranks
from fieldwise.evaluation.outcomes import evaluate
from fieldwise.features.target import Target, as_label
from fieldwise.limits import thread_count
from fieldwise.objectives import Binary


class Supervised(Explains, Exports, Ranks, Recommends, Estimator):
    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, eval_set: Any = None, trials: Any = None
    ) -> Self:
        """Learn the columns' encoding and the model.

        Parameters
        ----------
        X : frame, matrix, path, list of paths or Files
            The rows. Columns that `columns` does not declare are inferred.
        y : str or array-like of shape (rows,), default=None
            The target: a column's name, or a value for each row. libsvm and libffm text need none.
        sample_weight : str or array-like of shape (rows,), default=None
            How much each row counts: a column's name, or a value for each row.
        eval_set : tuple or table, default=None
            The rows to stop on: `(X, y)`, `(X, y, weights)`, or X alone if it has the named target.
            By default some training rows are held out.
        trials : str or array-like of shape (rows,), default=None
            Each row's number of chances, such as impressions. `y` then counts the positives among them.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight, trials, eval_set)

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
        """Measure the model on labelled rows.

        Parameters
        ----------
        X : frame, matrix, path, list of paths or Files
            The rows. Columns are matched by name.
        y : str or array-like of shape (rows,), default=None
            The target: a column's name, or a value for each row. By default it is the column of training.
        sample_weight : str or array-like of shape (rows,), default=None
            How much each row counts: a column's name, or a value for each row.
        trials : str or array-like of shape (rows,), default=None
            Each row's number of chances, such as impressions. `y` then counts the positives among them.
        by : str, default=None
            A column for each of whose values the metrics are also given, under "slices".
        user : str, default=None
            A column within whose values the AUC is averaged, as "user_auc".

        Returns
        -------
        dict
            The metrics by name, as `fieldwise evaluate --json` gives them.
        """
        data = self._model.labelled(X, flat_targets(y), sample_weight, trials)
        return evaluate(self._model, data, by, user, thread_count(self.n_jobs))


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
        """Learn from more rows, for one epoch. New ids get features of their own.

        Parameters
        ----------
        X : frame, matrix, path, list of paths or Files
            The rows. Columns are matched by name.
        y : str or array-like of shape (rows,), default=None
            The target: a column's name, or a value for each row. By default it is the column of training.
        classes : array-like, default=None
            All labels. A first call needs them if its rows lack one.
        sample_weight : str or array-like of shape (rows,), default=None
            How much each row counts: a column's name, or a value for each row.
        trials : str or array-like of shape (rows,), default=None
            Each row's number of chances, such as impressions. `y` then counts the positives among them.
        forget_after : int, default=None
            Drop the ids that this many updates in a row, this one included, have not had.

        Returns
        -------
        self
            The fitted estimator.
        """
        target = None if classes is None else Target("y", Binary(), tuple(np.unique(classes).tolist()))
        if target and len(target.labels) != 2:
            raise FieldwiseError(f"Only binary classification is supported, but classes has {len(target.labels)}.")
        is_update = self.__sklearn_is_fitted__()
        if target and is_update and set(map(as_label, target.labels)) != set(map(as_label, self.classes_)):
            raise FieldwiseError(f"classes={classes!r} is not the same as in the first call, {self.classes_!r}.")
        return self._partial_fit(X, y, sample_weight, trials, forget_after, target)

    @property
    def classes_(self) -> np.ndarray:
        """The negative label and the positive label."""
        labels = self._model.target.labels
        return np.array(labels, None if type(labels[0]) is type(labels[1]) else object)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each label.

        Parameters
        ----------
        X : frame, matrix, path, list of paths, Files, dict or list of dicts
            The rows. Columns are matched by name.

        Returns
        -------
        ndarray of shape (rows, classes)
            Its columns are in the order of `classes_`.
        """
        positive = self._predictions(X)
        if len(positive) == 1:  # Stacking would take longer than scoring the row did.
            chance = positive.item()
            return np.array([[1 - chance, chance]])
        return np.column_stack([1 - positive, positive])

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable label.

        Parameters
        ----------
        X : frame, matrix, path, list of paths, Files, dict or list of dicts
            The rows. Columns are matched by name.

        Returns
        -------
        ndarray of shape (rows,)
            One of `classes_` for each row.
        """
        return self.classes_[(self._predictions(X) > 0.5).astype(int)]

    def decision_function(self, X: Any) -> np.ndarray:
        """Give the raw score.

        Parameters
        ----------
        X : frame, matrix, path, list of paths, Files, dict or list of dicts
            The rows. Columns are matched by name.

        Returns
        -------
        ndarray of shape (rows,)
            The log odds of the later of `classes_`; after ALS, its probit.
        """
        return self._for_each_row(X, self._model.link.decision)


class Regressor(RegressorMixin, Supervised, RegressionParameters):
    _task = "regression"

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, forget_after: int | None = None) -> Self:
        """Learn from more rows, for one epoch. New ids get features of their own.

        Parameters
        ----------
        X : frame, matrix, path, list of paths or Files
            The rows. Columns are matched by name.
        y : str or array-like of shape (rows,), default=None
            The target: a column's name, or a value for each row. By default it is the column of training.
        sample_weight : str or array-like of shape (rows,), default=None
            How much each row counts: a column's name, or a value for each row.
        forget_after : int, default=None
            Drop the ids that this many updates in a row, this one included, have not had.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._partial_fit(X, y, sample_weight, None, forget_after)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target.

        Parameters
        ----------
        X : frame, matrix, path, list of paths, Files, dict or list of dicts
            The rows. Columns are matched by name.

        Returns
        -------
        ndarray of shape (rows,)
            The predictions.
        """
        return self._predictions(X)
