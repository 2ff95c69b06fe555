"""A user's own module."""

import torch
from torch import Tensor, nn

from fieldwise.errors import FieldwiseError
from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body
from fieldwise.networks.embedding import Fields


class Custom(Body):
    """module(e), where e has shape (rows, fields, k) and the module is made as Class(fields, k)"""

    has_linear = has_layers = False

    def __init__(self, shape: Architecture, module_class: type[nn.Module]) -> None:
        super().__init__()
        self.module = module_class(shape.n_embedded, shape.n_factors)
        with torch.no_grad():  # lazy layers make their parameters now, and a wrong shape shows before training
            self.float().eval()(Fields(torch.empty(0), torch.zeros(2, shape.n_embedded, shape.n_factors).float(), None))

    def forward(self, fields: Fields) -> Tensor:
        scores, n_rows = self.module(fields.vectors), len(fields.vectors)
        if not isinstance(scores, Tensor) or scores.shape not in ((n_rows,), (n_rows, 1)):
            found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise FieldwiseError(
                f"{type(self.module).__name__} returned {found} for {n_rows} rows. Return one raw score for each row."
            )
        return scores.flatten()
