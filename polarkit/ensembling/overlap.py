"""Whether a stored run trained on some labelled rows. It holds no text, so its ids and labels have to tell."""

import numpy as np

from polarkit.data.posts import Posts
from polarkit.data.probabilities import Probabilities, in_label_order
from polarkit.ensembling.members import Member

# Two files may both number their rows. Labels that agree on this many positives and negatives are no coincidence.
MIN_EXAMPLES = 4
# A few labels may have been corrected since.
AGREEMENT = 0.9


def has_trained_on(member: Member, posts: Posts, labels: tuple[str, ...]) -> bool:
    found = {name: _found(split, posts, labels) for name, split in member.splits.items() if name != "test"}
    if found.get("train") or (found.get("validation") and member.is_cross_validated):
        return True
    # Rows that hold the member's validation split among many others are the file that it was split off from.
    return 0 < 2 * found.get("validation", 0) < len(posts)


def _found(split: Probabilities, posts: Posts, labels: tuple[str, ...]) -> int:
    """How many of the split's rows are among the posts."""
    row_of = {row_id: row for row, row_id in enumerate(posts.ids)}
    rows = np.array([row_of.get(row_id, -1) for row_id in split.ids], int)
    theirs, ours = in_label_order(split.gold, split.labels, labels)[rows >= 0], posts.gold[rows[rows >= 0]]
    for value in (0, 1):
        same = ours[(theirs == value) & ~np.isnan(ours)] == value
        if len(same) < MIN_EXAMPLES or same.mean() < AGREEMENT:
            return 0
    return len(ours)
