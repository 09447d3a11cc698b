"""Groups of named arrays in one safetensors file: how the TF-IDF members are stored."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from polarkit.errors import UserError

Arrays = dict[str, np.ndarray]


def save_arrays(path: Path, groups: dict[str, Arrays]) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    flat = {
        f"{group}.{name}": np.ascontiguousarray(array)
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    # save_file needs no copy in memory, but makes a file that only its owner can read.
    path.touch()
    usual_mode = path.stat().st_mode
    safetensors.numpy.save_file(flat, path)
    path.chmod(usual_mode)


def load_arrays(path: Path) -> dict[str, Arrays]:
    try:
        flat = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy, or train the run again.") from None
    groups: dict[str, Arrays] = {}
    for key, array in flat.items():
        group, _, name = key.rpartition(".")
        groups.setdefault(group, {})[name] = array
    return groups
