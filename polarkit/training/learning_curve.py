"""Whether more labels would help, judged by how much was gained from the second half of those that there are."""

from typing import Any

import numpy as np

from polarkit.data.copies import text_keys
from polarkit.data.posts import Posts
from polarkit.data.probabilities import Probabilities
from polarkit.evaluation.metrics import bootstrap_scores, headline, mean_of_known, score_split
from polarkit.tasks import Task

ROUNDS = 400
# These held-out rows, with this many on each side of every label, measure a gain well enough to need no further fold.
ENOUGH_ROWS, ENOUGH_EXAMPLES = 10_000, 1000
# A gain from doubling the labels that would not repay the labelling.
SMALL_GAIN = 0.01
# Below this many rows, a curve that looks flat is nearly always a noisy one.
FEW_ROWS = 1000
# Below this many, its figures would only mislead.
MIN_ROWS_TO_SHOW = 50


def half_of(posts: Posts) -> Posts:
    """The same half in any order of the rows."""
    return posts.take(np.sort(np.argsort(text_keys(posts.texts), kind="stable")[: (len(posts) + 1) // 2]))


def is_enough_for_curve(gold: np.ndarray) -> bool:
    rarer = np.minimum((gold == 1).sum(axis=0), (gold == 0).sum(axis=0))
    return len(gold) >= ENOUGH_ROWS and bool(rarer.min() >= ENOUGH_EXAMPLES)


def measure_gain(task: Task, posts: Posts, with_half: np.ndarray, with_all: np.ndarray) -> dict[str, Any]:
    """From out-of-fold scores for `posts`, by models that learnt from half of their rows, and from all."""
    half, whole = (Probabilities.of(posts, task.labels, prob) for prob in (with_half, with_all))
    before, after = (headline(score_split(task, split)) for split in (half, whole))
    resampled = bootstrap_scores(task, whole, [task.decide(with_half), task.decide(with_all)], ROUNDS, seed=0)
    gains = mean_of_known(resampled[1] - resampled[0], axis=-1)
    if np.isnan(gains).all():
        return {}
    interval = np.nanquantile(gains, [0.025, 0.975]).tolist()
    return {"rows": len(posts), "score_with_half": before, "score": after, "gain_interval": interval}


def advice(name: str, curve: dict[str, Any]) -> str:
    """`curve` is what `measure_gain` gave for the member of that name."""
    low, high = curve["gain_interval"]
    gain = curve["score"] - curve["score_with_half"]
    if curve["rows"] < MIN_ROWS_TO_SHOW:
        return "More labels are very likely to help: these are too few even to measure that."
    if high < SMALL_GAIN and (curve["rows"] >= FEW_ROWS or curve["score"] > 0.95):
        verdict = "More labels like these are unlikely to help much."
    elif low > 0 and gain >= SMALL_GAIN:
        verdict = "More labels are likely to help, and each doubling usually gains a little less than the last."
    elif curve["rows"] < FEW_ROWS:
        verdict = "More labels are likely to help: these rows are too few to show it, but at this size they usually do."
    else:
        verdict = "More labels may help a little."
    change = f"{gain:+.3f} [{low:+.3f}, {high:+.3f}]"
    return f"{verdict} The second half of the labels changed the score of {name} by {change}."
