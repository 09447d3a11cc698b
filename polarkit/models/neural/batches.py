"""How texts are laid out for a model: end to end where the architecture allows it, otherwise padded."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from polarkit.models.neural.tokens import Tokens

# Only architectures with a parity test belong here: DeBERTa, for one, accepts packed input and is silently wrong.
ROBERTA_FAMILY = ("roberta", "xlm-roberta", "camembert")
PACKABLE = ("bert", *ROBERTA_FAMILY)
# On a CPU, padding costs more than another batch does, so texts padded together are at least this alike in length.
LIKENESS = 0.7
# A CPU's attention takes half the time on rows that fill its vectors, which outweighs the padding.
VECTOR = 16


def is_packable(config: Any) -> bool:
    return config.model_type in PACKABLE and not getattr(config, "is_decoder", False)


def layer_weights(config: Any) -> int:
    """About how many weights each token passes through. A layer has 12 for each square of its width."""
    return 12 * config.hidden_size**2 * getattr(config, "num_hidden_layers", 1)


def split_by_tokens(rows: np.ndarray, lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Consecutive rows of at most `budget` tokens. A longer text stands alone."""
    ends = np.cumsum(lengths[rows])
    parts, start = [], 0
    while start < len(rows):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] - lengths[rows[start]] + budget, "right")))
        parts.append(rows[start:stop])
        start = stop
    return parts


def split_by_length(rows: np.ndarray, lengths: np.ndarray, budget: int, likeness: float) -> list[np.ndarray]:
    """Groups of rows, which must come longest first, of at most `budget` tokens once padded."""
    rising = -lengths[rows]
    parts, start = [], 0
    while start < len(rows):
        alike = int(np.searchsorted(rising, int(rising[start] * likeness), "right"))
        stop = min(alike, start + max(1, budget // int(-rising[start])))
        parts.append(rows[start:stop])
        start = stop
    return parts


@dataclass(frozen=True)
class Batcher:
    """Divides texts into batches, and lays each batch out as arrays."""

    config: Any
    pad_id: int
    # The most tokens in one forward pass.
    budget: int
    packed: bool = False
    # Whether attention is the GPU kernel, which needs only each token's bounds.
    kernel: bool = False
    likeness: float = LIKENESS

    def split(self, rows: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        rows = rows[np.argsort(-lengths[rows], kind="stable")]
        if self.packed:
            return split_by_tokens(rows, lengths, self.budget)
        return split_by_length(rows, lengths, self.budget, self.likeness)

    def batch(self, tokens: Tokens, shape: tuple[int, int] | None = None) -> dict[str, Any]:
        """The arrays for one of the batches from `split`. A packed batch is filled up to `shape`: (rows, tokens)."""
        if not self.packed:
            return self._padded(tokens)
        rows, size = shape or (len(tokens), len(tokens.ids))
        filler = size - len(tokens.ids)
        # Each filler token is a text of its own, and each filler row reads the first text again.
        filled = Tokens(
            np.concatenate([tokens.ids, np.full(filler, self.pad_id)]),
            np.concatenate([tokens.lengths, np.ones(filler, np.int64)]),
        )
        starts = np.repeat(filled.starts, filled.lengths)
        batch: dict[str, Any] = {
            "input_ids": filled.ids,
            "position_ids": self._positions(filled.ids, starts),
            "firsts": np.concatenate([tokens.starts, np.zeros(rows - len(tokens), np.int64)]),
        }
        if self.kernel:
            batch["bounds"] = np.stack([starts, starts + np.repeat(filled.lengths, filled.lengths)]).astype(np.int32)
        else:
            batch["groups"] = self._groups(filled)
        return batch

    def _positions(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        if self.config.model_type not in ROBERTA_FAMILY:
            return np.arange(len(ids)) - starts
        # RoBERTa counts on from its padding id and skips padding, which a text can spell out.
        counted = ids != self.config.pad_token_id
        count = np.cumsum(counted)
        return (count - (count - counted)[starts]) * counted + self.config.pad_token_id

    def _groups(self, tokens: Tokens) -> dict[str, Any]:
        """Texts of like length, padded together for attention alone, and the indices that lead there and back."""
        masks, slots = [], []
        widths = tokens.lengths + -tokens.lengths % VECTOR
        for rows in split_by_length(np.arange(len(tokens)), widths, self.budget, LIKENESS):
            offsets = np.arange(widths[rows[0]])
            masks.append(offsets < tokens.lengths[rows, None])
            slots.append((tokens.starts[rows, None] + offsets * masks[-1]).ravel())
        return {"masks": masks, "spread": np.concatenate(slots), "collect": np.flatnonzero(np.concatenate(masks, None))}

    def _padded(self, tokens: Tokens) -> dict[str, Any]:
        mask = np.arange(tokens.lengths.max()) < tokens.lengths[:, None]
        # XLNet and Funnel give their class token a type of its own, and XLNet reads it from the last column.
        class_column = {"xlnet": -1, "funnel": 0}.get(self.config.model_type)
        mask = mask[:, ::-1] if class_column == -1 else mask
        batch = {"input_ids": np.full(mask.shape, self.pad_id), "attention_mask": mask.astype(np.int64)}
        batch["input_ids"][mask] = tokens.ids
        if class_column is not None:
            batch["token_type_ids"] = np.zeros(mask.shape, np.int64)
            batch["token_type_ids"][:, class_column] = 2
        return batch
