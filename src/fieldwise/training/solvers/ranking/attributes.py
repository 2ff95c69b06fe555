"""Turns a vector for each user or item into the parameters of an FM, and so gives unknown ids vectors too.

A ridge regression predicts the vectors from the attributes (Gantner et al. 2010, "Learning attribute-to-feature
mappings for cold-start recommendations"). Its coefficients are the attributes' factors, its intercept is the unknown
id's, and each known id's factors are what is left of its vector. So known ids score exactly as before.
"""

import numpy as np
import scipy.sparse

from fieldwise.models.factorization import Factorization
from fieldwise.rows import Rows

_PRIOR_ROWS = 5  # an attribute is shrunk as if this many more rows had it, and had shown no effect
_STEPS = 15  # of conjugate gradients. Stopping short of the solution only shrinks a little more.


def ridge(design: scipy.sparse.csr_array, targets: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Solves for each column of `targets` by conjugate gradients, preconditioned by the diagonal, without BLAS."""
    transposed = design.T.tocsr()
    diagonal, penalties = (transposed.power(2).sum(1) + penalties)[:, None], penalties[:, None]
    residual = (transposed @ targets).astype(float)
    solution, direction, previous = np.zeros_like(residual), np.zeros_like(residual), np.ones(targets.shape[1])
    for _ in range(_STEPS):
        preconditioned = residual / diagonal
        size = (residual * preconditioned).sum(0)
        direction = preconditioned + _ratio(size, previous) * direction
        curved = transposed @ (design @ direction.astype(np.float32)) + penalties * direction
        step = _ratio(size, (direction * curved).sum(0))
        solution += step * direction
        residual -= step * curved
        previous = size
    return solution


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros_like(above), where=below > 0)


class Description:
    """The entries of all users or all items, as an id and attributes."""

    def __init__(self, rows: Rows, id_fields: np.ndarray, unknown: Rows) -> None:
        """`id_fields` picks fields with one entry in each row, and `unknown` has the entries of an unknown id."""
        id_field = id_fields.argmax()
        is_id = rows.fields == id_field
        self.rows, self.ids, self.attributes = rows, rows.features[is_id], rows.where(~is_id)
        self.unknown_id = unknown.features[unknown.fields == id_field][0]
        self.has_attributes = bool(len(self.attributes.features))

    def write(self, fm: Factorization, vectors: np.ndarray, is_trained: np.ndarray) -> None:
        """Sets the factors and weights that give each trained row s = its vector, and no bias."""
        factors, has_feature = fm.factors[0, :, 0], self.ids != self.unknown_id
        vectors = vectors[: len(self.ids), : factors.shape[1]]
        if self.has_attributes:
            predicted = self._regress(factors, vectors, is_trained)
            vectors = np.where(is_trained[:, None], vectors - predicted, factors[self.unknown_id])
        else:
            factors[self.unknown_id] = vectors.sum(0, dtype=float) / is_trained.sum()
        factors[self.ids[has_feature]] = vectors if has_feature.all() else vectors[has_feature]
        factors[self.ids[~is_trained]] = factors[self.unknown_id]
        if self.has_attributes:  # Each id's weight cancels the pairs within its side.
            fm.weights[0, self.ids[has_feature]] = -fm.terms(self.rows)[1][0, has_feature]

    def _regress(self, factors: np.ndarray, vectors: np.ndarray, is_trained: np.ndarray) -> np.ndarray:
        """Sets the factors of the attributes and of the unknown id. Returns the sum of each row's attributes'."""
        rows = self.attributes
        features, columns, counts = np.unique(rows.features, return_inverse=True, return_counts=True)
        design = scipy.sparse.csr_array((rows.values, columns, rows.offsets), (len(rows), len(features)))
        mean_squares = np.bincount(columns, rows.values.astype(float) ** 2) / counts
        ones = scipy.sparse.csr_array(np.ones((len(rows), 1), np.float32))
        with_intercept = scipy.sparse.hstack([design, ones], "csr")[is_trained]
        penalties = np.append(_PRIOR_ROWS * np.where(mean_squares > 0, mean_squares, 1), 0)
        coefficients = ridge(with_intercept, vectors[is_trained], penalties)
        factors[features], factors[self.unknown_id] = coefficients[:-1], coefficients[-1]
        return design @ factors[features]
