"""How texts are laid out for a model: end to end where the architecture allows it, otherwise padded."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from polarkit.models.neural.families import PACKED_DECODERS, ROBERTA_FAMILY, most_tokens
from polarkit.models.neural.tokens import Tokens

# On a CPU, padding costs more than another batch does, so texts padded together are at least this alike in length.
LIKENESS = 0.7
# A CPU's attention takes half the time on rows that fill its vectors, which outweighs the padding.
VECTOR = 16
# With `few_shapes`, a padded batch's width is a multiple of this.
COARSE_WIDTH = 32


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


def split_in_powers_of_two(rows: np.ndarray) -> list[np.ndarray]:
    size = 1 << (len(rows).bit_length() - 1)
    return [rows[:size], *(split_in_powers_of_two(rows[size:]) if size < len(rows) else [])]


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
    # For padded batches on a device that keeps a plan for every shape that it has met.
    few_shapes: bool = False

    def split(self, rows: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        rows = rows[np.argsort(-lengths[rows], kind="stable")]
        if self.packed:
            return split_by_tokens(rows, lengths, self.budget)
        parts = split_by_length(rows, lengths, self.budget, self.likeness)
        return [own for part in parts for own in split_in_powers_of_two(part)] if self.few_shapes else parts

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
        bounds = np.stack([starts, starts + np.repeat(filled.lengths, filled.lengths)]).astype(np.int32)
        return {
            "input_ids": filled.ids,
            "position_ids": self._positions(filled.ids, starts),
            "owners": np.concatenate([np.repeat(np.arange(len(tokens)), tokens.lengths), np.full(filler, rows)]),
            "pooled": np.concatenate([self._pooled(tokens), np.zeros(rows - len(tokens), np.int64)]),
            "layout": bounds if self.kernel else self._groups(filled),
        }

    def _pooled(self, tokens: Tokens) -> np.ndarray:
        """The token of each text that a head reads: an encoder's first, and a decoder's last that is not padding."""
        if self.config.model_type not in PACKED_DECODERS:
            return tokens.starts
        places = np.arange(len(tokens.ids)) * (tokens.ids != self.pad_id)
        return np.maximum(np.maximum.reduceat(places, tokens.starts), tokens.starts)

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
        width = tokens.lengths.max()
        if self.few_shapes:
            width = max(width, min(width + -width % COARSE_WIDTH, most_tokens(self.config) or np.inf))
        mask = np.arange(width) < tokens.lengths[:, None]
        # XLNet and Funnel give their class token a type of its own, and XLNet reads it from the last column.
        class_column = {"xlnet": -1, "funnel": 0}.get(self.config.model_type)
        mask = mask[:, ::-1] if class_column == -1 else mask
        batch = {"input_ids": np.full(mask.shape, self.pad_id), "attention_mask": mask.astype(np.int64)}
        batch["input_ids"][mask] = tokens.ids
        if class_column is not None:
            batch["token_type_ids"] = np.zeros(mask.shape, np.int64)
            batch["token_type_ids"][:, class_column] = 2
        return batch
