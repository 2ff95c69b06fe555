"""The files that a path, a glob or a folder stands for, and the columns that the names of their folders hold."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from fieldwise.errors import FieldwiseError, quoted, warn

PathLike = str | os.PathLike[str]

# What Hadoop, Spark and Databricks leave beside the rows.
_MARKER = re.compile(
    r"_(SUCCESS|(common_|spark_)?metadata|temporary|(started|committed)_\w+)|\..*\.crc|.*_\$folder\$", re.DOTALL
)
# These keep the files of deleted and rewritten rows, and only their log says which files count.
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/version-hint.text": "Iceberg"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Found:
    """A file, and how many of the last folders in its path were not spelled out by the user."""

    path: Path
    depth: int = 0
    is_named: bool = False  # True unless a glob or a folder led to it


def find_files(patterns: PathLike | Sequence[PathLike]) -> list[Found]:
    """List the files of each pattern in turn, in the order of their names."""
    patterns = [patterns] if isinstance(patterns, str | os.PathLike) else patterns
    # A shell that expands out/* hands over the markers too.
    wanted = [pattern for pattern in patterns if not _MARKER.fullmatch(Path(pattern).name)] or patterns
    return [found for pattern in wanted for found in _matches(Path(pattern).expanduser())]


def _matches(pattern: Path) -> list[Found]:
    if pattern.is_file():
        return [Found(pattern, is_named=True)]
    if pattern.is_dir():
        root, paths = pattern, _in_folder(pattern)
        if not paths:
            raise FieldwiseError(f"{pattern} is a folder without files of rows. Name a file, or another folder.")
    elif pattern.exists():
        raise FieldwiseError(f"{pattern} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    else:
        root = next((folder for folder in pattern.parents if not re.search(r"[*?[]", str(folder))), Path())
        paths = _in_glob(pattern, root)
        if not paths:
            raise FieldwiseError(f"No file matches {pattern}.")
    return [Found(path, len(path.parts) - len(root.parts) - 1) for path in paths]


def _in_glob(pattern: Path, root: Path) -> list[Path]:
    paths: set[Path] = set()
    for path in map(Path, glob.glob(str(pattern), recursive=True)):  # noqa: PTH207 (Path.glob finds hidden files)
        if not any(_MARKER.fullmatch(part) for part in path.parts[len(root.parts) :]):
            paths.update(_in_folder(path) if path.is_dir() else [path])
    return sorted(paths)


def _in_folder(folder: Path) -> list[Path]:
    for log, name in _TABLE_LOGS.items():
        if (folder / log).exists():
            raise FieldwiseError(
                f"{folder} is a {name} table, whose files also hold rows that were deleted. "
                "Write its rows to plain Parquet, or pass them as a frame."
            )
    if (folder / "_temporary").exists():
        warn(f"{folder} holds a _temporary folder, so the job that writes it may not have finished.")
    paths = sorted(_walk(folder))
    if odd := next((path for path in paths if _ending(path) != _ending(paths[0])), None):
        raise FieldwiseError(
            f"{folder} is a folder with files of several kinds, such as {quoted(paths[0].name)} and "
            f"{quoted(odd.name)}. Name the files to read, or give a glob such as '{folder / '*.csv'}'."
        )
    return paths


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder, but for those that Hadoop's tools hide by a leading dot or underscore."""
    for entry in os.scandir(folder):
        is_hidden = entry.name.startswith(".") or (entry.name.startswith("_") and "=" not in entry.name)
        if not is_hidden and not _MARKER.fullmatch(entry.name):
            yield from _walk(folder / entry.name) if entry.is_dir() else [folder / entry.name]


def _ending(path: Path) -> str:
    return suffix_of(path) if suffix_of(path)[1:].isalpha() else ""  # Parts may be numbered: log.1, log.2


def suffix_of(path: Path) -> str:
    """Give the suffix that names a file's format, in lower case: ".csv" for rows.CSV.gz."""
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower()) or path.name).suffix


def partition_columns(files: Sequence[Found], expected: Sequence[str] = ()) -> dict[str, list[str | None]]:
    """Read folders such as day=2024-05-01 as columns, each with a value for each file.

    A folder that the user spelled out is no column, since runs/seed=1/train.csv has none. It becomes one if the
    files differ in it, or if it is `expected`, as by a model that was trained on all partitions.
    """
    values, names = [], set(expected)
    for found in files:
        folders = Path(os.path.abspath(found.path)).parent.parts  # noqa: PTH100 (a link keeps its own name)
        values.append(_partitions(folders))
        names.update(_partitions(folders[len(folders) - found.depth :]))
    columns = {name: [own.get(name) for own in values] for name in dict.fromkeys(key for own in values for key in own)}
    return {name: column for name, column in columns.items() if name in names or len(set(column) - {None}) > 1}


def _partitions(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
    return {name: None if value == _NULL_PARTITION else value for name, value in pairs}
