"""What the runs behind one predictor share as they are loaded: the precision, and their tokenizers."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from polarkit.data.posts import Posts
from polarkit.errors import UserError
from polarkit.models.neural.scoring import Backend, score_tokens
from polarkit.models.neural.tokens import Encoder, Tokens
from polarkit.models.runs import Run

# A chunk's tokens, for each distinct tokenizer and text preparation.
Encoded = dict[str, Tokens]
# From a chunk of posts to probabilities, shaped (rows, labels).
Scorer = Callable[[Posts, Encoded], np.ndarray]


@dataclass(frozen=True)
class Loader:
    """The predictor tokenizes each chunk once for each of `encoders`, however many models read it."""

    precision: str | None
    # The most tokens in one forward pass.
    budget: int | None
    encoders: dict[str, Encoder] = field(default_factory=dict)

    def add_encoder(self, run: Run, folder: Path) -> str:
        """The key of this folder's tokenizer, in `encoders` and in each chunk's `Encoded`."""
        from polarkit.models.neural.backend import load_tokenizer

        vocabulary = b"".join(path.read_bytes() for path in sorted(folder.glob("*token*.json")))
        # A few tokenizers, such as BERTweet's, keep their vocabulary in files of their own naming.
        known = (folder / "tokenizer.json").exists()
        key = run.preparation + (hashlib.sha256(vocabulary).hexdigest() if known else str(folder))
        if key not in self.encoders:
            self.encoders[key] = Encoder(load_tokenizer(folder), run.preparation)
        return key

    def network(self, run: Run, folder: Path, precision: str | None) -> Scorer:
        from polarkit.models.neural.backend import TorchBackend, load_model
        from polarkit.models.neural.devices import SCORING_REMEDY, memory_advice, own_device

        key = self.add_encoder(run, folder)
        pad_id = self.encoders[key].pad_id
        backend: Backend
        if precision == "int8":
            from polarkit.models.neural.int8 import Int8Backend

            backend = Int8Backend(folder, pad_id, self.budget)
        else:
            backend = TorchBackend.finished(load_model(folder), pad_id, own_device(), precision, self.budget)

        def score(posts: Posts, encoded: Encoded) -> np.ndarray:
            with memory_advice(SCORING_REMEDY):
                return require_finite(score_tokens(backend, run.task, encoded[key]), folder)

        return score


def require_finite(prob: np.ndarray, folder: Path) -> np.ndarray:
    if not np.isfinite(prob).all():
        raise UserError(f"{folder} gives probabilities that are not finite. On a GPU, --fp32 may help.")
    return prob
