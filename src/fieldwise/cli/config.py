"""Configuration files: TOML, with the estimators' parameter names as keys."""

import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

import tomli_w

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features.kinds import kind_as_dict
from fieldwise.models.model import Model
from fieldwise.training.registry import WIDE_L1
from fieldwise.training.settings import Settings

SETTINGS = [field.name for field in fields(Settings) if field.name != "options"]
ROLES = ["target", "weight", "trials", "positive"]
READING = ["separator", "encoding", "header", "decimal"]
OPTIONS = ["hidden_units", "batch_size", "batch_norm", "pooling", "device", "init", "loss"]
KEYS = [*ROLES, *SETTINGS, *OPTIONS, *READING]


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise FieldwiseError(f"{path} is not TOML in UTF-8: {error}.") from None
    if unknown := [key for key in config if key not in KEYS]:
        raise FieldwiseError(f"{path}: {listed(unknown)} is not a setting. The settings are {', '.join(KEYS)}.")
    for key in (
        "target",
        "weight",
        "trials",
        "separator",
        "encoding",
        "decimal",
        "checkpoint",
        "validation_time",
        "validation_group",
    ):
        if not isinstance(config.get(key, ""), str):
            raise FieldwiseError(f"{path}: {key} must be text in quotes.")
    columns = config.get("columns")
    for kind in columns.values() if isinstance(columns, dict) else ():
        if isinstance(kind, dict) and kind.get("data") and isinstance(kind["data"], str):
            kind["data"] = path.parent / Path(kind["data"]).expanduser()  # a side table, relative to this file
    return config


def settings_from(config: dict[str, Any]) -> Settings:
    own: dict[str, Any] = {"l1": WIDE_L1} if config.get("model") == "widedeep" else {}
    return Settings(**own | picked(config, SETTINGS), options=picked(config, OPTIONS))


def picked(config: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    return {key: config[key] for key in keys if key in config}


def config_text(model: Model) -> str:
    """A configuration that repeats the model's fit, with every choice and column spelled out."""
    target, defaults = model.target, settings_from({"model": model.settings["model"]})
    config = {"target": target.name, "weight": target.weight, "trials": target.trials}
    config |= {"positive": target.labels[1]} if target.labels and not target.trials else {}  # type: ignore[dict-item]
    for name, value in (model.settings | model.settings["options"] | model.chosen).items():
        if (
            name in KEYS
            and name not in ("columns", "fields")
            and (name == "model" or value != getattr(defaults, name, None))
        ):
            config[name] = value
    config |= {"fields": model.settings["fields"]} if model.layout.is_sparse else {}
    columns = {name: kind_as_dict(kind) for name, kind in model.encoder.kinds().items()}
    config |= {"columns": columns or None}  # type: ignore[dict-item]
    return tomli_w.dumps({key: value for key, value in config.items() if value is not None})
