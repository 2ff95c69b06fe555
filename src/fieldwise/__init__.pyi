from .distributed.scoring import predict_files
from .errors import FieldwiseError, FieldwiseWarning
from .estimators.comparing import compare
from .estimators.deep import (
    DeepClassifier,
    DeepFMClassifier,
    DeepFMRegressor,
    DeepRegressor,
    WideDeepClassifier,
    WideDeepRegressor,
)
from .estimators.diffing import diff
from .estimators.factorization import FFMClassifier, FFMRegressor, FMClassifier, FMRegressor
from .estimators.loading import load
from .estimators.plotting import (
    plot_calibration,
    plot_explanation,
    plot_importance,
    plot_interactions,
    plot_learning_curve,
)
from .estimators.ranking import FMRanker
from .features.kinds import (
    Binned,
    Categorical,
    Cross,
    History,
    Ignore,
    MultiValued,
    Numeric,
    Sequence,
    SideTable,
    Text,
    Timestamp,
    Vector,
)
from .tables.sources import Files

__version__: str
__all__ = [
    "Binned",
    "Categorical",
    "Cross",
    "DeepClassifier",
    "DeepFMClassifier",
    "DeepFMRegressor",
    "DeepRegressor",
    "FFMClassifier",
    "FFMRegressor",
    "FMClassifier",
    "FMRanker",
    "FMRegressor",
    "FieldwiseError",
    "FieldwiseWarning",
    "Files",
    "History",
    "Ignore",
    "MultiValued",
    "Numeric",
    "Sequence",
    "SideTable",
    "Text",
    "Timestamp",
    "Vector",
    "WideDeepClassifier",
    "WideDeepRegressor",
    "compare",
    "diff",
    "load",
    "plot_calibration",
    "plot_explanation",
    "plot_importance",
    "plot_interactions",
    "plot_learning_curve",
    "predict_files",
]
