"""The estimators' `recommend`."""

from fieldwise.estimators.base import Estimator


class Recommends(Estimator):
    pass
