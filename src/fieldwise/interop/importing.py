"""From another tool's model file to a model that predicts as that tool does."""

from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, warn
from fieldwise.features.coders.foreign import ForeignCoder
from fieldwise.features.encoder import Encoder
from fieldwise.features.target import Target
from fieldwise.interop.readers import libffm, libfm, xlearn
from fieldwise.interop.readers.parameters import Parameters
from fieldwise.kernels.memory import padded
from fieldwise.limits import require_memory
from fieldwise.models.factorization import Factorization
from fieldwise.models.foreign import Foreign
from fieldwise.models.layout import Layout
from fieldwise.models.model import Model
from fieldwise.objectives import Binary, SquaredError
from fieldwise.objectives.links import Link
from fieldwise.tables.table import LABEL
from fieldwise.training.settings import Settings

_READERS = {"libfm": libfm.read, "libffm": libffm.read, "xlearn": xlearn.read}
# The powers of r = 1 / Σ x² on the linear term and on the pair term. For the FM, xLearn scales each of a pair's
# two values by r, where a row of unit length would have √r.
_POWERS = {"linear": (0.0, 0.0), "fm": (0.5, 2.0), "ffm": (0.5, 1.0)}


def _task(path: Path, recorded: str | None, given: str | None) -> str:
    if recorded and given and recorded != given:
        raise FieldwiseError(f"{path} holds a model for {recorded}. Remove --task {given}.")
    if not (task := recorded or given):
        raise FieldwiseError(f"{path} does not record its task. Add --task classification or --task regression.")
    return task


def _link(tool: str, task: str, given: str | None) -> Link:
    if tool == "libfm" and task == "classification":
        if given is None:
            raise FieldwiseError(
                "libFM does not record its link. Add --link logistic if it was trained with -method sgd or sgda, "
                "or --link probit if with als."
            )
        return Link(given)
    name = "identity" if task == "regression" else "logistic"
    if given not in (None, name):
        raise FieldwiseError(f"--link {given} is only for classification by libFM. Remove it.")
    return Link(name)


def _check_clip(tool: str, task: str, clip: tuple[float, float] | None) -> None:
    does_clip = tool == "libfm" and task == "regression"
    if clip and not does_clip:
        raise FieldwiseError("--clip is only for regression by libFM. Remove it.")
    if clip and not (all(map(isfinite, clip)) and clip[0] <= clip[1]):
        raise FieldwiseError(f"--clip takes the lowest training label, then the highest; got {clip[0]} {clip[1]}.")
    if does_clip and not clip:
        warn("libFM clips predictions to the range of its training labels. To do the same, add --clip LOW HIGH.")


def _factorization(path: Path, found: Parameters) -> Factorization:
    """With zeros for the feature, and the field, that stand for those beyond the model."""
    n_ids, n_fields, k = found.factors.shape
    own_fields = n_fields + 1 if found.model == "ffm" else None
    # Scoring an FFM takes a vector for each pair of fields.
    n_vectors = (own_fields or 1) * (n_ids + (own_fields or 1))
    require_memory(4 * n_vectors * padded(k), f"The model in {path}", "Use a larger machine.")
    if not all(np.isfinite(part).all() for part in (found.bias, found.weights, found.factors)):
        raise FieldwiseError(f"{path} holds NaN or infinite parameters: its training diverged. Train it again.")
    model = Factorization.zeros(n_ids + 1, k, own_fields)
    model.bias[0], model.weights[0, :n_ids] = found.bias, found.weights
    model.factors[0, :n_ids, :n_fields, :k] = found.factors
    return model


def import_model(
    path: Path,
    tool: str,
    task: str | None = None,
    link: str | None = None,
    no_norm: bool = False,
    clip: tuple[float, float] | None = None,
) -> Model:
    """The arguments after `tool` say what its file does not record."""
    if path.exists() and not path.is_file():
        raise FieldwiseError(f"{path} is a folder, a pipe or a device. Name a model file.")
    found = _READERS[tool](path)
    task = _task(path, found.task, task)
    own_link = _link(tool, task, link)
    _check_clip(tool, task, clip)
    if no_norm and found.is_normalized:
        raise FieldwiseError(f"{path} records that it was trained on normalised rows. Remove --no-norm.")
    linear_power, pair_power = (0.0, 0.0) if no_norm or found.is_normalized is False else _POWERS[found.model]
    scorer = Foreign(**vars(_factorization(path, found)), linear_power=linear_power, pair_power=pair_power, clip=clip)
    n_ids, n_fields, n_factors = found.factors.shape
    facts: dict[str, Any] = {"imported_from": tool, "link": own_link.name, "normalized": bool(pair_power)}
    return Model(
        Encoder([ForeignCoder(n_ids, n_fields if scorer.field_aware else 0)], {}, {}),
        Layout([LABEL], [], is_named=False, is_sparse=True, width=n_ids),
        Target(LABEL, SquaredError()) if task == "regression" else Target(LABEL, Binary(), (0, 1), by_sign=True),
        scorer,
        own_link,
        Settings(model=found.model, task=task, n_factors=n_factors).plain(),
        chosen={"n_factors": n_factors} | facts | ({"clip": list(clip)} if clip else {}),
    )
