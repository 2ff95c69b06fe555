"""Who saw what, kept in the model for `recommend`."""

from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model


def remember(model: Model, data: Labelled) -> Model:
    """Called after each fit and update."""
    return model
