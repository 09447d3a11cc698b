"""What the runs behind one predictor share as they are loaded: their settings, tokenizers and networks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polarkit.data.posts import Posts
from polarkit.errors import UserError
from polarkit.models.neural.scoring import Backend, score_tokens, strongest, work_of
from polarkit.models.neural.tokens import Encoder, StoredTokenizer, Tokens
from polarkit.models.runs import Run
from polarkit.storage.files import content_hash

# A chunk's tokens, for each distinct tokenizer and text preparation.
Encoded = dict[str, Tokens]
# From a chunk of posts to probabilities, shaped (rows, labels).
Scorer = Callable[[Posts, Encoded], np.ndarray]


class LoadedNetwork(NamedTuple):
    """A classifier, or a probe's backbone, that is ready to run."""

    backend: Backend
    # Its tokenizer's key in each chunk's `Encoded`.
    key: str


@dataclass(frozen=True)
class Loader:
    """The predictor tokenizes each chunk once for each of `encoders`, however many models read it."""

    precision: str | None
    # The most tokens in one forward pass.
    budget: int | None
    windows: bool = False
    encoders: dict[str, Encoder] = field(default_factory=dict)
    networks: list[LoadedNetwork] = field(default_factory=list)

    def add_network(self, run: Run, folder: Path, precision: str | None, pooled: bool = False) -> LoadedNetwork:
        """A classifier or, if `pooled`, a backbone that gives mean states."""
        key = self._add_encoder(run, folder)
        backend: Backend
        if precision == "int8":
            from polarkit.models.portable.runtime import Int8Backend

            backend = Int8Backend(folder, self.encoders[key], pooled, self.budget)
        else:
            from polarkit.models.neural.backend import TorchBackend, load_for_scoring
            from polarkit.models.neural.devices import own_device
            from polarkit.models.neural.network import Network
            from polarkit.models.neural.pooling import MeanStates, load_body

            device, pad_id = own_device(), self.encoders[key].pad_id
            model = load_body(folder) if pooled else load_for_scoring(folder, device, precision)
            network = MeanStates if pooled else Network
            backend = TorchBackend.finished(model, pad_id, device, precision, self.budget, network)
        self.networks.append(LoadedNetwork(backend, key))
        return self.networks[-1]

    def classifier(self, run: Run, folder: Path, precision: str | None) -> Scorer:
        backend, key = self.add_network(run, folder, precision)

        def score(posts: Posts, encoded: Encoded) -> np.ndarray:
            prob = require_finite(score_tokens(backend, run.task, encoded[key]), folder)
            return strongest(run.task, prob, encoded[key].windows, run.data.get("rates"))

        return score

    def work(self, encoded: Encoded) -> int:
        """What all the networks will report to `counting_work` as they score a chunk."""
        return sum(work_of(backend, encoded[key]) for backend, key in self.networks)

    def _add_encoder(self, run: Run, folder: Path) -> str:
        files = sorted(folder.glob("*token*.json"))
        key = run.preparation + (content_hash(folder, files) if folder / "tokenizer.json" in files else str(folder))
        if key not in self.encoders:
            self.encoders[key] = stored_encoder(run, folder, self.windows)
        return key


def stored_encoder(run: Run, folder: Path, windows: bool = False) -> Encoder:
    if (folder / "tokenizer.json").exists():
        return Encoder(StoredTokenizer(folder), run.preparation, windows)
    # A few tokenizers, such as BERTweet's, are Python code, with a vocabulary in files of their own naming.
    from polarkit.models.neural.backend import load_tokenizer

    return Encoder(load_tokenizer(folder), run.preparation, windows)


def require_finite(prob: np.ndarray, folder: Path) -> np.ndarray:
    if not np.isfinite(prob).all():
        raise UserError(f"{folder} gives probabilities that are not finite. On a GPU, --fp32 may help.")
    return prob
