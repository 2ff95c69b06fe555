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
from fieldwise.forks import watched_after_fork
from fieldwise.limits import MAX_CLASSES, thread_count
from fieldwise.objectives import Binary, Softmax
from fieldwise.training.inputs import files_read


class Supervised(Explains, Exports, Ranks, Recommends, Estimator):
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        eval_set: Any = None,
        trials: Any = None,
        exposure: Any = None,
        offset: Any = None,
        group: Any = None,
        callbacks: Any = None,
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
            It may end in a dict such as `{'group': values}`. By default some training rows are held out.
        trials : str or array-like of shape (rows,), default=None
            Each row's number of chances, such as impressions. `y` then counts the positives among them.
        exposure : str, float or array-like of shape (rows,), default=None
            For the losses poisson and tweedie: each row's time at risk, or other size. A column
            that is named here is read again at prediction.
        offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
            A base score that is added to the raw score. A column that is named here is read again at
            prediction.
        group : str or array-like of shape (rows,), default=None
            Each row's query. Validation holds out whole queries, and the loss lambdarank ranks within each.
        callbacks : list of callable, default=None
            Each gets every record of `history_` as its epoch ends, and may return True to stop the training.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(
            X, y, sample_weight, trials, eval_set, callbacks, exposure=exposure, offset=offset, group=group
        )

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        trials: Any = None,
        by: str | None = None,
        user: str | None = None,
        exposure: Any = None,
        offset: Any = None,
        group: Any = None,
        top: int | None = None,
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
        exposure : str, float or array-like of shape (rows,), default=None
            For the losses poisson and tweedie: each row's time at risk, or other size.
            By default it is the column of training.
        offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
            A base score that is added to the raw score. By default it is the column of training.
        group : str or array-like of shape (rows,), default=None
            Each row's query. It adds "ndcg", "map" and "mrr". By default it is the column of training.
        top : int, default=None
            The depth of the NDCG, by default 10; or of several classes' top-k accuracy, by default up to 5.

        Returns
        -------
        dict
            The metrics by name, as `fieldwise evaluate --json` gives them.
        """
        data = self._model.labelled(
            X, flat_targets(y), sample_weight, trials, exposure=exposure, offset=offset, group=group
        )
        return evaluate(self._model, data, by, user, thread_count(self.n_jobs), top)

    @watched_after_fork
    def calibrate(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        trials: Any = None,
        exposure: Any = None,
        offset: Any = None,
    ) -> Self:
        """Correct the predictions to suit fresh rows, by a rising function of the raw score.

        The correction is saved with the model, and replaces any earlier one. `partial_fit` drops it.

        Parameters
        ----------
        X : frame, matrix, path, list of paths or Files
            Rows like those to come, which the model was not trained on.
        y : str or array-like of shape (rows,), default=None
            The target: a column's name, or a value for each row. By default it is the column of training.
        sample_weight : str or array-like of shape (rows,), default=None
            How much each row counts: a column's name, or a value for each row.
        trials : str or array-like of shape (rows,), default=None
            Each row's number of chances, such as impressions. `y` then counts the positives among them.
        exposure : str, float or array-like of shape (rows,), default=None
            For the losses poisson and tweedie: each row's time at risk, or other size.
            By default it is the column of training.
        offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
            A base score that is added to the raw score. By default it is the column of training.

        Returns
        -------
        self
            The calibrated estimator.
        """
        from fieldwise.release.calibration import calibrated, check_can_calibrate

        check_can_calibrate(model := self._model)
        data = model.labelled(X, flat_targets(y), sample_weight, trials, exposure=exposure, offset=offset)
        self._fitted = calibrated(model, data, thread_count(self.n_jobs))
        self._inputs, self._is_updated = self._inputs | files_read({}, data), True
        return self


class Classifier(ClassifierMixin, Supervised):
    _task = "classification"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = getattr(self, "solver", None) not in ("gibbs", "als", "ftrl")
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
        offset: Any = None,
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
        offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
            A base score that is added to the raw score. By default it is the column of training.

        Returns
        -------
        self
            The fitted estimator.
        """
        labels = () if classes is None else tuple(np.unique(classes).tolist())
        if classes is not None and not 2 <= len(labels) <= MAX_CLASSES:
            raise FieldwiseError(f"classes must have 2 to {MAX_CLASSES:,} labels, but has {len(labels):,}.")
        target = Target("y", Binary() if len(labels) == 2 else Softmax(len(labels)), labels) if labels else None
        is_update = self.__sklearn_is_fitted__()
        if target and is_update and set(map(as_label, target.labels)) != set(map(as_label, self.classes_)):
            raise FieldwiseError(f"classes={classes!r} is not the same as in the first call, {self.classes_!r}.")
        return self._partial_fit(X, y, sample_weight, trials, forget_after, target, offset=offset)

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted."""
        labels = self._model.target.labels[:: -1 if self._is_positive_first else 1]
        return np.array(labels, None if len(set(map(type, labels))) == 1 else object)

    @property
    def _is_positive_first(self) -> bool:
        """Whether `--positive` chose the earlier of two labels."""
        negative, positive, *others = self._model.target.labels
        if others or not (isinstance(negative, str) or isinstance(positive, str)):
            return not others and positive < negative  # type: ignore[operator]
        return str(positive) < str(negative)

    def predict_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Predict the probability of each label.

        Parameters
        ----------
        X : frame, matrix, path, list of paths, Files, dict or list of dicts
            The rows. Columns are matched by name.
        offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
            A base score that is added to the raw score. By default it is the column of training.

        Returns
        -------
        ndarray of shape (rows, classes)
            Its columns are in the order of `classes_`.
        """
        positive = self._predictions(X, None, offset)
        if positive.ndim == 2:
            return positive
        order = -1 if self._is_positive_first else 1
        if len(positive) == 1:  # Stacking would take longer than scoring the row did.
            chance = positive.item()
            return np.array([[1 - chance, chance][::order]])
        return np.column_stack([1 - positive, positive][::order])

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Predict the most probable label.

        Parameters
        ----------
        X : frame, matrix, path, list of paths, Files, dict or list of dicts
            The rows. Columns are matched by name.
        offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
            A base score that is added to the raw score. By default it is the column of training.

        Returns
        -------
        ndarray of shape (rows,)
            One of `classes_` for each row.
        """
        best = self.predict_proba(X, offset=offset).argmax(1)
        return self.classes_[best]

    def decision_function(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Give the raw score.

        Parameters
        ----------
        X : frame, matrix, path, list of paths, Files, dict or list of dicts
            The rows. Columns are matched by name.
        offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
            A base score that is added to the raw score. By default it is the column of training.

        Returns
        -------
        ndarray of shape (rows,) or (rows, classes)
            The log odds of the later of two `classes_` (after ALS, its probit), or each class's logit.
        """
        scores = self._for_each_row(X, self._model.link.decision, None, offset)
        return -scores if self._is_positive_first else scores


