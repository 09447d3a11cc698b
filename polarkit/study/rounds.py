"""From the chances in one or more files to weights. A file may hold one round of sampling, several, or part of one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Part(NamedTuple):
    """Some rows of a sample, in their order."""

    # NaN in a plain random sample.
    chance: np.ndarray
    # Of the posts' ids.
    hashes: np.ndarray


class Weighted(NamedTuple):
    """A weight for each row of all the parts."""

    weights: np.ndarray
    rounds: int
    # Whether the chances do not add up to whole rounds.
    is_partial: bool


def weigh(files: Sequence[Part], posts: int) -> Weighted:
    """A whole round is a sample of all posts, and counts by its number of rows.

    Where any piece is no whole round, the pieces may be one round that was shared among labellers, or sorted. Their
    chances are then taken as they stand, which is right in any case, but makes a small round count as much as a large.
    """
    chance = np.concatenate([file.chance for file in files])
    weights, drawn = np.ones(len(chance)), ~np.isnan(chance)
    # A sample comes in the order of its hashes, so a fall begins another.
    pieces = [
        piece
        for file in files
        if not np.isnan(file.chance).any()
        for piece in np.split(file.chance, np.flatnonzero(file.hashes[1:] < file.hashes[:-1]) + 1)
    ]
    if not pieces:
        return Weighted(weights, 1, False)
    if not all(_whole_rounds(piece, posts) == 1 for piece in pieces):
        pieces = [chance[drawn]]
    weights[drawn] = np.concatenate([(1 / piece) / np.mean(1 / piece) for piece in pieces])
    rounds = [_whole_rounds(piece, posts) for piece in pieces]
    return Weighted(weights, max(sum(rounds), 1) + (not drawn.all()), not all(rounds))


def _whole_rounds(chance: np.ndarray, posts: int) -> int:
    """How many times over these rows stand for all posts, or 0 if that is no whole number, give or take chance."""
    parts = 1 / chance / posts
    times = round(parts.sum())
    return times if abs(parts.sum() - times) < 0.02 + min(3 * parts.std() * len(parts) ** 0.5, 0.3) else 0
