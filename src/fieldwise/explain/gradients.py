"""Integrated gradients (Sundararajan, Taly and Yan 2017) of a deep model, over its fields' embeddings.

On the straight path from a baseline's embeddings z to a row's x, field f gets ⟨x_f − z_f, mean gradient_f⟩.
These add up to score(x) − score(z), but for the error of taking the mean at only so many points.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fieldwise.errors import needing
from fieldwise.explain.columns import Columns, Slots
from fieldwise.models.network import NetworkScorer, batches_of
from fieldwise.rows import Rows

with needing("deep"):
    import torch

    from fieldwise.networks.embedding import Fields
    from fieldwise.networks.runtime import threads

N_STEPS = 32


class IntegratedGradients:
    """The baseline is the background's mean embedding; where features are the columns, it is the empty row."""

    def __init__(self, scorer: NetworkScorer, columns: Columns, background: Rows) -> None:
        self.scorer, self.columns = scorer, columns
        with threads(1):
            parts = zip(*map(self._embedded, batches_of(background, scorer.architecture)), strict=True)
            self._start = [torch.cat(part).mean(0, keepdim=True) * (not columns.are_features) for part in parts]
            self.baseline = float(scorer.network(Fields(*self._start)))

    def _embedded(self, rows: Rows) -> list[torch.Tensor]:
        linear, vectors, within = self.scorer.embed(rows)
        return [linear, vectors, torch.zeros_like(vectors) if within is None else within]

    def _mean_gradients(self, spans: list[torch.Tensor]) -> list[np.ndarray]:
        """By the midpoint rule. Rows do not affect each other, so the gradient of their sum is each one's own."""
        means = [np.zeros(span.shape) for span in spans]
        for step in range(N_STEPS):
            share = (step + 0.5) / N_STEPS
            with torch.inference_mode(False), torch.enable_grad():  # whatever the caller's mode
                point = [(z + share * span).requires_grad_() for z, span in zip(self._start, spans, strict=True)]
                total = self.scorer.network(Fields(*point)).sum()
            for mean, gradient in zip(means, torch.autograd.grad(total, point, allow_unused=True), strict=True):
                if gradient is not None:
                    mean += gradient.numpy() / N_STEPS
        return means

    def pieces(self, rows: Rows, n_threads: int = 1) -> Iterator[tuple[Slots, np.ndarray]]:
        """The rows in order, with each slot's amount."""
        for piece in batches_of(rows, self.scorer.architecture):
            piece = piece.flat()
            with threads(n_threads):
                spans = [end - start for start, end in zip(self._start, self._embedded(piece), strict=True)]
                gradients = self._mean_gradients(spans)
            slots = self.columns.slots(piece)
            if self.columns.are_features:
                yield slots, self._by_feature(piece, slots, spans[1].numpy(), gradients)
                continue
            amounts, vectors, within = (span.numpy() * mean for span, mean in zip(spans, gradients, strict=True))
            amounts[:, : vectors.shape[1]] += vectors.sum(2) + within.sum(2)
            yield slots, amounts

    def _by_feature(self, rows: Rows, slots: Slots, sums: np.ndarray, gradients: list[np.ndarray]) -> np.ndarray:
        """The one field is a sum over its entries, each with half of every pair that it is in."""
        row = rows.row_of_entries()
        of_linear, of_vector, of_within = (gradient[row, 0] for gradient in gradients)
        terms = self.scorer.vectors[rows.features] * rows.values[:, None]
        shares = self.scorer.weights[rows.features] * rows.values * of_linear
        shares += (terms * (of_vector + of_within * (sums[row, 0] - terms) / 2)).sum(1)
        amounts = np.zeros(slots.ids.shape)
        np.add.at(amounts, (row, slots.of_entries), shares)
        return amounts
