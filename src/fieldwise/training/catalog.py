"""Which solver fits which model. Solvers are imported on demand, as some need an extra."""

from dataclasses import replace
from importlib import import_module

from fieldwise.errors import FieldwiseError
from fieldwise.training.settings import AUTO, GRADIENT_SOLVERS, Settings, check_choice
from fieldwise.training.solver import Solver

NETWORKS = ("widedeep", "deepfm", "mlp", "nfm", "xdeepfm", "dcnv2", "finalmlp", "torch-fm", "torch-ffm")
_FM = dict.fromkeys((AUTO, *GRADIENT_SOLVERS), "fm.FMSolver") | {"gibbs": "gibbs.GibbsSolver", "als": "gibbs.ALSSolver"}
_SOLVERS = {"linear": _FM, "fm": _FM, "ffm": dict.fromkeys((AUTO, *GRADIENT_SOLVERS), "ffm.FFMSolver")} | {
    name: dict.fromkeys((AUTO, "adam"), "deep.DeepSolver") for name in (*NETWORKS, "custom")
}
MODELS = tuple(_SOLVERS)
WIDE_L1 = 1.0  # Wide & Deep's default l1


def solver_class(settings: Settings) -> type[Solver]:
    check_choice("model", settings.model, MODELS)
    solvers = _SOLVERS[settings.model]
    check_choice(f"The solver for {settings.model}", settings.solver, tuple(solvers))
    module, name = solvers[settings.solver].split(".")
    return getattr(import_module(f"fieldwise.training.{module}"), name)


def checked(settings: Settings) -> Settings:
    """The settings with what follows from them, or an error, before any data is read."""
    solver_class(settings).check(settings)
    if settings.model == "linear":
        if settings.n_factors not in (AUTO, 0):
            raise FieldwiseError("The linear model has no factors. Remove --factors, or choose --model fm.")
        return replace(settings, n_factors=0)
    return settings
