"""A probe's features, computed once for all of a run's folds and kept on disk until the run is finished."""

from functools import cached_property
from pathlib import Path

import numpy as np
from tqdm import tqdm

from polarkit.data.posts import Posts
from polarkit.errors import UserError
from polarkit.folders import atomic_file
from polarkit.models.pooling import Pooler, load_body
from polarkit.processes import join
from polarkit.training.study import Study

# About a minute's work on a CPU, which is the most that an interruption costs.
ROWS_A_FILE = 8192


class Features:
    def __init__(self, study: Study, folder: Path) -> None:
        self.study, self.folder = study, folder

    def of(self, posts: Posts) -> np.ndarray:
        return self._all[self.study.tokens.rows_of(posts)]

    def save_backbone(self, folder: Path) -> None:
        backbone = self.study.backbone
        backbone.save(backbone.load(load_body), folder)

    @cached_property
    def _all(self) -> np.ndarray:
        args, backbone, tokens = self.study.args, self.study.backbone, self.study.tokens.tokens
        options = (backbone.encoder.pad_id, join().device, args.precision, args.max_tokens_per_batch)
        pooler, parts = Pooler(backbone.load(load_body), *options), []
        with tqdm(desc="reading the texts", total=len(tokens), unit=" rows") as bar:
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
