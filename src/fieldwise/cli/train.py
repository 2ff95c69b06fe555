"""fieldwise train."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from fieldwise.cli import config as configs
from fieldwise.cli.options import DEFAULT_READING, Output, Reading, Threads, check_output, given
from fieldwise.cli.summary import print_summary
from fieldwise.console import ConsoleProgress
from fieldwise.distributed import dispatch
from fieldwise.errors import FieldwiseError
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import as_label
from fieldwise.models.layout import Layout
from fieldwise.models.model import Model
from fieldwise.tables.sources import Files
from fieldwise.training import checkpoints, registry
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings


def _class_weight(text: str | None) -> Any:
    if text is None or text == "balanced":
        return text
    try:
        return {as_label(label): float(weight) for label, weight in (pair.rsplit("=", 1) for pair in text.split(","))}
    except ValueError:
        raise FieldwiseError(f"--class-weight must be 'balanced', or such as 'no=1,yes=5'; got {text!r}.") from None


def _fit(files: Files, valid: Files | None, chosen: dict[str, Any], settings: Settings, progress: Progress) -> Model:
    if settings.task == "ranking":
        from fieldwise.training.solvers.ranking.steps import fit_ranker

        if chosen.get("trials") or chosen.get("positive"):
            raise FieldwiseError("--trials and --positive do not apply to ranking. Remove them.")
        return fit_ranker(files, settings, valid, progress, chosen.get("weight"), chosen.get("target"))
    data = Labelled.of(files, chosen.get("target"), chosen.get("weight"), chosen.get("trials"))
    settings = registry.polynomial(settings, data) if settings.model == "poly2" else settings
    held_out = data.companion(Layout.of(data.given, data.columns).open(valid)) if valid else None
    return dispatch.fit_anywhere(data, settings, held_out, progress, positive=chosen.get("positive"))


def run(
    files: list[str],
    /,
    *,
    output: Output,
    target: str | None = None,
    model: str | None = None,
    task: Literal["classification", "regression", "ranking"] | None = None,
    positive: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    weight: str | None = None,
    trials: str | None = None,
    class_weight: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    negative_sampling_rate: float | None = None,
    valid: str | None = None,
    validation_time: str | None = None,
    validation_group: str | None = None,
    solver: str | None = None,
    factors: int | None = None,
    learning_rate: float | None = None,
    l2: Annotated[float | None, Parameter(name="--l2")] = None,
    linear_l2: Annotated[float | None, Parameter(name="--linear-l2")] = None,
    l1: Annotated[float | None, Parameter(name="--l1")] = None,
    dropout: float | None = None,
    epochs: int | None = None,
    no_early_stopping: bool = False,
    user: str | None = None,
    item: str | None = None,
    loss: str | None = None,
    hidden_units: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    batch_size: int | None = None,
    device: str | None = None,
    init: str | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    checkpoint: Path | None = None,
    threads: Threads = None,
    seed: int | None = None,
    config: Path | None = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Fit a model to a table, and save it. What is not given is chosen from the data.

    Parameters
    ----------
    files
        CSV, TSV, Parquet, libsvm or libffm files, or globs. Text may be gzipped.
    output
        The model file to write.
    target
        The column to predict. libsvm and libffm text need none. For ranking: only rows where it is above 0 count.
    model
        linear, poly2, fm (the default), ffm, widedeep, deepfm, mlp, nfm, xdeepfm, dcnv2, finalmlp, torch-fm
        or torch-ffm.
    task
        By default, a target of two values is classification, and other numbers are regression.
    positive
        The label whose probability is predicted; by default the later in order.
    weight
        A column of row weights.
    trials
        A column such as impressions, of which the target counts the positives.
    class_weight
        "balanced", or weights by label such as "no=1,yes=5".
    negative_sampling_rate
        The share of negatives that the files kept. Probabilities are corrected for it.
    valid
        A file of rows to stop on. By default some training rows are held out.
    validation_time
        Hold out the latest rows by this column.
    validation_group
        Hold out whole groups by this column.
    solver
        adagrad, sgd or ftrl; for linear and fm also gibbs or als.
    factors
        The length of each feature's vector.
    learning_rate
        The step size.
    l2
        The strength of L2 regularisation.
    linear_l2
        The same for the weights. Where only --l2 is given, it is used for both.
    l1
        The strength of L1 regularisation, by the ftrl solver.
    dropout
        The share of entries that each step leaves out.
    epochs
        The most passes over the rows.
    no_early_stopping
        Hold nothing out, and run every epoch.
    user
        The column of user ids. With --item, the model keeps who saw what, for recommend.
    item
        The column of item ids.
    loss
        For ranking: softmax, warp or bpr.
    hidden_units
        For deep models: the width of each layer, such as 256 128.
    batch_size
        For deep models: the rows in each step.
    device
        For deep models: cpu, cuda, or by default a GPU where there is one.
    init
        For deep models: a fitted FM to start from.
    workers
        Train on this many Ray workers.
    ray_address
        The Ray cluster for --workers. By default a local one is started.
    checkpoint
        Where a long run keeps its progress; by default OUTPUT.checkpoint. Run the same command to go on.
    seed
        By default 0.
    config
        A TOML file of settings and column kinds. Flags take precedence.
    """
    started = time.perf_counter()
    flags = {
        "target": target,
        "model": model,
        "task": task,
        "positive": positive,
        "weight": weight,
        "trials": trials,
        "class_weight": _class_weight(class_weight),
        "negative_sampling_rate": negative_sampling_rate,
        "validation_time": validation_time,
        "validation_group": validation_group,
        "solver": solver,
        "n_factors": factors,
        "learning_rate": learning_rate,
        "l2": l2,
        "linear_l2": linear_l2,
        "l1": l1,
        "dropout": dropout,
        "max_epochs": epochs,
        "early_stopping": False if no_early_stopping else None,
        "user": user,
        "item": item,
        "loss": loss,
        "hidden_units": hidden_units,
        "batch_size": batch_size,
        "device": device,
        "init": init,
        "workers": workers,
        "ray_address": ray_address,
        "checkpoint": checkpoint,
        "n_jobs": threads,
        "random_state": seed,
    }
    chosen = (configs.read_config(config) if config else {}) | given(flags)
    check_output(output, [*files, *filter(None, [valid, config])])
    checkpoint = Path(chosen.get("checkpoint", f"{output}.checkpoint"))
    settings = replace(configs.settings_from(chosen), checkpoint=checkpoint)
    how = configs.picked(chosen, configs.READING)
    with ConsoleProgress() as progress:
        fitted = _fit(
            reading.files(files, how), reading.files([valid], how) if valid else None, chosen, settings, progress
        )
        fitted.save(output)
    checkpoints.discard(checkpoint)
    print_summary(fitted, output, time.perf_counter() - started)
