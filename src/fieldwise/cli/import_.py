"""fieldwise import."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from fieldwise.cli.options import Output, check_output
from fieldwise.cli.summary import print_summary
from fieldwise.interop.importing import import_model


def run(
    file: Path,
    /,
    *,
    tool: Annotated[Literal["libfm", "libffm", "xlearn"], Parameter(name="--from")],
    output: Output,
    task: Literal["classification", "regression"] | None = None,
    link: Literal["logistic", "probit"] | None = None,
    no_norm: bool = False,
    clip: tuple[float, float] | None = None,
) -> None:
    """Convert a model of libFM, LIBFFM or xLearn into one that gives the same predictions.

    Parameters
    ----------
    file
        The other tool's model file. For xLearn, the binary or the text one.
    tool
        The tool that wrote it.
    output
        The model file to write.
    task
        Needed for libFM, and for xLearn's text file.
    link
        Needed for classification by libFM: logistic after -method sgd or sgda, and probit after als.
    no_norm
        xLearn was run with --no-norm, which its files do not record.
    clip
        For regression by libFM: the lowest and the highest training label, between which it keeps predictions.
    """
    check_output(output, [file])
    model = import_model(file.expanduser(), tool, task, link, no_norm, clip)
    model.save(output)
    print_summary(model, output)
