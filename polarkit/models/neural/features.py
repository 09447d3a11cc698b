"""A probe's features, computed once for all of a run's folds and kept on disk until the run is finished."""

import shutil
from functools import cached_property
from pathlib import Path
from time import monotonic

import numpy as np
from tqdm import tqdm

from polarkit.data.posts import Posts
from polarkit.deadline import require_time
from polarkit.errors import UserError
from polarkit.models.neural.backbone import Backbone
from polarkit.models.neural.backend import TorchBackend
from polarkit.models.neural.devices import fastest_on_cpu, own_device
from polarkit.models.neural.pooling import MeanStates
from polarkit.models.neural.scoring import Backend, text_outputs
from polarkit.models.neural.tokens import TokenStore
from polarkit.settings.config import RuntimeOptions
from polarkit.storage.files import atomic_file

# A minute's work on a CPU, or less, which is the most that an interruption costs.
ROWS_A_FILE = 2048


class Features:
    """Those of every text in `tokens`. Files whose paths begin with `stem` let an interrupted run go on."""

    def __init__(self, backbone: Backbone, tokens: TokenStore, runtime: RuntimeOptions, stem: Path) -> None:
        self.backbone, self.tokens, self.runtime, self.stem = backbone, tokens, runtime, stem

    def of(self, posts: Posts) -> np.ndarray:
        return self._all[self.tokens.rows_of(posts)]

    def of_others(self, posts: Posts) -> np.ndarray:
        """For a few texts that are not in `tokens`."""
        return text_outputs(self._backend, self.backbone.encoder.encode(posts))

    @cached_property
    def _backend(self) -> Backend:
        backbone, device, precision = self.backbone, own_device(), self.runtime.precision
        if precision == "int8" and device.type == "cpu":
            return self._int8_backend()
        if precision == "int8":
            precision = None
        elif device.type == "cpu" and precision not in ("fp32", "bf16"):
            precision = fastest_on_cpu(device, backbone.width)
        budget = self.runtime.max_tokens_per_batch
        return TorchBackend.finished(backbone.body(), backbone.encoder.pad_id, device, precision, budget, MeanStates)

    def _int8_backend(self) -> Backend:
        """Converted from the files that the run will hold, so that predict.py --int8 finds the same copy."""
        from polarkit.models.portable.runtime import Int8Backend

        try:
            self.backbone.save(self.backbone.body(), self.stem)
            return Int8Backend(self.stem, self.backbone.encoder, True, self.runtime.max_tokens_per_batch)
        finally:
            shutil.rmtree(self.stem, ignore_errors=True)

    @cached_property
    def _all(self) -> np.ndarray:
        backbone, tokens, parts = self.backbone, self.tokens.tokens, []
        # A run that is continued with or without --int8 must not learn from one kind and be judged on the other.
        kind = "int8" if self.runtime.precision == "int8" else "distinct"
        with tqdm(desc="computing features", total=len(tokens), unit=" rows") as bar:
            for start in range(0, len(tokens), ROWS_A_FILE):
                path = Path(f"{self.stem}-{kind}-{start}.npy")
                if not path.exists():
                    # Loading the backbone happens once, and must not count towards the pace.
                    backend = self._backend
                    began, end = monotonic(), min(start + ROWS_A_FILE, len(tokens))
                    features = text_outputs(backend, tokens.take(np.arange(start, end)))
                    if not np.isfinite(features).all():
                        raise UserError(f"--backbone {backbone.ref} gives states that are not finite. Pass --fp32.")
                    with atomic_file(path) as draft:
                        np.save(draft, features)
                    # Giving up early leaves time for a smaller backbone.
                    require_time((monotonic() - began) * tokens.lengths[end:].sum() / tokens.lengths[start:end].sum())
                parts.append(np.load(path, mmap_mode="r"))
                bar.update(len(parts[-1]))
        return np.concatenate(parts)
