"""One member alone."""

from polarkit.ensembling.method import EnsembleMethod
from polarkit.registry import ENSEMBLE_METHODS


@ENSEMBLE_METHODS.register
class OneMember(EnsembleMethod):
    """A mean that gives one member all the weight. It is scored for the report, and `--method auto` may choose it."""

    name = "member"
    can_be_asked_for = False
