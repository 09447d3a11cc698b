"""Posts to label for training: those that the model is least sure of, and unlike each other."""

import numpy as np
from scipy import sparse

from polarkit.errors import UserError
from polarkit.models.classic.ngrams import Weighting, count_ngrams
from polarkit.study.design import allocate
from polarkit.study.scored import ScoredTable

MAX_ROWS = 10_000
# Each pick is made from about this many uncertain posts.
CANDIDATES_A_PICK = 5
# Texts are compared by the n-grams of their beginnings, folded into this many numbers.
COMPARED_CHARACTERS, DIMENSIONS = 500, 256


def pick(scored: ScoredTable, rows: int, random: np.random.Generator) -> np.ndarray:
    """Fewer than `rows` are returned only if the table has too few different texts."""
    if rows > MAX_ROWS:
        raise UserError(
            f"--for training picks at most {MAX_ROWS:,} posts. Lower --rows, and pick again after training."
        )
    distinct = _distinct_texts(scored)
    groups = np.unique(scored.groups.codes[distinct], return_inverse=True)[1]
    ends = np.cumsum(allocate(np.bincount(groups), min(rows, len(distinct))))
    quotas = np.diff(np.floor(ends + random.uniform(0.01, 0.99)), prepend=0).astype(int)
    # The jitter settles ties, and lets another seed give other posts.
    doubt = _doubt(scored.prob[distinct], CANDIDATES_A_PICK * rows) * random.uniform(0.8, 1, len(distinct))
    order = np.lexsort((-doubt, groups))
    rank = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    candidates = order[rank < CANDIDATES_A_PICK * quotas[groups[order]]]

    vectors = _vectors(scored.posts(distinct[candidates])["text"].to_pylist(), random)
    groups, doubt, likeness = groups[candidates], doubt[candidates], np.zeros(len(candidates), np.float32)
    picked = np.zeros(len(candidates), bool)
    for _ in range(quotas.sum()):
        best = np.where(picked | (quotas[groups] == 0), -np.inf, doubt * (1 - likeness)).argmax()
        picked[best] = True
        quotas[groups[best]] -= 1
        np.maximum(likeness, vectors @ vectors[best], out=likeness)
    return distinct[candidates[picked]]


def _distinct_texts(scored: ScoredTable) -> np.ndarray:
    """The first row of each text. One post that was passed on a thousand times must not fill the candidates."""
    hashes = np.concatenate([list(map(hash, batch["text"].to_pylist())) for _, batch in scored.batches()])
    firsts = np.sort(np.unique(hashes, return_index=True)[1])
    if not len(firsts := firsts[hashes[firsts] != hash("")]):
        raise UserError(f"All the texts in {scored.name} are empty. Check --text_column.")
    return firsts


def _doubt(prob: np.ndarray, wanted: int) -> np.ndarray:
    """A post's largest variance. Each label's is relative to its own most uncertain posts, so rare ones get a turn."""
    doubt = np.zeros(len(prob))
    for column in prob.T:
        variance = column * (1 - column) + 1e-9
        usual = np.quantile(variance, max(1 - wanted / prob.size, 0.5))
        np.maximum(doubt, variance / usual, out=doubt)
    return doubt


def _vectors(texts: list[str], random: np.random.Generator) -> np.ndarray:
    counts = count_ngrams([text[:COMPARED_CHARACTERS] for text in texts])
    features = Weighting.fit(counts).apply(counts)
    size = features.shape[1]
    places = (np.arange(size), random.integers(DIMENSIONS, size=size))
    folding = sparse.csr_array((random.choice(np.array([-1, 1], np.float32), size), places), shape=(size, DIMENSIONS))
    vectors = (features @ folding).toarray()
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)
