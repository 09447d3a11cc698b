"""Hashed n-gram counts and their TF-IDF weights. Hashes stand in for a vocabulary, which would publish the texts."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from joblib import Parallel, delayed
from scipy import sparse

# Saved weights are indexed by these hashes: a change to them needs a new run format.
BITS = 22
BUCKETS = 1 << BITS
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
LONGEST = 5
# A row's number within its block shares 32 bits with the bucket, and such keys sort fastest.
BLOCK_ROWS = 1 << (32 - BITS)
# Counting takes about a hundred bytes a character.
BLOCK_CHARACTERS = 500_000
SPACE = ord(" ")
MAX_FEATURES = 1 << 18


def count_ngrams(texts: Sequence[str]) -> sparse.csr_array:
    """1 + log(count) of each lower-cased character n-gram within a word, shaped (texts, BUCKETS)."""
    blocks = list(_blocks(texts))
    if len(blocks) == 1:
        return _count_block(texts)
    return sparse.vstack(Parallel(-1, prefer="threads")(map(delayed(_count_block), blocks)), format="csr")


def _blocks(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    start = characters = 0
    for row, text in enumerate(texts):
        if row - start == BLOCK_ROWS or characters > BLOCK_CHARACTERS:
            yield texts[start:row]
            start, characters = row, 0
        characters += len(text)
    yield texts[start:]


def _count_block(texts: Sequence[str]) -> sparse.csr_array:
    # Each word follows one space, which also ends the word before it.
    spaced = [" ".join(["", *unicodedata.normalize("NFC", text).lower().split()]) for text in texts]
    codes = np.frombuffer(("".join(spaced) + " ").encode("utf-32-le", "surrogatepass"), np.uint32)
    firsts = np.arange(len(texts), dtype=np.uint32) << BITS
    rows = np.repeat(firsts, list(map(len, spaced)))
    keys = np.concatenate([rows[at] | (hashes >> (64 - BITS)).astype(np.uint32) for at, hashes in _ngrams(codes)])
    keys.sort()
    first = np.ones(len(keys), bool)
    first[1:] = keys[1:] != keys[:-1]
    starts = np.flatnonzero(first)
    counts = np.diff(starts, append=len(keys)).astype(np.float32)
    keys = keys[starts]
    bounds = np.append(np.searchsorted(keys, firsts), len(keys)).astype(np.int32)
    columns = (keys & (BUCKETS - 1)).astype(np.int32)
    return sparse.csr_array((1 + np.log(counts), columns, bounds), shape=(len(texts), BUCKETS))


def _ngrams(codes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The positions and hashes of the n-grams of each length. Only the ends of an n-gram may be spaces."""
    at = np.arange(len(codes) - 1)
    hashes = codes[at] * MULTIPLIER
    yield at, hashes
    for last in range(1, LONGEST):
        added = codes[at + last]
        hashes = (hashes ^ (hashes >> 32) ^ added) * MULTIPLIER
        yield at, hashes
        unfinished = added != SPACE
        at, hashes = at[unfinished], hashes[unfinished]


@dataclass(frozen=True)
class Weighting:
    """The buckets that several training texts hold, and the inverse document frequency of each."""

    buckets: np.ndarray
    idf: np.ndarray

    @classmethod
    def fit(cls, counts: sparse.csr_array, most: int = MAX_FEATURES) -> "Weighting":
        frequency = np.bincount(counts.indices, minlength=1)
        # In a larger set, dropping what only two texts hold costs no accuracy and saves a third of the weights.
        buckets = np.flatnonzero(frequency >= (2 if counts.shape[0] < 1000 else 3))
        buckets = np.sort(buckets[np.argsort(-frequency[buckets], kind="stable")[: min(most, MAX_FEATURES)]])
        if not len(buckets):
            buckets = np.zeros(1, int)  # A model needs a column, even to learn only how common each label is.
        idf = 1 + np.log((1 + counts.shape[0]) / (1 + frequency[buckets]))
        return cls(buckets.astype(np.int32), idf.astype(np.float16))

    def apply(self, counts: sparse.csr_array) -> sparse.csr_array:
        """TF-IDF rows of length 1, with a column for each of `buckets`."""
        features = counts[:, self.buckets]
        features.data *= self.idf.astype(np.float32)[features.indices]
        squares = sparse.csr_array((features.data**2, features.indices, features.indptr), shape=features.shape)
        lengths = np.sqrt(squares.sum(axis=1))
        features.data /= np.repeat(lengths, np.diff(features.indptr))
        return features
