"""Texts as token ids, stored end to end."""

import re
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from polarkit.data.posts import Posts
from polarkit.data.preparation import prepare
from polarkit.storage.files import read_json

# The tokenizer's own objects take about a hundred bytes a token, so only this many texts' worth exist at once.
TEXTS_A_CALL = 4096
# A text with more characters than this for each token that is read is shortened before it is tokenized.
CHARACTERS_A_TOKEN = 12
_CUT_LAST_WORD, _CUT_FIRST_WORD = re.compile(r"\s\S{0,100}\Z"), re.compile(r"\A\S{0,100}(?=\s)")


@dataclass(frozen=True)
class Tokens:
    """Some texts' token ids end to end, with each one's length."""

    ids: np.ndarray
    lengths: np.ndarray
    # For each post, and only as they come from `Encoder.encode`: whether it was cut, and how many of the rows it has.
    truncated: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    windows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Tokens":
        return cls(np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def take(self, rows: np.ndarray) -> "Tokens":
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        return Tokens(self.ids[np.arange(lengths.sum()) + np.repeat(shifts, lengths)], lengths)


class StoredTokenizer:
    """What an `Encoder` needs of a transformers tokenizer, read from a run's files without waiting for transformers."""

    is_fast = True

    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        settings = read_json(folder / "tokenizer_config.json")
        self.model_max_length: int = settings["model_max_length"]
        self.backend_tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
        self.backend_tokenizer.encode_special_tokens = settings.get("split_special_tokens", False)
        self.pad_token_id = self.backend_tokenizer.token_to_id(settings["pad_token"])
        self.truncation_side: str = (self.backend_tokenizer.truncation or {}).get("direction", "right")


class Encoder:
    """Prepares and tokenizes posts, cutting them at the tokenizer's `model_max_length` as `pipeline()` does.

    With `windows`, a longer text becomes several rows instead, each of which overlaps the one before by half or more.
    """

    def __init__(self, tokenizer: Any, preparation: str, windows: bool = False) -> None:
        self.tokenizer = tokenizer
        self.preparation = preparation
        self.windows = windows
        self.limit: int = tokenizer.model_max_length
        self.pad_id: int = tokenizer.pad_token_id
        # A server's threads may share a predictor, and the limit is a setting of the tokenizer.
        self._lock = threading.Lock()

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and after it."""
        (framed,), (bare,) = (self._ids(["a"], self.limit, special) for special in (True, False))
        start = next(start for start in range(len(framed) + 1) if framed[start : start + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    def encode(self, posts: Posts) -> Tokens:
        parts = [Tokens.of([])]
        truncated, windows = np.zeros(len(posts), bool), np.ones(len(posts), np.int64)
        for start in range(0, len(posts), TEXTS_A_CALL):
            part = posts.take(slice(start, start + TEXTS_A_CALL))
            whole = prepare(part, self.preparation)
            texts = [self._shortened(text, self.tokenizer.truncation_side) for text in whole]
            # A decoder's tokenizer adds no special tokens, and a model needs at least one.
            rows = [[row or [self.pad_id]] for row in self._ids(texts, self.limit + 1)]
            # One token more than the limit shows which texts go beyond it.
            for row in np.flatnonzero([len(own) > self.limit for (own,) in rows]):
                text = part.texts[row] if self.preparation == "context" else whole[row]
                if self.windows and (own := self._windows(text)):
                    rows[row], windows[start + row] = own, len(own)
                    continue
                truncated[start + row] = True
                if self.preparation == "context":
                    rows[row] = [self._cut_context(part.column("before")[row], text, part.column("after")[row])]
                else:
                    rows[row] = [self._without_one(rows[row][0])]
            parts.append(Tokens.of(list(chain.from_iterable(rows))))
        ids, lengths = (np.concatenate([getattr(part, name) for part in parts]) for name in ("ids", "lengths"))
        return Tokens(ids, lengths, truncated, windows)

    def _without_one(self, row: list[int]) -> list[int]:
        opening, closing = self.frame
        del row[len(opening) if self.tokenizer.truncation_side == "left" else -len(closing) - 1]
        return row

    def _windows(self, text: str) -> list[list[int]]:
        """All are full, and the last ends with the text. A text that fits, and whose context does not, has none."""
        (ids,), (opening, closing) = self._ids([text], None, special=False), self.frame
        room = self.limit - len(opening) - len(closing)
        starts = [*range(0, len(ids) - room, room // 2), len(ids) - room] if len(ids) > room else []
        return [[*opening, *ids[start : start + room], *closing] for start in starts]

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

    def _ids(self, texts: Sequence[str], limit: int | None, special: bool = True) -> list[list[int]]:
        if not self.tokenizer.is_fast:
            options = {"truncation": bool(limit), "max_length": limit, "add_special_tokens": special, "verbose": False}
            return [self.tokenizer(text, **options)["input_ids"] for text in texts]
        # The backend alone skips offsets, masks and a dictionary for each text.
        backend = self.tokenizer.backend_tokenizer
        with self._lock:
            backend.no_padding()
            backend.enable_truncation(limit or sys.maxsize, direction=self.tokenizer.truncation_side)
            ids = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=special)]
            # The backend's setting is saved with a run's tokenizer.
            backend.enable_truncation(self.limit, direction=self.tokenizer.truncation_side)
        return ids

    def _cut_context(self, *pieces: str) -> list[int]:
        """Drop the context that is furthest from the text, and keep the text."""
        # To a byte-level tokenizer, the space that joins two pieces is part of the next word.
        spaced = [f" {piece}" if piece and any(pieces[:place]) else piece for place, piece in enumerate(pieces)]
        spaced = [self._shortened(*pair) for pair in zip(spaced, ("left", "right", "right"), strict=True)]
        (before, text, after), (opening, closing) = self._ids(spaced, None, special=False), self.frame
        room = self.limit - len(opening) - len(closing)
        text = text[:room]
        room -= len(text)
        kept = min(len(before), max(room // 2, room - len(after)))
        return [*opening, *before[len(before) - kept :], *text, *after[: room - kept], *closing]


class TokenStore:
    """Tokenizes each distinct text of a corpus once, for all the folds and splits that are drawn from it."""

    def __init__(self, encoder: Encoder, posts: Posts) -> None:
        self.rows: dict[tuple[str, str, str], int] = {}
        numbers = [self.rows.setdefault(key, len(self.rows)) for key in self._keys(posts)]
        self.tokens = encoder.encode(posts.take(np.unique(numbers, return_index=True)[1]))

    def of(self, posts: Posts) -> Tokens:
        return self.tokens.take(self.rows_of(posts))

    def truncated(self, posts: Posts) -> int:
        return int(self.tokens.truncated[self.rows_of(posts)].sum())

    def rows_of(self, posts: Posts) -> np.ndarray:
        return np.array([self.rows[key] for key in self._keys(posts)], np.int64)

    @staticmethod
    def _keys(posts: Posts) -> "zip[tuple[str, str, str]]":
        return zip(posts.column("before"), posts.texts, posts.column("after"), strict=True)
