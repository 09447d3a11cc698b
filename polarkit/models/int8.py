"""Scoring on a CPU with 8-bit weights, in ONNX Runtime. A model is converted once, into the Hugging Face cache."""

import contextlib
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from huggingface_hub import cached_assets_path

from polarkit.errors import UserError
from polarkit.folders import content_hash, read_json
from polarkit.models.batches import Batcher
from polarkit.processes import say

# Part of the cache's key: raise it when `convert` changes.
CONVERSION = 1
BUDGET = 512


class Int8Backend:
    def __init__(self, folder: Path, pad_id: int, budget: int | None = None) -> None:
        if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
            raise UserError("--int8 needs three more packages: pip install onnx onnxruntime onnxscript")
        import onnxruntime

        config = SimpleNamespace(**read_json(folder / "config.json"))
        self.batcher = Batcher(config, pad_id, budget or BUDGET, likeness=0.9)
        key = content_hash(folder, [folder / "config.json", *folder.glob("*.safetensors")])
        converted = cached_assets_path("polarkit", "int8", str(CONVERSION)) / key
        if not converted.exists():
            say(f"Converting {folder} to int8. This happens once, and the result is kept in {converted.parent}.")
            with tempfile.TemporaryDirectory(dir=converted.parent) as scratch:
                result = convert(folder, Path(scratch))
                # Another process may have got there first.
                with contextlib.suppress(OSError):
                    result.rename(converted)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
        self.session = onnxruntime.InferenceSession(converted / "model.onnx", options, ["CPUExecutionProvider"])

    def logits(self, batches: Iterable[dict[str, Any]]) -> np.ndarray:
        return np.concatenate([self.session.run(None, batch)[0] for batch in batches])


def convert(folder: Path, scratch: Path) -> Path:
    import torch
    from onnxruntime.quantization import quantize_dynamic

    from polarkit.models.transformer import load_model

    model = load_model(folder, attn_implementation="eager").eval()
    ids = torch.arange(5, 21).view(2, 8)
    example = {"input_ids": ids, "attention_mask": (ids < 19).long()}
    shapes = dict.fromkeys(example, (torch.export.Dim.DYNAMIC,) * 2)
    result = scratch / "int8"
    result.mkdir()
    # Both libraries narrate every step, on standard output too, where the table may be going.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            exported = torch.onnx.export(model, (), kwargs=example, dynamic_shapes=shapes, verbose=False)
            exported.save(scratch / "fp32.onnx", external_data=True)
            quantize_dynamic(
                scratch / "fp32.onnx",
                result / "model.onnx",
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                use_external_data_format=True,
            )
    except torch.onnx.OnnxExporterError:
        raise UserError(f"A {model.config.model_type} model can't be exported to ONNX. Leave out --int8.") from None
    finally:
        logging.disable(logging.NOTSET)
    return result
