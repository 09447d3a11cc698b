"""One label's share in each group, with a 95% interval that holds however wrong the model is.

This is prediction-powered inference. The share is the mean prediction over all of a group's posts, plus the weighted
mean of `answer - prediction` over those that were labelled. The predictions are first recalibrated on the answers, so
a useless model gets no say and an inverted one is turned round.

The interval is a score interval, as Wilson's is. It holds every share that lies within 1.96 standard errors of the
estimate, where the standard error is the one that would apply if that share were the truth.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

Z = 1.959964
# Logits are rounded to these levels, so that the work does not grow with the posts.
STEP, REACH = 0.25, 7.0
LEVELS = np.arange(-REACH, REACH + STEP, STEP)
# Standard deviations of the recalibration's prior, which keep a fit on a handful of answers finite.
SLOPE_SPREAD, LEVEL_SPREAD = 0.7, 4.0
# How fast the model is distrusted about where the posts that a sample missed would lie. See `_bound`.
DISTRUST = 0.4
# A model is taken to be inverted if its opposite fits the answers better by this log-likelihood for each.
INVERTED = 2.0
# Each end of an interval is moved out by this many posts.
SLACK_POSTS = 1.5
NEWTON_STEPS, BISECTIONS, FURTHEST_SHIFT = 15, 24, 24.0


class Estimate(NamedTuple):
    """A value for each group. One without answers has the model's mean, and NaN for its bounds."""

    share: np.ndarray
    low: np.ndarray
    high: np.ndarray
    labelled: np.ndarray
    # How far the answers bear the model's logits out: 1 if they are calibrated, and 0 if they say nothing.
    slope: np.ndarray


@dataclass(frozen=True)
class Labelled:
    """The posts that have an answer for one label, each once."""

    # Their places among all posts.
    rows: np.ndarray
    # From 0 to 1.
    answers: np.ndarray
    # How many posts each stands for, up to a common factor.
    weights: np.ndarray


@dataclass(frozen=True)
class Sums:
    """All that the estimate needs, shaped (groups, levels). Weights sum to 1 in each group, and so do `posts`."""

    posts: np.ndarray
    weight: np.ndarray
    positive: np.ndarray
    # The squared weights, less what labelling a large part of a group saves. Then the same times each answer, times
    # its square, and times the weight again.
    squares: np.ndarray
    squares_positive: np.ndarray
    squares_positive_squared: np.ndarray
    cubes: np.ndarray
    # How many equally weighted answers would say as much, shaped (groups, 1).
    worth: np.ndarray


@dataclass(frozen=True)
class Curve:
    """For each group, shaped (groups, 1), the recalibrated logit `level + slope * (logit - centre)`."""

    level: np.ndarray
    slope: np.ndarray
    # Where the answers pin the curve down best, so that an error in its slope turns it about this point.
    centre: np.ndarray
    slope_error: np.ndarray

    def at(self, shift: np.ndarray | float = 0.0, flattening: np.ndarray | float = 1.0) -> np.ndarray:
        return expit(self.level + shift + self.slope / flattening * (LEVELS - self.centre))


