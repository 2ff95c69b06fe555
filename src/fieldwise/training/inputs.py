"""The files that a fit reads, which no output may replace."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fieldwise.features.kinds import SideTable, kinds_from
from fieldwise.features.labelled import Labelled
from fieldwise.tables.sources import paths_of


def files_in_settings(settings: Mapping[str, Any]) -> list[Path]:
    """List the files of side tables, and that of the model to start from."""
    init = settings.get("init")
    paths = [Path(init)] if isinstance(init, str | os.PathLike) else []
    for kind in kinds_from(settings.get("columns")).values():
        if isinstance(kind, SideTable):
            paths += [*paths_of(kind.data), *files_in_settings({"columns": kind.columns})]
    return paths


def files_read(settings: Mapping[str, Any], *tables: Labelled | None) -> frozenset[Path]:
    """Give all the files of a fit, by paths that hold in any working directory."""
    paths = [*files_in_settings(settings), *(path for data in tables if data for path in data.given.paths)]
    return frozenset(path.expanduser().absolute() for path in paths)
