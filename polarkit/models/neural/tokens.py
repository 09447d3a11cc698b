"""Texts as token ids, stored end to end."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from polarkit.data.posts import Posts
from polarkit.data.preparation import prepare

# The tokenizer's own objects take about a hundred bytes a token, so only this many texts' worth exist at once.
TEXTS_A_CALL = 4096
# A text with more characters than this for each token that is read is shortened before it is tokenized.
CHARACTERS_A_TOKEN = 12
_CUT_LAST_WORD, _CUT_FIRST_WORD = re.compile(r"\s\S{0,100}\Z"), re.compile(r"\A\S{0,100}(?=\s)")


@dataclass(frozen=True)
class Tokens:
    """Some texts' token ids end to end, with each text's length and whether it was cut to that."""

    ids: np.ndarray
    lengths: np.ndarray
    # Only as they come from `Encoder.encode`.
    truncated: np.ndarray = field(default_factory=lambda: np.empty(0, bool))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def take(self, rows: np.ndarray) -> "Tokens":
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        return Tokens(self.ids[np.arange(lengths.sum()) + np.repeat(shifts, lengths)], lengths)


class Encoder:
    """Prepares and tokenizes posts, cutting them at the tokenizer's `model_max_length` as `pipeline()` does."""

    def __init__(self, tokenizer: Any, preparation: str) -> None:
        self.tokenizer = tokenizer
        self.preparation = preparation
        self.limit: int = tokenizer.model_max_length
        self.pad_id: int = tokenizer.pad_token_id

    def encode(self, posts: Posts) -> Tokens:
        ids = [np.empty(0, np.int32)]
        lengths: list[int] = []
        truncated = np.zeros(len(posts), bool)
        for start in range(0, len(posts), TEXTS_A_CALL):
            part = posts.take(slice(start, start + TEXTS_A_CALL))
            side = self.tokenizer.truncation_side
            texts = [self._shortened(text, side) for text in prepare(part, self.preparation)]
            rows = self._ids(texts, self.limit)
            full = np.flatnonzero([len(row) >= self.limit for row in rows])
            truncated[start + full] = [
                len(row) > self.limit for row in self._ids([texts[row] for row in full], self.limit + 1)
            ]
            for row in full if self.preparation == "context" else ():
                rows[row] = self._cut_context(*(part.column(name)[row] for name in ("before", "texts", "after")))
            # A decoder's tokenizer adds no special tokens, and a model needs at least one.
            rows = [row or [self.pad_id] for row in rows]
            lengths.extend(map(len, rows))
            ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
        return Tokens(np.concatenate(ids), np.array(lengths, np.int64), truncated)

    def _shortened(self, text: str, side: str) -> str:
        """Enough of a text to give the same tokens as all of it. A tokenizer reads the whole before it truncates."""
        size = CHARACTERS_A_TOKEN * self.limit
        while size < len(text):
            # WordPiece has one token for a word of over 100 characters, but may have 100 for a part of it.
            kept = _CUT_LAST_WORD.sub("", text[:size]) if side == "right" else _CUT_FIRST_WORD.sub("", text[-size:])
            # Tokens near the cut may differ, so as many again must lie between it and those that are read.
            if len(self._ids([kept], 2 * self.limit)[0]) == 2 * self.limit:
                return kept
            size *= 4
        return text

    def _ids(self, texts: Sequence[str], limit: int) -> list[list[int]]:
        if not self.tokenizer.is_fast:
            return [self.tokenizer(text, truncation=True, max_length=limit)["input_ids"] for text in texts]
        # The backend alone skips offsets, masks and a dictionary for each text.
        backend = self.tokenizer.backend_tokenizer
        backend.no_padding()
        backend.enable_truncation(limit, direction=self.tokenizer.truncation_side)
        ids = [encoding.ids for encoding in backend.encode_batch_fast(texts)]
        # The backend's setting is saved with a run's tokenizer.
        backend.enable_truncation(self.limit, direction=self.tokenizer.truncation_side)
        return ids

    def _cut_context(self, *pieces: str) -> list[int]:
        """Drop the context that is furthest from the text, and keep the text."""
        # To a byte-level tokenizer, the space that joins two pieces is part of the next word.
        spaced = [f" {piece}" if piece and any(pieces[:place]) else piece for place, piece in enumerate(pieces)]
        spaced = [self._shortened(*pair) for pair in zip(spaced, ("left", "right", "right"), strict=True)]
        before, text, after = self.tokenizer(spaced, add_special_tokens=False, verbose=False)["input_ids"]
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        special = probe["special_tokens_mask"]
        opening = probe["input_ids"][: special.index(0)]
        closing = probe["input_ids"][len(special) - special[::-1].index(0) :]
        room = self.limit - len(opening) - len(closing)
        text = text[:room]
        room -= len(text)
        kept = min(len(before), max(room // 2, room - len(after)))
        return [*opening, *before[len(before) - kept :], *text, *after[: room - kept], *closing]


class TokenStore:
    """Tokenizes a corpus once, for all the folds and splits that are drawn from it."""

    def __init__(self, encoder: Encoder, posts: Posts) -> None:
        self.tokens = encoder.encode(posts)
        self.rows = {key: row for row, key in enumerate(self._keys(posts))}

    def of(self, posts: Posts) -> Tokens:
        return self.tokens.take(self.rows_of(posts))

    def truncated(self, posts: Posts) -> int:
        return int(self.tokens.truncated[self.rows_of(posts)].sum())

    def rows_of(self, posts: Posts) -> np.ndarray:
        return np.array([self.rows[key] for key in self._keys(posts)], np.int64)

    @staticmethod
    def _keys(posts: Posts) -> "zip[tuple[str, str, str]]":
        return zip(posts.column("before"), posts.texts, posts.column("after"), strict=True)
