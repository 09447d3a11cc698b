"""Opening a graph in ONNX Runtime."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from polarkit.errors import UserError

PACKAGES = ("onnx", "onnxruntime", "onnxscript")
MODEL_FILE = "model.onnx"


def require_packages(needed_by: str) -> None:
    if not all(map(find_spec, PACKAGES)):
        raise UserError(
            f"{needed_by} needs three more packages: pip install {' '.join(PACKAGES)}\n"
            "If pip finds no onnxruntime for this version of Python, use Python 3.14."
        )


def open_session(path: Path, threads: int) -> Any:
    # ONNX Runtime reports to Microsoft unless this is set before it starts. The call covers a program that started it.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its plans are for one shape of batch each, and would be kept for hundreds.
    options.enable_mem_pattern = False
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
