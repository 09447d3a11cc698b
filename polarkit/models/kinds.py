"""The kinds of model that a run can hold."""

import importlib
from typing import Any

# These fit in one call, need no torch, and have a module of their own name with `fit` and `load`.
CLASSIC = ("tfidf", "svm", "forest")
# These are trained step by step, in the Accelerate loop.
NETWORKS = ("transformer", "lstm")
KINDS = (*NETWORKS, "probe", *CLASSIC)


def kind_of(model: str) -> str:
    """The kind that a value of --model asks for."""
    return model if model in KINDS else "transformer"


def classic_module(kind: str) -> Any:
    return importlib.import_module(f"polarkit.models.{kind}")
