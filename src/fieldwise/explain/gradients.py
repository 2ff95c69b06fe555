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

    def __init__(self, scorer: NetworkScorer, columns: Columns, background: Rows, output: int = 0) -> None:
        self.scorer, self.columns, self.output = scorer, columns, output
        with threads(1):
            parts = zip(*map(self._embedded, batches_of(background, scorer.architecture)), strict=True)
            self._start = [torch.cat(part).mean(0, keepdim=True) * (not columns.are_features) for part in parts]
            self.baseline = float(self._scores(self._start))

    def _scores(self, fields: list[torch.Tensor]) -> torch.Tensor:
        return self.scorer.network(Fields(*fields)).reshape(-1, self.scorer.n_outputs)[:, self.output]

    def _embedded(self, rows: Rows) -> list[torch.Tensor]:
        linear, vectors, *inner = self.scorer.embed(rows)
        inner = inner if self.scorer.network.body.has_triples else inner[:1]
        return [linear, vectors, *(torch.zeros_like(vectors) if part is None else part for part in inner)]

    def _mean_gradients(self, spans: list[torch.Tensor]) -> list[np.ndarray]:
        """By the midpoint rule. Rows do not affect each other, so the gradient of their sum is each one's own."""
        means = [np.zeros(span.shape) for span in spans]
        for step in range(N_STEPS):
            share = (step + 0.5) / N_STEPS
            with torch.inference_mode(False), torch.enable_grad():  # whatever the caller's mode
                point = [(z + share * span).requires_grad_() for z, span in zip(self._start, spans, strict=True)]
                total = self._scores(point).sum()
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
                yield slots, self._by_feature(piece, slots, [span.numpy() for span in spans], gradients)
                continue
            amounts, *embedded = ((span.numpy() * mean).sum(2) for span, mean in zip(spans, gradients, strict=True))
            amounts[:, : embedded[0].shape[1]] += sum(embedded)
            yield slots, amounts

    def _by_feature(self, rows: Rows, slots: Slots, sums: list[np.ndarray], gradients: list[np.ndarray]) -> np.ndarray:
        """The one field is a sum over its entries, each with half of its pairs and a third of its triples."""
        row = rows.row_of_entries()
        of_linear, of_vector, of_within, *of_triples = (gradient[row, 0] for gradient in gradients)
        terms = self.scorer.vectors[rows.features] * rows.values[:, None]
        others = sums[1][row, 0] - terms
        shares = (self.scorer.weights[rows.features].reshape(of_linear.shape) * of_linear).sum(1) * rows.values
        shares += (terms * (of_vector + of_within * others / 2)).sum(1)
        if of_triples:
            shares += (terms * of_triples[0] * (sums[2][row, 0] - terms * others)).sum(1) / 3
        amounts = np.zeros(slots.ids.shape)
        np.add.at(amounts, (row, slots.of_entries), shares)
        return amounts
