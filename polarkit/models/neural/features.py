"""A probe's features, computed once for all of a run's folds and kept on disk until the run is finished."""

from functools import cached_property
from pathlib import Path

import numpy as np
from tqdm import tqdm

from polarkit.data.posts import Posts
from polarkit.errors import UserError
from polarkit.models.neural.backbone import Backbone
from polarkit.models.neural.devices import own_device
from polarkit.models.neural.pooling import Pooler
from polarkit.models.neural.tokens import TokenStore
from polarkit.settings.config import RuntimeOptions
from polarkit.storage.files import atomic_file

# About a minute's work on a CPU, which is the most that an interruption costs.
ROWS_A_FILE = 8192


class Features:
    """Those of every text in `tokens`. The files in `folder` let an interrupted run go on."""

    def __init__(self, backbone: Backbone, tokens: TokenStore, runtime: RuntimeOptions, folder: Path) -> None:
        self.backbone, self.tokens, self.runtime, self.folder = backbone, tokens, runtime, folder

    def of(self, posts: Posts) -> np.ndarray:
        return self._all[self.tokens.rows_of(posts)]

    @cached_property
    def _all(self) -> np.ndarray:
        backbone, tokens, runtime = self.backbone, self.tokens.tokens, self.runtime
        body, pad_id = backbone.body(), backbone.encoder.pad_id
        pooler, parts = Pooler(body, pad_id, own_device(), runtime.precision, runtime.max_tokens_per_batch), []
        with tqdm(desc="computing features", total=len(tokens), unit=" rows") as bar:
            for start in range(0, len(tokens), ROWS_A_FILE):
                path = self.folder / f"features-{start}.npy"
                if not path.exists():
                    features = pooler.features(tokens.take(np.arange(start, min(start + ROWS_A_FILE, len(tokens)))))
                    if not np.isfinite(features).all():
                        raise UserError(f"--backbone {backbone.ref} gives states that are not finite. Pass --fp32.")
                    with atomic_file(path) as draft:
                        np.save(draft, features)
                parts.append(np.load(path, mmap_mode="r"))
                bar.update(len(parts[-1]))
        return np.concatenate(parts)
