"""Identifying a text's language among those that a run was trained on, and noticing a text that is in none of them.

It is fitted on the run's own texts, because general identifiers know neither POLAR's Punjabi, which is in Arabic
script, nor romanised Hindi, nor a language that a user has named. Like TF-IDF, it holds hashes and no text.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from joblib import Parallel, delayed
from scipy import sparse

from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, language_rows
from polarkit.models.classic.logistic import balance, fit_logistic
from polarkit.models.classic.ngrams import MULTIPLIER
from polarkit.storage.arrays import Arrays, load_arrays, save_arrays

# In a folder of its own, since some servers load every safetensors file that lies beside a model's.
WEIGHTS = "languages/identifier.safetensors"
# Saved weights depend on these: a change to them needs a new run format.
BITS, CHARACTERS = 18, 300
_LINK, _NOT_WORDS = r"https?://\S+", r"(?:www\.|[@#])\S+|[^\pL\pM ]"
# A row's number shares 32 bits with a bucket, so no more than 16,383 rows can be hashed at once.
BLOCK_ROWS = 1024
# A language with fewer rows is left out, and more than the most would add nothing.
MIN_ROWS, MAX_ROWS = 10, 5000
# Of the classifier's prior, as scikit-learn's C.
VARIANCE = 100.0
LANGUAGES_A_BLOCK = 12
# Where the best language leads by a smaller logit, the pooled model does better than a guess.
LEAST_LEAD = 3.5
# The share of a new text's 4-grams that are expected to be none of its language's.
SMOOTHING = 0.1
# A text is foreign below the fit that only this share of a language's own texts miss, kept within this range.
FALSE_ALARMS, FOREIGN_FIT = 0.02, (0.45, 0.7)


@dataclass(frozen=True)
class Identifier:
    """Two models over hashed character n-grams. Rows that named no language count as the language `und`.

    Logistic regression on 2-grams and 4-grams chooses: each language has `buckets`, `weights` and an `intercept`. A
    choice can't say "none of these", so each also has a profile of its 4-grams: `profile_buckets`, `profile_weights`
    and `least_fit`. A text's fit is the mean weight of its 4-grams, and the language's median text has a fit of 1.
    """

    by_language: dict[str, Arrays]

    @classmethod
    def fit(cls, posts: Posts) -> "Identifier":
        by_language, features = {}, []
        for lang, rows in language_rows(posts.langs).items():
            own, quads = _grams(posts.texts[rows[:: -(-len(rows) // MAX_ROWS)]])
            worded = np.diff(quads.indptr) > 0
            if worded.sum() >= MIN_ROWS and (profile := _profile(quads[worded])):
                by_language[lang] = profile
                features.append(own[worded])
        if len(features) > 1:
            for arrays, fitted in zip(by_language.values(), _classifier(features), strict=True):
                arrays |= fitted
        return cls(by_language)

    @classmethod
    def load(cls, folders: Iterable[Path]) -> "Identifier":
        """From the first of these runs that knows the most languages. Early runs have no identifier."""
        saved = (load_arrays(folder / WEIGHTS) for folder in folders if (folder / WEIGHTS).exists())
        return cls(max(saved, key=len, default={}))

    def save(self, folder: Path) -> None:
        if self.by_language:
            save_arrays(folder / WEIGHTS, self.by_language)

    def identify(self, texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each text's language, and its likeness to the nearest one, which is under 1 where it is foreign to all.

        Being foreign, a doubt or a lack of words leave the language unknown.
        """
        if not self.by_language or not len(texts):
            return np.full(len(texts), UNKNOWN_LANGUAGE, object), np.ones(len(texts))
        blocks = (texts[start : start + BLOCK_ROWS] for start in range(0, len(texts), BLOCK_ROWS))
        langs, likeness = zip(*map(self._identify, blocks), strict=True)
        return np.concatenate(langs), np.concatenate(likeness)

    def _identify(self, texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features, quads = _grams(texts)
        sizes = np.maximum(np.diff(quads.indptr), 1)[:, None]
        fits = quads @ self._profiles / sizes
        likeness = ((fits + _doubt(sizes)) / self._column("least_fit")).max(axis=1)
        known, best = (likeness >= 1) & (np.diff(quads.indptr) > 0), np.zeros(len(texts), int)
        if len(self.by_language) > 1:
            logits = features @ self._weights + self._column("intercept")
            second, first = np.partition(logits, -2, axis=1)[:, -2:].T
            known, best = known & (first - second >= LEAST_LEAD), logits.argmax(axis=1)
        return np.where(known, np.array(list(self.by_language), object)[best], UNKNOWN_LANGUAGE), likeness

    @cached_property
    def _weights(self) -> np.ndarray:
        return self._matrix("buckets", "weights")

    @cached_property
    def _profiles(self) -> np.ndarray:
        return self._matrix("profile_buckets", "profile_weights")

    def _matrix(self, buckets: str, weights: str) -> np.ndarray:
        matrix = np.zeros((1 << BITS, len(self.by_language)), np.float32)
        for column, own in enumerate(self.by_language.values()):
            matrix[own[buckets], column] = own[weights]
        return matrix

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([own[name] for own in self.by_language.values()])


def _classifier(by_language: list[sparse.csr_array]) -> list[Arrays]:
    """Each language against the rest, with both sides weighing alike."""
    features = sparse.vstack(by_language, format="csr")
    # What one text alone holds is left out, here and in a profile, so that no text can be pieced together from a run.
    # In a large set, rather more can go at no cost.
    buckets = np.flatnonzero(np.bincount(features.indices) > 1 + features.shape[0] // 15_000).astype(np.int32)
    features = features[:, buckets]
    codes = np.repeat(np.arange(len(by_language)), [own.shape[0] for own in by_language])

    def fit(languages: np.ndarray) -> list[Arrays]:
        positive, negative = balance((codes[:, None] == languages).astype(np.float32))
        weights, intercepts = fit_logistic(features, positive, negative, VARIANCE, tolerance=1.0)
        # Most weights are next to 0, and would be most of the file.
        kept = np.abs(weights) > 0.02
        return [
            {"buckets": buckets[rows], "weights": own[rows].astype(np.float16), "intercept": np.array([intercept])}
            for own, rows, intercept in zip(weights.T, kept.T, intercepts, strict=True)
        ]

    blocks = np.array_split(np.arange(len(by_language)), -(-len(by_language) // LANGUAGES_A_BLOCK))
    return [own for block in Parallel(-1, prefer="threads")(map(delayed(fit), blocks)) for own in block]


def _profile(quads: sparse.csr_array) -> Arrays | None:
    """None where the texts have next to nothing in common."""
    sizes, holders = np.diff(quads.indptr), np.bincount(quads.indices, minlength=1 << BITS)

    def weigh(holders: np.ndarray) -> np.ndarray:
        return np.log1p((holders > 1) * holders / quads.nnz * (1 << BITS) * (1 - SMOOTHING) / SMOOTHING)

    # Each text is measured against the profile of all the others, as a new text would be.
    fits = quads @ weigh(holders - 1) / sizes
    if not (usual := np.median(fits)):
        return None
    least = np.quantile(fits / usual + _doubt(sizes), FALSE_ALARMS, method="lower").clip(*FOREIGN_FIT)
    buckets = np.flatnonzero(holders > 1).astype(np.int32)
    weights = (weigh(holders)[buckets] / usual).astype(np.float16)
    return {"profile_buckets": buckets, "profile_weights": weights, "least_fit": np.array([least])}


def _doubt(sizes: np.ndarray) -> np.ndarray:
    """What a short text's fit may be off by."""
    return 1 / np.sqrt(sizes)


def _grams(texts: np.ndarray) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The classifier's features in rows of length 1, and the 4-grams of the words, both shaped (texts, buckets).

    The classifier also reads capitals, digits and punctuation, which tell apart sources that mix the same languages.
    """
    heads = pc.utf8_normalize(pa.array([text[:CHARACTERS] for text in texts], pa.large_string()), "NFC")
    written = pc.replace_substring_regex(heads, _LINK, " ")
    pairs, quads = _keys(pc.replace_substring_regex(pc.utf8_lower(written), _NOT_WORDS, " ").tolist())
    features = _present(np.concatenate([pairs, quads, *_keys(written.tolist())]), len(texts))
    sizes = np.diff(features.indptr)
    features.data /= np.repeat(np.sqrt(sizes, dtype=np.float32), sizes)
    return features, _present(quads, len(texts))


def _keys(texts: list[str]) -> list[np.ndarray]:
    """For the 2-grams and for the 4-grams: each one's row, followed in the same number by its bucket."""
    spaced = [" ".join(["", *text.split(), ""]) for text in texts]
    codes = np.frombuffer("".join(spaced).encode("utf-32-le"), np.uint32)
    rows = np.repeat(np.arange(len(texts), dtype=np.uint32) << BITS, list(map(len, spaced)))
    # A Chinese, Japanese or Korean character says as much as a word, so it is stretched to fill a 4-gram by itself.
    widths = np.where(codes >= 0x2E80, 4, 1)
    codes, rows = np.repeat(codes, widths), np.repeat(rows, widths)
    keys, hashes = [], codes * MULTIPLIER
    for length in (2, 3, 4):
        hashes = (hashes[:-1] ^ (hashes[:-1] >> 32) ^ codes[length - 1 :]) * MULTIPLIER
        if length != 3:
            own = rows[length - 1 :]
            keys.append((own | (hashes >> (64 - BITS)).astype(np.uint32))[own == rows[: len(own)]])
    return keys


def _present(keys: np.ndarray, count: int) -> sparse.csr_array:
    keys = np.sort(keys)
    keys = keys[np.diff(keys, prepend=~keys[:1]) != 0]
    bounds = np.searchsorted(keys, np.arange(count + 1, dtype=keys.dtype) << BITS).astype(np.int32)
    columns = (keys & ((1 << BITS) - 1)).astype(np.int32)
    return sparse.csr_array((np.ones(len(keys), np.float32), columns, bounds), shape=(count, 1 << BITS))
