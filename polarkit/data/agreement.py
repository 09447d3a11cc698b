"""How far annotators agree beyond chance."""

import numpy as np


def krippendorff_alpha(counts: np.ndarray) -> float:
    """For nominal values, from each post's votes for each value, shaped (posts, values). NaN if all votes are alike.

    1 is perfect agreement and 0 is chance. A post with one vote says nothing, and is left out.
    """
    counts = counts[counts.sum(axis=1) > 1.5].astype(np.float64)
    votes, by_value = counts.sum(axis=1), counts.sum(axis=0)
    observed = ((votes**2 - (counts**2).sum(axis=1)) / (votes - 1)).sum()
    expected = (votes.sum() ** 2 - (by_value**2).sum()) / (votes.sum() - 1)
    return float(1 - observed / expected) if expected > 1e-9 else np.nan
