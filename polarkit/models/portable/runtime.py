"""Scoring in int8. A model is converted once, into the Hugging Face cache."""

import contextlib
import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from huggingface_hub import cached_assets_path

from polarkit.distributed import log_main
from polarkit.errors import UserError
from polarkit.models.neural.batches import Batcher
from polarkit.models.neural.families import text_config
from polarkit.models.neural.streams import core_count, in_streams
from polarkit.models.neural.tokens import Encoder
from polarkit.models.portable.sessions import MODEL_FILE, open_session, require_packages
from polarkit.storage.files import content_hash, read_json, write_json

# Part of the cache's key: raise it when the conversion changes.
CONVERSION = 4
# Enough tokens to repay reading the weights, and few enough to stay in a core's cache.
BUDGET = 512
SHAPE_FILE = "shape.json"
# Families have their own names for these, which only transformers can translate.
SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "is_encoder_decoder")


def int8_copy(folder: Path, encoder: Encoder, pooled: bool) -> Path:
    """The file of a stored classifier's int8 graph or, if `pooled`, that of a probe's backbone."""
    key = content_hash(folder, [folder / "config.json", *folder.glob("*.safetensors")])
    converted = cached_assets_path("polarkit", "int8", str(CONVERSION)) / key
    if not converted.exists():
        from polarkit.models.portable.conversion import fp32_graph
        from polarkit.models.portable.quantization import quantize

        log_main(f"Converting {folder} to int8. This happens once, and the result is kept in {converted.parent}.")
        with tempfile.TemporaryDirectory(dir=converted.parent) as scratch:
            graph, sample, config = fp32_graph(folder, encoder, pooled, Path(scratch))
            quantize(graph, sample, Path(scratch))
            draft = Path(scratch, "int8")
            write_json(draft / SHAPE_FILE, {name: getattr(text_config(config), name) for name in SHAPE})
            # Weights in a file of their own are mapped, and not read, when a session opens.
            graph.save(draft / MODEL_FILE, weights_apart=True)
            # Another process may have got there first.
            with contextlib.suppress(OSError):
                draft.rename(converted)
    return converted / MODEL_FILE


class Int8Backend:
    """Runs a stored model's int8 copy, with a stream of batches on each core."""

    def __init__(self, folder: Path, encoder: Encoder, pooled: bool, budget: int | None) -> None:
        require_packages("--int8")
        path = int8_copy(folder, encoder, pooled)
        try:
            config = SimpleNamespace(**read_json(path.with_name(SHAPE_FILE)))
            self.session = open_session(path, threads=1)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise UserError(f"The int8 copy of {folder} can't be opened. Delete {path.parent}. {error}") from None
        # BART and T5 fail on a batch in which only some texts spell out the end token.
        budget = 1 if config.is_encoder_decoder else budget or BUDGET
        # Only texts of one length share a batch. Padding would move some roundings, and tie a score to other texts.
        self.batcher = Batcher(config, encoder.pad_id, budget, likeness=1)

    def logits(self, batches: Iterable[dict[str, Any]]) -> np.ndarray:
        run = functools.partial(self.session.run, None)
        return np.concatenate([outputs for (outputs,) in in_streams(run, batches, core_count())])
