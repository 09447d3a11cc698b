"""Scoring on a CPU with 8-bit weights, in ONNX Runtime. A model is converted once, into the Hugging Face cache."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from huggingface_hub import cached_assets_path

from polarkit.distributed import log_main
from polarkit.errors import UserError
from polarkit.models.neural.batches import Batcher
from polarkit.storage.files import content_hash, read_json

# Part of the cache's key: raise it when the conversion changes.
CONVERSION = 1
BUDGET = 256


class Int8Backend:
    """Runs a stored model's int8 copy over padded batches."""

    def __init__(self, folder: Path, pad_id: int, budget: int | None = None) -> None:
        if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
            raise UserError("--int8 needs three more packages: pip install onnx onnxruntime onnxscript")
        import onnxruntime

        config = SimpleNamespace(**read_json(folder / "config.json"))
        self.batcher = Batcher(config, pad_id, budget or BUDGET, likeness=0.9)
        key = content_hash(folder, [folder / "config.json", *folder.glob("*.safetensors")])
        # Without VNNI, x86 adds products in 16 bits, which 8-bit weights overflow.
        features = torch.cpu.get_capabilities()
        bits = 7 if features.get("sse2") and not (features.get("avx512_vnni") or features.get("avx_vnni")) else 8
        converted = cached_assets_path("polarkit", "int8", f"{CONVERSION}-{bits}") / key
        if not converted.exists():
            from polarkit.models.neural.export import convert

            log_main(f"Converting {folder} to int8. This happens once, and the result is kept in {converted.parent}.")
            with tempfile.TemporaryDirectory(dir=converted.parent) as scratch:
                result = convert(folder, Path(scratch), bits)
                # Another process may have got there first.
                with contextlib.suppress(OSError):
                    result.rename(converted)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
        # That fused kernel takes several times as long as the two that it replaces.
        self.session = onnxruntime.InferenceSession(
            converted / "model.onnx", options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
        )

    def logits(self, batches: Iterable[dict[str, Any]]) -> np.ndarray:
        return np.concatenate([self.session.run(None, batch)[0] for batch in batches])
