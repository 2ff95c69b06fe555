"""Configuration files: TOML, with the estimators' parameter names as keys."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features import labelled
from fieldwise.features.kinds import kind_as_dict
from fieldwise.models.model import Model
from fieldwise.tables.sources import Files
from fieldwise.training.registry import settings_from
from fieldwise.training.settings import DECLARED

SETTINGS = [name for name in DECLARED if name != "network"]
ROLES = ["target", "weight", "trials", *labelled.ROLES]
READING = ["separator", "encoding", "header", "decimal"]
KEYS = [*ROLES, *SETTINGS, *READING]


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise FieldwiseError(f"{path} is not TOML in UTF-8: {error}.") from None
    if unknown := [key for key in config if key not in KEYS]:
        raise FieldwiseError(f"{path}: {listed(unknown)} is not a setting. The settings are {', '.join(KEYS)}.")
    for key in (*ROLES, "separator", "encoding", "decimal", "checkpoint"):
        if not isinstance(config.get(key, ""), str):
            raise FieldwiseError(f"{path}: {key} must be text in quotes.")
    columns = config.get("columns")
    for kind in columns.values() if isinstance(columns, dict) else ():
        if isinstance(kind, dict) and kind.get("data") and isinstance(kind["data"], str):
            kind["data"] = path.parent / Path(kind["data"]).expanduser()  # a side table, relative to this file
    return config


def picked(config: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    return {key: config[key] for key in keys if key in config}


def labelled_rows(files: Files, config: dict[str, Any], implied_target: str | None = None) -> labelled.Labelled:
    """Opens the files with the columns that the configuration names for each of ROLES."""
    columns = config.get("target"), config.get("weight"), config.get("trials")
    return labelled.Labelled.of(files, *columns, implied_target, **picked(config, list(labelled.ROLES)))


def config_text(model: Model) -> str:
    """A configuration that repeats the model's fit, with every choice and column spelled out."""
    target, defaults = model.target, settings_from({"model": model.settings["model"]})
    config: dict[str, Any] = {"target": target.name} | {role: getattr(target, role) for role in ROLES[1:]}
    config["model"] = model.settings["model"]
    for name, value in (model.settings | model.chosen).items():
        if name in SETTINGS and name not in ("columns", "fields") and value != getattr(defaults, name):
            config[name] = value
    if len(target.labels) == 2 and not target.trials:
        config["positive"] = target.labels[1]
    if model.layout.is_sparse:
        config["fields"] = model.settings["fields"]
    config["columns"] = {name: kind_as_dict(kind) for name, kind in model.encoder.kinds().items()} or None
    return tomli_w.dumps({key: value for key, value in config.items() if value is not None})
