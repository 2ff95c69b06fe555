"""The networks, each a module that reads like its equation. This list of them does not need PyTorch."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from fieldwise.errors import needing

if TYPE_CHECKING:
    from fieldwise.networks.bodies.base import Body

# The model's name, and its module and class here. Each becomes a model of the registry.
BODIES = {
    "widedeep": "widedeep.WideDeep",
    "deepfm": "deepfm.DeepFM",
    "mlp": "mlp.PlainMLP",
    "nfm": "nfm.NFM",
    "xdeepfm": "xdeepfm.XDeepFM",
    "dcnv2": "dcnv2.DCNv2",
    "finalmlp": "finalmlp.FinalMLP",
    "fwfm": "fwfm.FwFM",
    "hofm": "hofm.HOFM",
    "torch-fm": "fm.FM",
    "torch-ffm": "ffm.FFM",
    "custom": "custom.Custom",
}


def body_class(name: str) -> type[Body]:
    module, class_name = BODIES[name].split(".")
    with needing("deep"):
        return getattr(import_module(f"{__name__}.{module}"), class_name)
