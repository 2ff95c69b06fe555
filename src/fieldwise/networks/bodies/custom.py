"""A user's own module."""

import inspect

import torch
from torch import Tensor, nn

from fieldwise.errors import FieldwiseError
from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body
from fieldwise.networks.embedding import Fields


class Custom(Body):
    """module(e), where e has shape (rows, fields, k) and the module is made as Class(fields, k)

    With more than two classes it gives a score for each, and is told their number if it has a parameter `n_classes`.
    """

    has_linear = has_layers = False

    def __init__(self, shape: Architecture, module_class: type[nn.Module]) -> None:
        super().__init__()
        is_told = shape.n_outputs > 1 and "n_classes" in inspect.signature(module_class).parameters
        self.n_outputs = shape.n_outputs
        self.module = module_class(
            shape.n_embedded, shape.n_factors, **{"n_classes": shape.n_outputs} if is_told else {}
        )
        with torch.no_grad():  # lazy layers make their parameters now, and a wrong shape shows before training
            self.float().eval()(Fields(torch.empty(0), torch.zeros(2, shape.n_embedded, shape.n_factors).float(), None))

    def forward(self, fields: Fields) -> Tensor:
        scores, n_rows = self.module(fields.vectors), fields.vectors.shape[0]
        if isinstance(scores, Tensor) and scores.ndim == 1:
            scores = scores[:, None]
        if not isinstance(scores, Tensor) or scores.shape != (n_rows, self.n_outputs):
            found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            wanted = "one raw score for each row."
            if self.n_outputs > 1:
                wanted = (
                    f"{self.n_outputs} scores for each row, one for each class. "
                    "A parameter n_classes is given that number."
                )
            raise FieldwiseError(f"{type(self.module).__name__} returned {found} for {n_rows} rows. Return {wanted}")
        return scores
