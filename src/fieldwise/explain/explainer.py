"""Each row's raw score as a table of named parts that add up to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.explain.columns import Columns, column_of
from fieldwise.explain.methods import NO_COLUMN, Parts, method_for
from fieldwise.features.base_scores import read_base_scores
from fieldwise.features.target import as_label
from fieldwise.models.factorization import Factorization
from fieldwise.models.foreign import Foreign
from fieldwise.models.model import Model
from fieldwise.models.multiclass import Multiclass
from fieldwise.objectives import Objective
from fieldwise.objectives.links import mean_of_draws
from fieldwise.rows import Rows
from fieldwise.tables.table import Batch
from fieldwise.training.settings import AUTO

SCHEMA = {"row": pl.Int64, "part": pl.String, "value": pl.String, "contribution": pl.Float64}
_SCORES_AT_ONCE = 2**14  # rows times classes, whose lines are sorted by row together


def _line_to_raw(model: Model, background: Rows | None) -> tuple[Any, float]:
    """The offset and scale from the mean score of the draws to the raw score.

    A classifier of several draws averages probabilities, so there it is the line that fits the background best.
    """
    link = replace(model.link, bends=())
    if background is not None and link.name not in ("identity", "softmax"):
        scores = model.scorer.score(background)
        if len(scores) > 1 and np.ptp(means := mean_of_draws(scores)) > 1e-6:
            scale, offset = np.polyfit(means, link.decision(scores), 1)
            return offset, scale
    return link.offset, link.scale


def score_units(model: Model) -> str:
    return model.objective.score_units if model.link.name == model.objective.link else Objective.score_units


def _is_exact(model: Model) -> bool:
    scorer = model.scorer
    if not isinstance(scorer, Factorization | Multiclass) or (isinstance(scorer, Foreign) and scorer.clip):
        return False
    return isinstance(scorer, Multiclass) or len(scorer.bias) == 1 or model.link.name == "identity"


def _shown(batch: Batch, name: str) -> pl.Series:
    series = batch.columns[name]
    if isinstance(series.dtype, pl.List | pl.Array):
        return series.cast(pl.List(pl.String)).list.join("|").fill_null("")
    return series.struct.json_encode() if series.dtype == pl.Struct else batch.cells(name).texts()


class Explainer:
    def __init__(self, model: Model, method: str = AUTO, background: Rows | None = None) -> None:
        """`background` stands in for the model's own."""
        background = model.background if background is None else background
        self.model, self.columns = model, Columns.of(model.encoder)
        method_class = method_for(model, method, background)
        self.methods = [method_class(model, self.columns, background, output) for output in range(model.n_outputs)]
        offset, self.scale = _line_to_raw(model, background)
        self.offsets = np.broadcast_to(offset, model.n_outputs)
        self._special = [
            "<absent>",
            method_class.start_name,
            "<rest>",
            "<exposure>",
            "<offset>",
            "<clipped>",
            "<calibration>",
            "<residual>",
        ]
        self._names = pl.Series([*self.columns.names, *self._special], dtype=pl.String)
        read = {column_of(coder) for coder in model.encoder.coders} & set(model.encoder.sources)
        self._read = {i: name for i, name in enumerate(self.columns.names) if name in read} if read else {}
        self._unread = [
            i
            for i, name in enumerate(self.columns.names)
            if name in map(column_of, model.encoder.training_only) and name not in read
        ]

    def frames(
        self, data: Any, top: int | None = None, keep: Sequence[str] = (), n_threads: int = 1
    ) -> Iterator[pl.DataFrame]:
        """The lines of all rows, in order, after the columns in `keep`. With several classes, a row has each one's."""
        if top is not None:
            check_number("top", top, 1, whole=True)
        model, schema = self.model, dict[str, Any](SCHEMA)
        if model.n_outputs > 1:
            schema = {"row": pl.Int64, "class": model.target.label_series().dtype} | schema
        if clash := [name for name in keep if name in schema]:
            raise FieldwiseError(f"--keep cannot copy {listed(clash)}, which names a column of the result. Rename it.")
        model.warn_of_absent_roles()
        n_rows = 0
        for batch in model.batches(data, keep):
            for lines in (
                self._of_batch(batch, top, n_threads) if model.n_outputs == 1 else self._by_class(batch, top, n_threads)
            ):
                kept = {name: batch.columns[name].gather(lines["row"]) for name in keep}
                yield pl.DataFrame(kept | lines.with_columns(pl.col("row") + n_rows).select(*schema).to_dict())
            n_rows += len(batch)
        if not n_rows:
            yield pl.DataFrame(schema=dict.fromkeys(keep, pl.String) | schema)

    def of_row(self, data: Any, row: int, label: Any, top: int, n_threads: int = 1) -> pl.DataFrame:
        """The lines of one row. With several classes they are those of `label`, or else of the most probable."""
        check_number("row", row, 0, whole=True)
        model, n_rows, labels = self.model, 0, list(map(as_label, self.model.target.labels))
        if label is not None and (model.n_outputs == 1 or as_label(label) not in labels):
            raise FieldwiseError(f"label must be one of more than two classes of the model; got {quoted(label)}.")
        for batch in model.batches(data):
            if row < n_rows + len(batch):
                one = batch.take(np.array([row - n_rows]))
                output = int(model.predict(one).argmax()) if label is None else labels.index(as_label(label))
                return pl.concat(self._of_batch(one, top, n_threads, output))
            n_rows += len(batch)
        raise FieldwiseError(f"There is no row {row:,}: the table has {n_rows:,}, which are numbered from 0.")

    def _by_class(self, batch: Batch, top: int | None, n_threads: int) -> Iterator[pl.DataFrame]:
        labels = self.model.target.label_series()
        step = max(_SCORES_AT_ONCE // len(labels), 1)
        for start in range(0, len(batch), step):
            some = batch.take(np.arange(start, min(start + step, len(batch))))
            frames = [
                lines.with_columns(pl.col("row") + start, labels.new_from_index(output, len(lines)).alias("class"))
                for output in range(len(labels))
                for lines in self._of_batch(some, top, n_threads, output)
            ]
            yield pl.concat(frames).sort("row", maintain_order=True)

    def _of_batch(self, batch: Batch, top: int | None, n_threads: int, output: int = 0) -> Iterator[pl.DataFrame]:
        """Gives the lines for one output, with the rows numbered within the batch."""
        model, start = self.model, 0
        scores, links = model.scores(batch, n_threads), (replace(model.link, bends=()), model.link)
        raw, bent = (link.decision(scores).reshape(len(batch), -1)[:, output] for link in links)
        beside = {"<clipped>": model.link.clipped(bent) - bent}
        if model.link.bends:
            beside["<calibration>"] = bent - raw
        for role, other in ("exposure", "offset"), ("offset", "exposure"):
            if (base := read_base_scores(batch, replace(model.target, **dict[str, Any]({other: None})))) is not None:
                beside[f"<{role}>"] = base.reshape(len(batch), -1)[:, output]
                raw = raw - beside[f"<{role}>"]
        texts = [_shown(batch, name) for name in self._read.values()]
        for parts in self.methods[output].parts(model.encoder.encode(batch, n_threads), n_threads):
            span = slice(start, start := start + len(parts.amounts))
            some_beside = {name: amounts[span] for name, amounts in beside.items()}
            lines = self._lines(parts, output, raw[span], some_beside, top, [column[span] for column in texts])
            yield lines.with_columns(pl.col("row") + span.start)

    def _lines(
        self,
        parts: Parts,
        output: int,
        raw: np.ndarray,
        beside: dict[str, np.ndarray],
        top: int | None,
        texts: list[pl.Series],
    ) -> pl.DataFrame:
        """For each row: where its score starts, its parts from the largest down, and what comes `beside` them."""
        method, n_rows = self.methods[output], len(raw)
        if self._unread:
            is_unread = np.isin(parts.columns, self._unread) | np.isin(
                NO_COLUMN if parts.partners is None else parts.partners, self._unread
            )
            parts = replace(parts, columns=np.where(is_unread, NO_COLUMN, parts.columns))
        shown = parts.largest(top)
        start, total = self.offsets[output] + self.scale * method.start, self.scale * parts.amounts.sum(1)
        is_cut = (parts.columns != NO_COLUMN).sum(1) > shown.columns.shape[1]
        # Each of the lines that follow the parts, with its amounts and whether a row has it.
        last: dict[str, tuple[np.ndarray, Any]] = {"<rest>": (total - self.scale * shown.amounts.sum(1), is_cut)}
        last |= {name: (amounts, name != "<clipped>" or amounts != 0) for name, amounts in beside.items()}
        last["<residual>"] = raw - start - total, not _is_exact(self.model)

        def numbered(name: str, is_shown: Any = True) -> np.ndarray:
            return np.where(
                np.broadcast_to(is_shown, n_rows), len(self.columns.names) + self._special.index(name), NO_COLUMN
            )

        amounts = np.column_stack(
            [np.full(n_rows, start), self.scale * shown.amounts, *(line[0] for line in last.values())]
        )
        columns = np.column_stack(
            [numbered(method.start_name), shown.columns, *(numbered(name, line[1]) for name, line in last.items())]
        )
        rows, places = np.nonzero(columns != NO_COLUMN)
        partners = np.pad(shown.partners, ((0, 0), (1, len(last))), constant_values=NO_COLUMN)[rows, places]  # type: ignore[arg-type]
        columns, is_pair = columns[rows, places], pl.Series(partners != NO_COLUMN)
        # The cells of the columns that were read, end to end, after a run of nulls for all other parts.
        cells = pl.concat([pl.Series([None] * n_rows, dtype=pl.String), *texts], rechunk=True)
        firsts = np.zeros(len(self._names), np.int64)
        firsts[list(self._read)] = n_rows * np.arange(1, len(texts) + 1)

        def joined(one: pl.Series, other: pl.Series) -> pl.Series:
            return (one + " × " + other).zip_with(is_pair, one) if is_pair.any() else one

        names = joined(self._names.gather(columns), self._names.gather(partners))
        values = joined(cells.gather(firsts[columns] + rows), cells.gather(firsts[partners] + rows))
        return pl.DataFrame(dict(zip(SCHEMA, (rows, names, values, amounts[rows, places] + 0.0), strict=True)))
