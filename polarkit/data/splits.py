"""Splits, folds and samples. They follow from the rows' contents alone: not from their order, a model or a seed."""

from collections.abc import Iterator, Sequence

import numpy as np

from polarkit.data.copies import copy_groups, linked, text_keys
from polarkit.data.ids import digests
from polarkit.data.posts import Posts, language_codes
from polarkit.errors import UserError


def stratify(posts: Posts, shares: Sequence[float]) -> np.ndarray:
    """Each row's part, by iterative stratification (Sechidis et al., 2011) within each language.

    What is dealt out is a cluster: the rows tied by a group or as copies. The iterative-stratification
    package can't weigh clusters by their size, and takes a Python step for each row.
    """
    keys = text_keys(posts.texts)
    copies = copy_groups([posts])[0] if posts.copies is None else posts.copies
    ties = linked([copies], *([] if posts.groups is None else [[posts.groups]]))
    _, cluster, sizes = np.unique(ties, return_inverse=True, return_counts=True)
    if len(sizes) < len(shares):
        raise UserError(
            f"The {len(posts)} labelled rows can't be split into {len(shares)} parts: with copies and groups "
            f"kept together, they form only {len(sizes)}. Add rows, or choose a finer --group_column."
        )
    langs = language_codes(posts.langs)[1]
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
    """Folds stratified on these posts' labels. For folds that related tasks share, call `Corpus.folds`."""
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
    for rows in _by_code(order, language_codes(posts.langs)[1][order]):
        turn[rows] = np.arange(len(rows)) / len(rows)
    return posts.take(np.sort(np.lexsort((shuffle, turn))[:limit]))
