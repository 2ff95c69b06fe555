"""The estimators' `explain`."""

from fieldwise.estimators.base import Estimator


class Explains(Estimator):
    pass
