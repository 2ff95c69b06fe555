"""Choose the settings that the user left open."""

from typing import Any

from fieldwise.training import catalog
from fieldwise.training.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Settings


def choose(problem: Problem, settings: Settings, progress: Progress) -> dict[str, Any]:
    defaults = catalog.solver_class(settings).defaults(problem, settings)
    return {name: value for name, value in defaults.items() if getattr(settings, name) == AUTO}
