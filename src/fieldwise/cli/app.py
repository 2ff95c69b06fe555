"""The list of commands, and how each of them ends."""

import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from cyclopts import App, CycloptsError, Parameter

from fieldwise._version import __version__
from fieldwise.errors import FieldwiseError, printable
from fieldwise.streams import prepare_standard_streams

# Each is the function `run` of its module, which is imported only when the command is used.
_COMMANDS = {
    "train": ("train", "Fit a model to a table, and save it."),
    "update": ("update", "Go on training a saved model with new rows."),
    "predict": ("predict", "Write a prediction for each row."),
    "evaluate": ("evaluate", "Measure a model on labelled rows."),
    "inspect": ("inspect", "Show what a model file holds."),
    "compare": ("compare", "Train several kinds of model on one split, and keep the best."),
    "diff": ("diff", "Say whether a new model is better than an old one."),
    "calibrate": ("calibrate", "Correct a model's predictions to suit fresh rows."),
    "compact": ("compact", "Write a small file of a model, for serving."),
    "recommend": ("recommend", "List the best items for users."),
    "explain": ("explain", "Split each row's score into named parts."),
    "report": ("report", "Write a page of metrics and plots."),
    "serve": ("serve", "Answer predictions over HTTP."),
    "export": ("export", "Write a model as ONNX, its embeddings, or encoded rows."),
    "import": ("import_", "Convert a model of libFM, LIBFFM or xLearn."),
    "warmup": ("warmup", "Compile kernels ahead of time, as for a container image."),
}
app = App(
    name="fieldwise",
    help="Factorization machines from a raw table to one model file.",
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)
for _order, (_name, (_module, _help)) in enumerate(_COMMANDS.items()):
    app.command(f"fieldwise.cli.{_module}:run", name=_name, help=_help, sort_key=_order)


def _say(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    _say("warning", message)


def run(arguments: Sequence[str] | None = None, after_imports: Callable[[], None] = lambda: None) -> int:
    """Run a command and return its exit status: 1 for a check that failed, 2 for a user's mistake, 130 after Ctrl-C."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
            after_imports()
            status = command(*bound.args, **bound.kwargs)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except CycloptsError as error:
        _say("error", f"{error} See --help.")
        return 2
    except (FieldwiseError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        _say("error", f"{error.filename}: {error.strerror}." if named else error)  # type: ignore[union-attr]
        return 2
    except MemoryError:
        _say(
            "error",
            "Out of memory. Use fewer factors, or a higher min_count or a hash_size on the largest columns.",
        )
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return status or 0


def _collect_garbage_seldom() -> None:
    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()


def main() -> None:
    gc.disable()  # Imports make many objects and little garbage.
    prepare_standard_streams()
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and 0 < int(limit) < (os.cpu_count() or 1):
        os.environ.setdefault("POLARS_MAX_THREADS", limit)  # Polars reads only its own, when it is imported.
    status = run(after_imports=_collect_garbage_seldom)
    gc.freeze()  # Nor is there a point in collecting them at exit.
    sys.exit(status)
