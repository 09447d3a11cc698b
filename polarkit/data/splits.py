"""Splits, folds and samples. They follow from the rows' contents alone: not from their order, a model or a seed."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from polarkit.data.ids import digests
from polarkit.data.posts import Posts
from polarkit.errors import UserError


def text_keys(texts: np.ndarray) -> np.ndarray:
    """Equal for texts that differ only in case, spacing and how accents are stored, and 0 for an empty one."""
    keys = digests(" ".join(unicodedata.normalize("NFC", text).casefold().split()) for text in texts)
    return np.where(keys == digests([""])[0], np.uint64(0), keys)


def encode(values: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The sorted distinct strings and each row's index among them, without sorting the rows as np.unique would."""
    index = {value: code for code, value in enumerate(sorted(set(values)))}
    return list(index), np.fromiter(map(index.__getitem__, values), np.intp, len(values))


def linked(*families: Sequence[Any]) -> np.ndarray:
    """For each row, the first row that it is tied to, directly or through others.

    A family is a list of columns whose values name the same things. Sharing a value ties rows, unless it is blank.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(families[0][0])
    pairs = []
    for family in families:
        values = np.concatenate([c if isinstance(c, np.ndarray) else np.array(c, object) for c in family])
        filled = np.flatnonzero(values.astype(bool))
        keys = digests(values[filled]) if values.dtype == object else values[filled]
        # Most rows share nothing, and a graph of only the repeats stays small enough for the processor's cache.
        order = np.argsort(keys)
        repeats = np.flatnonzero(np.diff(keys[order]) == 0)
        pairs.append(filled[order[np.stack([repeats, repeats + 1])]] % count)
    tied, edges = np.unique(np.hstack(pairs), return_inverse=True)
    graph = coo_array((np.ones(edges.size // 2, bool), tuple(edges.reshape(2, -1))), shape=(len(tied), len(tied)))
    components = connected_components(graph, directed=False)[1]
    leaders = np.arange(count)
    leaders[tied] = tied[np.unique(components, return_index=True)[1][components]]
    return leaders


def stratify(posts: Posts, shares: Sequence[float]) -> np.ndarray:
    """Each row's part, by iterative stratification (Sechidis et al., 2011) within each language.

    What is dealt out is a cluster: the rows tied by a group or an identical text. The iterative-stratification
    package can't weigh clusters by their size, and takes a Python step for each row.
    """
    keys = text_keys(posts.texts)
    ties = linked([keys], *([] if posts.groups is None else [[posts.groups]]))
    _, cluster, sizes = np.unique(ties, return_inverse=True, return_counts=True)
    if len(sizes) < len(shares):
        raise UserError(
            f"The {len(posts)} labelled rows can't be split into {len(shares)} parts: with identical texts and groups "
            f"kept together, they form only {len(sizes)}. Add rows, or choose a finer --group_column."
        )
    langs = encode(posts.langs)[1]
    # Only rows with company need the slow sort that makes a cluster's leader independent of their order.
    by_cluster = np.argsort(cluster, kind="stable")
    tied = np.repeat(sizes > 1, sizes)
    rows = by_cluster[tied]
    by_cluster[tied] = rows[np.lexsort((langs[rows], keys[rows], cluster[rows]))]
    starts = np.cumsum(sizes) - sizes
    leaders = by_cluster[starts]
    # The last column counts rows, so that those without a positive label are dealt out too.
    marks = np.column_stack([posts.gold == 1, np.ones(len(posts), bool)])
    counts = np.add.reduceat(marks[by_cluster], starts, dtype=np.int32)
    # Hashes are the shuffle. Empty texts all hash alike, so their ids stand in.
    shuffle = keys[leaders]
    shuffle[shuffle == 0] = digests(posts.ids[leaders[shuffle == 0]])
    order = np.argsort(shuffle)

    parts = np.full(len(sizes), -1)
    # What each part is still owed of each label. Rounding in one language is made up for in the next.
    owed = np.zeros((len(shares), counts.shape[1]))
    # A cluster that would swamp a part goes where there is most room, before the fine work.
    bulky = order[sizes[order] > max(1, min(shares) * len(posts) / 2)]
    room = np.array(shares) * len(posts)
    for one in bulky[np.argsort(-sizes[bulky], kind="stable")]:
        parts[one] = room.argmax()
        room[parts[one]] -= sizes[one]
        owed += np.outer(shares, counts[one])
        owed[parts[one]] -= counts[one]
    order = order[parts[order] < 0]
    for members in _by_code(order, langs[leaders[order]]):
        owed += np.outer(shares, counts[members].sum(axis=0))
        parts[members] = _deal(counts[members], owed)

    for empty in np.setdiff1d(np.arange(len(shares)), parts):
        donors = np.flatnonzero(parts == np.bincount(parts).argmax())
        parts[donors[np.lexsort((shuffle[donors], sizes[donors]))[0]]] = empty
    return parts[cluster]


def _deal(counts: np.ndarray, owed: np.ndarray) -> np.ndarray:
    """Deal clusters out label by label, the rarest first, in proportion to what each part is owed of that label."""
    parts = np.full(len(counts), -1)
    left = counts.sum(axis=0)
    while left.any():
        label = np.where(left > 0, left, np.inf).argmin()
        chosen = np.flatnonzero((parts < 0) & (counts[:, label] > 0))
        weights = counts[chosen, label]
        bounds = np.cumsum(owed[:, label].clip(1e-9))
        parts[chosen] = np.searchsorted(bounds / bounds[-1], (np.cumsum(weights) - weights / 2) / weights.sum())
        for part in np.unique(parts[chosen]):
            dealt = counts[chosen[parts[chosen] == part]].sum(axis=0)
            owed[part] -= dealt
            left -= dealt
    return parts


def _by_code(items: np.ndarray, codes: np.ndarray) -> Iterator[np.ndarray]:
    """The items that share each code, in their order."""
    order = np.argsort(codes, kind="stable")
    return iter(np.split(items[order], np.flatnonzero(np.diff(codes[order])) + 1))


def assign_folds(posts: Posts, k: int) -> np.ndarray:
    """Folds stratified on these posts' labels. For folds that all POLAR tasks share, call `Corpus.folds`."""
    return stratify(posts, [1 / k] * k)


def sample(posts: Posts, limit: int | None) -> Posts:
    """At most `limit` rows, in their order: one of each language, then all languages in proportion.

    Labels play no part, so every task gets the same rows, and a smaller sample lies within a larger one.
    """
    if limit is None or limit >= len(posts):
        return posts
    shuffle = digests(posts.ids)
    order = np.argsort(shuffle, kind="stable")
    turn = np.empty(len(posts))
    for rows in _by_code(order, encode(posts.langs)[1][order]):
        turn[rows] = np.arange(len(rows)) / len(rows)
    return posts.take(np.sort(np.lexsort((shuffle, turn))[:limit]))
