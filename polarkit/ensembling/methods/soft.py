"""Soft voting."""

from polarkit.ensembling.method import EnsembleMethod
from polarkit.registry import ENSEMBLE_METHODS


@ENSEMBLE_METHODS.register
class SoftVote(EnsembleMethod):
    """The mean of the members' probabilities."""

    name = "soft"
    complexity = 0
    is_weighted_mean = True