def wilson(share: np.ndarray, rows: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """The interval of a share among equally weighted random rows, with no model to help."""
    pull = Z**2 / rows
    margin = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return (share + pull / 2 - margin) / (1 + pull), (share + pull / 2 + margin) / (1 + pull)


def levels_of(prob: np.ndarray) -> np.ndarray:
    return np.rint((logit(prob).clip(-REACH, REACH) + REACH) / STEP).astype(np.int32)


def estimate(
    prob: np.ndarray, levels: np.ndarray, groups: np.ndarray, labelled: Labelled, usual_slope: float = 1.0
) -> Estimate:
    """`prob`, `levels_of(prob)` and `groups` cover all posts. Groups are numbered from 0, and none is empty."""
    sizes = np.bincount(groups)
    posts = np.bincount(groups * len(LEVELS) + levels, minlength=len(sizes) * len(LEVELS)).reshape(len(sizes), -1)
    counts = np.bincount(groups[labelled.rows], minlength=len(sizes))
    share, low, high, slope = np.full((4, len(sizes)), np.nan)
    share[:] = np.bincount(groups, prob) / sizes
    if len(labelled.rows):
        checked, own = np.unique(groups[labelled.rows], return_inverse=True)
        found = from_counts(posts[checked], own, levels[labelled.rows], labelled.answers, labelled.weights, usual_slope)
        share[checked], low[checked], high[checked], slope[checked] = found
    return Estimate(share, low, high, counts, slope)


def from_counts(
    posts: np.ndarray,
    groups: np.ndarray,
    levels: np.ndarray,
    answers: np.ndarray,
    weights: np.ndarray,
    usual_slope: float = 1.0,
) -> tuple[np.ndarray, ...]:
    """The share, its bounds and the slope. `posts` counts each group's posts at each level. The rest is by answer."""
    sizes, counts, positives = posts.sum(axis=1), np.bincount(groups), np.bincount(groups, answers)
    weights = weights / np.bincount(groups, weights)[groups]
    squares = weights * np.maximum(weights - 1 / sizes[groups], 0)

    def by_level(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups * len(LEVELS) + levels, values, posts.size).reshape(posts.shape)

    parts = (weights, weights * answers, squares, squares * answers, squares * answers**2, squares * weights)
    worth = 1 / np.bincount(groups, weights**2)[:, None]
    sums = Sums(posts / sizes[:, None], *map(by_level, parts), worth=worth)  # type: ignore[misc]
    curve = _recalibrate(sums, usual_slope)
    fitted = curve.at()
    correction = _total(sums.positive - sums.weight * fitted)
    share = (_total(sums.posts * fitted) + correction).clip(0, 1)

    # Where the answers scatter more than the curve implies, their own scatter counts.
    expected = fitted + correction
    scatter = _total(sums.squares_positive_squared - 2 * sums.squares_positive * expected + sums.squares * expected**2)
    scatter *= (counts / np.maximum(counts - 1, 1))[:, None]
    excess = np.maximum(scatter - _total(sums.squares * fitted * (1 - fitted)), 0)
    low, high = (_bound(sums, curve, share, excess, side) for side in (-1, 1))

    # The labelled posts themselves are certain, so a group that was labelled whole has its exact share.
    least, most = positives / sizes, 1 - (counts - positives) / sizes
    # A count moves in whole posts. That matters where most of a group's likely positives were labelled.
    slack = SLACK_POSTS / sizes[:, None]
    values = (share, np.minimum(low, share) - slack, np.maximum(high, share) + slack)
    return *(value[:, 0].clip(least, most) for value in values), curve.slope[:, 0]


def _total(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=1, keepdims=True)


def _recalibrate(sums: Sums, usual_slope: float) -> Curve:
    """Weighted logistic regression of the answers on the logits, by Newton's method in all groups at once."""
    # One made-up answer that ignores the model keeps a sample without errors from passing for a faultless model.
    weight = sums.weight * (sums.worth + 1)
    positive = sums.positive * sums.worth + sums.weight * _total(sums.positive)
    middle = _total(sums.weight * LEVELS)
    logits = LEVELS - middle
    # A rare label gives too few positives to turn an inverted model round, but its level gives it away.
    is_inverted = usual_slope * _total((sums.weight - 2 * sums.positive) * LEVELS) > INVERTED
    usual = np.where(is_inverted, -usual_slope, usual_slope)
    level, slope = np.zeros((2, *middle.shape))
    for _ in range(NEWTON_STEPS):
        fitted = expit(level + slope * logits)
        residual, bend = positive - weight * fitted, weight * fitted * (1 - fitted)
        level_bend = _total(bend) + LEVEL_SPREAD**-2
        centre = _total(bend * logits) / level_bend
        slope_bend = _total(bend * logits**2) - centre**2 * level_bend + SLOPE_SPREAD**-2
        by_level = _total(residual) - (level - usual * middle) / LEVEL_SPREAD**2
        by_slope = _total(residual * logits) - (slope - usual) / SLOPE_SPREAD**2
        turn = (by_slope - centre * by_level) / slope_bend
        rise = by_level / level_bend - centre * turn
        # Far from the best fit, a full step overshoots.
        damping = np.maximum(np.maximum(2 * np.abs(turn), np.abs(rise) / 2), 1)
        level, slope = level + rise / damping, slope + turn / damping
    return Curve(level + slope * centre, slope, middle + centre, slope_bend**-0.5)


def _bound(sums: Sums, curve: Curve, share: np.ndarray, excess: np.ndarray, side: int) -> np.ndarray:
    """Shift the curve up or down, as `side` says, until the estimate would be too unlikely under it.

    What a sample misses is likeliest to lie where the model does not expect it, since those posts are drawn least. So
    the curve also flattens as it moves, by as much as its slope is in doubt.
    """
    # The curve's two numbers were fitted on these answers, which hides some variance where the curve is unsure.
    fitted = curve.at()
    inflation = 1 + 2 * 4 * _total(sums.weight * fitted * (1 - fitted)) / np.maximum(sums.worth, 30)
    inside, outside = np.full(share.shape, -side * FURTHEST_SHIFT), np.full(share.shape, side * FURTHEST_SHIFT)
    for _ in range(BISECTIONS):
        shift = (inside + outside) / 2
        prob = curve.at(shift, 1 + DISTRUST * curve.slope_error * np.maximum(side * shift, 0))
        supposed, spread = _total(sums.posts * prob), prob * (1 - prob)
        variance = inflation * _total(sums.squares * spread) + excess + 1e-18
        # A count of rare answers has a long tail on one side. Without this, one lucky find would rule out the truth.
        skew = np.maximum(-side * _total(sums.cubes * spread * (1 - 2 * prob)) / variance, 0) / 3
        holds = side * (supposed - share) <= Z * np.sqrt(variance) + skew
        inside, outside = np.where(holds, shift, inside), np.where(holds, outside, shift)
    return supposed