class Regressor(RegressorMixin, Supervised, RegressionParameters):
    _task = "regression"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in ("poisson", "tweedie")
        return tags

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        forget_after: int | None = None,
        exposure: Any = None,
        offset: Any = None,
        group: Any = None,
    ) -> Self:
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
        exposure : str, float or array-like of shape (rows,), default=None
            For the losses poisson and tweedie: each row's time at risk, or other size.
            By default it is the column of training.
        offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
            A base score that is added to the raw score. By default it is the column of training.
        group : str or array-like of shape (rows,), default=None
            Each row's query. By default it is the column of training.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._partial_fit(X, y, sample_weight, None, forget_after, exposure=exposure, offset=offset, group=group)

    def predict(self, X: Any, *, exposure: Any = None, offset: Any = None) -> np.ndarray:
        """Predict the target.

        Parameters
        ----------
        X : frame, matrix, path, list of paths, Files, dict or list of dicts
            The rows. Columns are matched by name.
        exposure : str, float or array-like of shape (rows,), default=None
            For the losses poisson and tweedie: each row's time at risk, or other size.
            By default it is the column of training.
        offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
            A base score that is added to the raw score. By default it is the column of training.

        Returns
        -------
        ndarray of shape (rows,)
            The predictions. With an exposure, each is the expected total for that row's.
        """
        return self._predictions(X, exposure, offset)
