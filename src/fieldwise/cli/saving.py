"""Save a model that a command has trained."""

import tempfile
from contextlib import suppress
from pathlib import Path

from fieldwise.errors import FieldwiseError
from fieldwise.models.model import Model
from fieldwise.models.origin import Origin


def save_trained(model: Model, output: Path, origin: Origin | None = None) -> None:
    """Save to `output`. If that fails, as on a full disk, keep the model in the temporary folder, and say where."""
    try:
        if origin:
            origin.check_unchanged(output)
        model.save(output)
    except FieldwiseError as error:
        if rescued := _rescue(model, output.name):
            raise FieldwiseError(f"{error} The trained model is in {rescued}.") from None
        raise


def _rescue(model: Model, name: str) -> Path | None:
    with suppress(OSError):
        folder = Path(tempfile.mkdtemp(prefix="fieldwise-"))
        try:
            model.save(folder / name)
        except FieldwiseError:
            folder.rmdir()
        else:
            return folder / name
    return None
