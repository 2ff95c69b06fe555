"""Fit on this machine, or on Ray where the settings ask for workers. Importing this does not import Ray."""

from typing import Any

from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.training import fit
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings


def fit_anywhere(
    data: Labelled, settings: Settings, valid: Labelled | None, progress: Progress, positive: Any = None
) -> Model:
    return fit.fit(data, settings, valid, progress, positive=positive)
