"""The models by name: their solvers, their own defaults and their estimators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from fieldwise.checks import check_choice
from fieldwise.errors import FieldwiseError
from fieldwise.features.kinds import Cross, kinds_from
from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.networks.bodies import BODIES
from fieldwise.objectives import LOSS_PARAMETERS, REGRESSION_LOSSES
from fieldwise.training.data.problem import Problem
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.solvers.base import Solver

_MOST_COLUMNS_TO_CROSS = 100  # they make 4,950 crosses


@dataclass(frozen=True)
class ModelSpec:
    # The module and class of each solver in training/solvers, the default first. They are imported on demand.
    solvers: Mapping[str, str]
    estimator: str  # the start of its estimators' names, which end in Classifier, Regressor or Ranker
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where they are not those of Settings
    fixed: Mapping[str, Any] = field(default_factory=dict)  # settings that make it the model that it is
    rewrite: Callable[[Settings, Labelled], Settings] | None = None  # into the settings of another model

    @property
    def is_deep(self) -> bool:
        return self.solvers is _DEEP


def _crossing_all_pairs(settings: Settings, data: Labelled) -> Settings:
    if data.table.is_sparse:
        raise FieldwiseError("poly2 crosses named columns, which sparse rows do not have. Use an FM.")
    declared = {key: kind for key, kind in kinds_from(settings.columns).items() if not isinstance(kind, Cross)}
    if (n_columns := len({*data.table.names, *declared}) - len(data.columns)) > _MOST_COLUMNS_TO_CROSS:
        raise FieldwiseError(f"poly2 crosses at most {_MOST_COLUMNS_TO_CROSS} columns, not {n_columns:,}. Use an FM.")
    key = "pairs"
    while key in declared or data.table.find(key):
        key += "_"
    return replace(settings, model="linear", columns=declared | {key: Cross()})


_STEP_RULES = ("adagrad", "sgd", "ftrl")
_SWEEPS = {"gibbs": "gibbs.solver.GibbsSolver", "als": "gibbs.solver.ALSSolver"}
_FM = dict.fromkeys(_STEP_RULES, "sgd.fm.FMSolver") | _SWEEPS
_DEEP = {"adam": "deep.solver.DeepSolver"}

# From the simplest to the largest, the order in which `compare` breaks ties.
MODELS = {
    "linear": ModelSpec(_FM, "FM", fixed={"n_factors": 0}),
    "poly2": ModelSpec(_FM, "FM", fixed={"n_factors": 0}, rewrite=_crossing_all_pairs),
    "fm": ModelSpec(_FM, "FM"),
    "ffm": ModelSpec(dict.fromkeys(_STEP_RULES, "sgd.ffm.FFMSolver"), "FFM"),
    "widedeep": ModelSpec(_DEEP, "WideDeep", defaults={"l1": 1.0}),
    "deepfm": ModelSpec(_DEEP, "DeepFM"),
}
MODELS |= {name: ModelSpec(_DEEP, "Deep") for name in BODIES if name not in MODELS}
_RANKERS = {"fm": ModelSpec({"adagrad": "ranking.sampled.SampledSolver", "ials": "ranking.ials.IALSSolver"}, "FM")}


def spec_of(model: str, task: str | None = None) -> ModelSpec:
    specs, what = (_RANKERS, "The model for ranking") if task == "ranking" else (MODELS, "model")
    check_choice(what, model, specs)
    return specs[model]


def settings_from(values: Mapping[str, Any]) -> Settings:
    """Makes the settings, with their model's own defaults for what `values` lacks."""
    return Settings(**{**spec_of(values.get("model", Settings.model)).defaults, **values})


def _imported(path: str) -> type[Solver]:
    module, name = path.rsplit(".", 1)
    return getattr(import_module(f"fieldwise.training.solvers.{module}"), name)


def solver_class(settings: Settings) -> type[Solver]:
    solvers = spec_of(settings.model, settings.task).solvers
    if settings.solver in (AUTO, Resolved.solver):
        return _imported(next(iter(solvers.values())))
    check_choice(f"The solver for {settings.model}", settings.solver, (AUTO, *solvers))
    return _imported(solvers[settings.solver])


def solver_classes(settings: Settings) -> list[type[Solver]]:
    """Lists all that can fit the model."""
    return [_imported(path) for path in dict.fromkeys(spec_of(settings.model, settings.task).solvers.values())]


def with_task(settings: Settings) -> Settings:
    """A regression's loss says what the task is."""
    return (
        replace(settings, task="regression") if settings.loss in REGRESSION_LOSSES and not settings.task else settings
    )


def checked(settings: Settings) -> Settings:
    """Gives the settings with what follows from them, or refuses them, before any data is read."""
    settings = with_task(settings)
    if settings.loss and settings.task != "ranking":
        losses = REGRESSION_LOSSES if settings.task == "regression" else ()
        if settings.loss not in losses:
            raise FieldwiseError(
                f"The loss {settings.loss} does not apply to {settings.task or 'this task'}. Remove it."
            )
    for name in set(settings.given()) & LOSS_PARAMETERS.keys():
        if settings.loss != (loss := LOSS_PARAMETERS[name]):
            raise FieldwiseError(f"{name} applies only to the loss {loss}. Choose that loss, or remove {name}.")
    solver_class(settings).check(settings)
    if settings.task == "regression":
        solver_class(settings).check_objective(settings, settings.regression)
    fixed = spec_of(settings.model, settings.task).fixed
    for name, value in fixed.items():
        if getattr(settings, name) not in (AUTO, value):
            raise FieldwiseError(f"The {settings.model} model has {name}={value}. Remove it, or choose --model fm.")
    return replace(settings, **fixed)


def rewritten(settings: Settings, data: Labelled) -> Settings:
    rewrite = spec_of(settings.model, settings.task).rewrite
    return rewrite(settings, data) if rewrite else settings


def resolved(problem: Problem, settings: Settings) -> Resolved:
    """Gives the settings with their solver's defaults in place of "auto"."""
    has_vectorless = bool(problem.encoder.training_only)
    solver_class(settings).check_objective(settings, problem.objective, problem.has_base_scores, has_vectorless)
    return Resolved.of(settings.filled(solver_class(settings).defaults(problem, settings)))


def solver(problem: Problem, settings: Resolved, start: Model | None = None) -> Solver:
    """Makes the solver that the settings name, in the form that the problem's objective needs."""
    return solver_class(settings).suited_to(problem)(problem, settings, start)
