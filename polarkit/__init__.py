"""Multilingual classifiers of polarization and stereotypes."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from polarkit.predictor import Predictor

__version__ = "0.10.0"

# A wheel holds the commands, such as train.py and shares.py, inside the package. In a clone they lie outside it.
if not Path(__file__).with_name("train.py").exists():
    __path__ += [str(Path(__file__).parent.parent / folder) for folder in ("", "scripts")]


def load(
    model: str | Path, *, precision: Literal["fp32", "bf16", "int8"] | None = None, windows: bool = False
) -> "Predictor":
    """Open a run or an ensemble, from a folder or a Hub id. Then call `.predict(texts)`."""
    from polarkit.predictor import Predictor

    return Predictor(model, precision, windows=windows)
