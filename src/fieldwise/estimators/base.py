"""What all estimators share: parameters in, a Model out."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from fieldwise.console import ConsoleProgress
from fieldwise.distributed.dispatch import fit_anywhere
from fieldwise.errors import warn
from fieldwise.estimators.inputs import flat_targets, functions_in, other_rows
from fieldwise.explain.summary import shortfall_of
from fieldwise.features.kinds import kinds_from
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.files import check_not_an_input, exclusive, is_same_file
from fieldwise.forks import watched_after_fork
from fieldwise.limits import thread_count
from fieldwise.models.model import Model
from fieldwise.models.origin import Origin
from fieldwise.serving.scoring import score_if_records
from fieldwise.tables.interaction_matrices import implied_ids, ranking_rows
from fieldwise.training import checkpoints, fit
from fieldwise.training.inputs import files_read
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Settings

_ROWS_TO_WARN = 200  # On fewer validation rows, a useful model may well do no better than a constant.
_CHANGE_BETWEEN_UPDATES = ("learning_rate", "l2", "linear_l2", "dropout", "n_jobs")
_FIXED_BY_THE_FIRST_FIT = (
    "n_factors",
    "solver",
    "l1",
    "loss",
    "power",
    "quantile",
    "negative_sampling_rate",
    "batch_norm",
)


def _training_rows(settings: Settings, X: Any, y: Any, weights: Any, trials: Any, **roles: Any) -> Labelled:
    rows = ranking_rows(X, vars(settings))
    return Labelled.of(rows, flat_targets(y), weights, trials, settings.implied_target, **roles)


class Estimator(BaseEstimator):
    """Each parameter but `verbose` is the setting of the same name."""

    _model_name: ClassVar[str]
    _task: ClassVar[str]
    _fitted: Model
    _inputs: frozenset[Path] = frozenset()  # the files that it learnt from, which no output may replace
    _origin: Origin | None = None  # the file that it was loaded from
    _is_updated = False  # since it was read from that file, or written to it
    n_jobs: int | None
    verbose: bool

    def _setting_values(self) -> dict[str, Any]:
        parameters = {name: value for name, value in self.get_params(deep=False).items() if name != "verbose"}
        return {"model": self._model_name, "task": self._task} | parameters

    def _settings(self, X: Any, **changes: Any) -> Settings:
        """Where `X` is a matrix of users by items, it implies the names of those two columns."""
        values = self._setting_values()
        values |= implied_ids(X, values)
        return fit.checked(Settings(**values | changes))

    def _progress(self) -> AbstractContextManager[Progress]:
        return ConsoleProgress(is_verbose=True) if self.verbose else nullcontext(Progress())

    def _keep(self, model: Model) -> Self:
        self._fitted = model
        return self

    def _fit(self, X: Any, y: Any, weights: Any, trials: Any, eval_set: Any, callbacks: Any, **roles: Any) -> Self:
        settings = self._settings(X)
        data = _training_rows(settings, X, y, weights, trials, **roles)
        valid = None if eval_set is None else other_rows(ranking_rows(eval_set, vars(settings)), "eval_set", data)
        with self._progress() as progress, checkpoints.removed_on_success(settings.checkpoint):
            progress.callbacks = functions_in(callbacks)
            self._keep(fit_anywhere(data, settings, valid, progress))
        self._inputs, self._origin = files_read(vars(settings), data, valid), None
        if self._model.summary.get("n_valid_rows", 0) >= _ROWS_TO_WARN and (shortfall := shortfall_of(self._model)):
            warn(shortfall)
        return self

    def _partial_fit(
        self,
        X: Any,
        y: Any,
        weights: Any,
        trials: Any,
        forget_after: int | None,
        target: Target | None = None,
        **roles: Any,
    ) -> Self:
        with self._progress() as progress:
            if self.__sklearn_is_fitted__():
                self._warn_of_changed_settings()
                data = self._model.labelled_to_update(X, flat_targets(y), weights, trials, **roles)
                changes = {name: getattr(self, name, None) for name in _CHANGE_BETWEEN_UPDATES}
                self._fitted = fit.update(self._model, data, forget_after, progress, **changes)
            else:
                settings = self._settings(X, max_epochs=1, early_stopping=False, checkpoint=None)
                data = _training_rows(settings, X, y, weights, trials, **roles)
                if settings.workers:
                    warn("partial_fit runs on this machine, so workers is not used. Start with fit to use them.")
                self._fitted = fit.fit(replace(data, starts_a_stream=True), settings, None, progress, target)
                self._inputs = files_read(vars(settings))
        self._inputs, self._is_updated = self._inputs | files_read({}, data), True
        return self

    def _warn_of_changed_settings(self) -> None:
        model = self._model
        for name in _FIXED_BY_THE_FIRST_FIT:
            value = getattr(self, name, None)
            as_fitted = model.settings.get(name)
            if None not in (value, as_fitted) and value not in (AUTO, as_fitted, model.chosen.get(name)):
                warn(f"An update keeps {name} as in the first fit. To make it {value!r}, call fit.")

    @classmethod
    def _around(cls, model: Model, **parameters: Any) -> Self:
        """An estimator with the settings that `model` was fitted with."""
        given = model.settings | {"columns": kinds_from(model.settings["columns"]) or None}
        estimator = cls(
            **{name: given[name] for name in cls._get_param_names() if given.get(name) is not None} | parameters
        )
        estimator._fitted = model
        return estimator

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @property
    def _model(self) -> Model:
        try:
            return self._fitted
        except AttributeError:
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first.") from None

    def _for_each_row(
        self, X: Any, finish: Callable[[np.ndarray], np.ndarray], exposure: Any = None, offset: Any = None
    ) -> np.ndarray:
        """`finish` turns scores, as a Link takes them, into a value for each row."""
        model = self._model
        if exposure is not None or offset is not None:
            model, X = model.reading(X, exposure, offset)
        if model.target.as_values:
            model.warn_of_absent_roles()
        if (scores := score_if_records(model, X)) is not None:
            return finish(scores)
        model, n_threads = self._for_batches(model), thread_count(self.n_jobs)
        parts = [finish(model.scores(batch, n_threads)) for batch in model.batches(X)]
        return np.concatenate(parts) if parts else finish(np.empty((model.n_outputs, 0)))

    def _for_batches(self, model: Model) -> Model:
        """Gives the model as it is to score a table. A deep estimator moves it to its GPU."""
        return model

    def _predictions(self, X: Any, exposure: Any = None, offset: Any = None) -> np.ndarray:
        return self._for_each_row(X, self._model.link.predict, exposure, offset)

    def save(self, path: str | os.PathLike[str], *, compact: bool = False) -> None:
        """Write the encoder and the parameters to one file, which `fieldwise.load` and the commands read.

        Parameters
        ----------
        path : str or path
            The file to write. One that is there is replaced only once the new one is whole. It cannot be a file
            that the model learnt from, nor, after `partial_fit`, its own file if another model was saved there since.
        compact : bool, default=False
            Write a much smaller file, which scores almost the same but cannot be updated or give Shapley values.
            The estimator itself stays whole.
        """
        model, path = self._model, Path(path).expanduser()
        check_not_an_input(path, self._inputs)
        if compact and not model.compaction:
            from fieldwise.release.compaction import compacted

            check_not_an_input(path, [self._origin.path] if self._origin else [])
            model = compacted(model)
        with exclusive(path):
            if self._origin and self._is_updated:
                self._origin.check_unchanged(path)
            model.save(path)
            if self._origin and is_same_file(path, self._origin.path):
                self._origin, self._is_updated = Origin.of(path), False

    @watched_after_fork
    def encode(self, X: Any) -> pl.DataFrame:
        """Show the entries that the model sees.

        Parameters
        ----------
        X : frame, matrix, path, list of paths or Files
            The rows. Columns are matched by name.

        Returns
        -------
        polars.DataFrame
            One line for each entry: "row", "field", "feature" and "value".
        """
        encoder, n_rows = self._model.encoder, 0
        field_names, feature_names = (
            pl.Series(encoder.field_names),
            pl.Series(encoder.feature_names(), dtype=pl.String),
        )
        schema = {"row": pl.Int64, "field": pl.String, "feature": pl.String, "value": pl.Float32}
        parts = [pl.DataFrame(schema=schema)]
        for batch in self._model.batches(X):
            rows = encoder.encode(batch).flat()
            named = field_names.gather(rows.fields), feature_names.gather(rows.features)
            parts.append(
                pl.DataFrame(dict(zip(schema, (n_rows + rows.row_of_entries(), *named, rows.values), strict=True)))
            )
            n_rows += len(batch)
        return pl.concat(parts)

    @property
    def n_features_in_(self) -> int:
        """The number of input columns."""
        layout = self._model.layout
        return layout.width or len(layout.inputs) or self._model.encoder.n_features

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the input columns, where they had any."""
        if not self._model.layout.is_named or self._model.layout.is_sparse:
            raise AttributeError("The training data had no column names.")
        return np.array(self._model.layout.inputs, object)

    @property
    def columns_(self) -> dict[str, Any]:
        """The kind of each column, as inferred or declared. It can be passed back as `columns`."""
        return self._model.encoder.kinds()

    @property
    def field_names_(self) -> list[str]:
        """The names of the fields that the columns became."""
        return self._model.encoder.field_names

    @property
    def feature_names_(self) -> list[str]:
        """The name of each feature, such as "city=Oslo"."""
        return self._model.encoder.feature_names()

    @property
    def best_params_(self) -> dict[str, Any]:
        """The values used for the parameters that default to "auto". Pass them to fit without a search."""
        return {name: value for name, value in self._model.chosen.items() if name in self._get_param_names()}

    @property
    def history_(self) -> list[dict[str, float]]:
        """Each epoch's losses: the log loss, RMSE, deviance or pinball loss; or for a ranking, 1 − NDCG.

        An `eval_metric` is there too, as "valid_" and its name.
        """
        return [dict(record) for record in self._model.history]

    @property
    def n_iter_(self) -> int:
        """The number of epochs in `history_`."""
        return len(self._model.history)
