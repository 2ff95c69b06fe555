"""Which solver fits which model. Solvers are imported on demand, as some need an extra."""

from dataclasses import replace
from importlib import import_module

from fieldwise.errors import FieldwiseError
from fieldwise.features.kinds import Cross, kinds_from
from fieldwise.features.labelled import Labelled
from fieldwise.training.settings import AUTO, GRADIENT_SOLVERS, Settings, check_choice
from fieldwise.training.solvers.base import Solver

NETWORKS = ("widedeep", "deepfm", "mlp", "nfm", "xdeepfm", "dcnv2", "finalmlp", "torch-fm", "torch-ffm")
_FM = dict.fromkeys((AUTO, *GRADIENT_SOLVERS), "sgd.fm.FMSolver") | {
    "gibbs": "gibbs.solver.GibbsSolver",
    "als": "gibbs.solver.ALSSolver",
}
_SOLVERS = {"linear": _FM, "fm": _FM, "ffm": dict.fromkeys((AUTO, *GRADIENT_SOLVERS), "sgd.ffm.FFMSolver")} | {
    name: dict.fromkeys((AUTO, "adam"), "deep.solver.DeepSolver") for name in (*NETWORKS, "custom")
}
MODELS = tuple(_SOLVERS)
_MOST_COLUMNS_TO_CROSS = 100
WIDE_L1 = 1.0  # Wide & Deep's default l1


def solver_class(settings: Settings) -> type[Solver]:
    check_choice("model", settings.model, MODELS)
    solvers = _SOLVERS[settings.model]
    check_choice(f"The solver for {settings.model}", settings.solver, tuple(solvers))
    module, name = solvers[settings.solver].rsplit(".", 1)
    return getattr(import_module(f"fieldwise.training.solvers.{module}"), name)


def polynomial(settings: Settings, data: Labelled) -> Settings:
    """The model "poly2": the linear model with every pair of fields crossed."""
    if data.table.is_sparse:
        raise FieldwiseError("poly2 crosses named columns, which sparse rows do not have. Use an FM.")
    declared = {key: kind for key, kind in kinds_from(settings.columns).items() if not isinstance(kind, Cross)}
    if (n_columns := len({*data.table.names, *declared}) - len(data.columns)) > _MOST_COLUMNS_TO_CROSS:
        raise FieldwiseError(f"poly2 crosses at most {_MOST_COLUMNS_TO_CROSS} columns, not {n_columns:,}. Use an FM.")
    key = "pairs"
    while key in declared or data.table.find(key):
        key += "_"
    return replace(settings, model="linear", columns=declared | {key: Cross()})


def checked(settings: Settings) -> Settings:
    """The settings with what follows from them, or an error, before any data is read."""
    solver_class(settings).check(settings)
    if settings.model == "linear":
        if settings.n_factors not in (AUTO, 0):
            raise FieldwiseError("The linear model has no factors. Remove --factors, or choose --model fm.")
        return replace(settings, n_factors=0)
    return settings
