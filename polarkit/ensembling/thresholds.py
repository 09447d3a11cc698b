"""The threshold of each label, from which it is flagged. It is stored as {"pooled": x, "by_language": {lang: x}}."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.ensembling.calibration import enough, fit_scaling, scale
from polarkit.ensembling.fit_data import FitData, Languages
from polarkit.ensembling.multilevel import logit
from polarkit.evaluation.metrics import Counts, overall_score
from polarkit.evaluation.thresholds import (
    best_expected_threshold,
    counts_by_threshold,
    is_starved,
    threshold_that_flags,
)
from polarkit.tasks import Task

Thresholds = dict[str, Any]
HALF: Thresholds = {"pooled": 0.5, "by_language": {}}
# A language with fewer rows says too little about how its probabilities are spread.
MIN_ROWS = 20
# With fewer labelled rows than this, a threshold makes only that share of its move away from the raw 0.5.
FULL_TRUST_ROWS = 200
# For a minimum precision or recall, a cell with this many positives trusts them and the calibration equally.
EVEN_TRUST = 10
# The fewest positives whose count alone shows that a label is flagged too rarely.
MIN_TO_COUNT = 3
# No probability reaches this.
NEVER = 1.01
GRID = np.arange(1, 100) / 100


@dataclass(frozen=True)
class OperatingPoint:
    """The least precision and recall that a user will accept."""

    precision: float | None = None
    recall: float | None = None

    def __bool__(self) -> bool:
        return bool(self.precision or self.recall)


def threshold_matrix(task: Task, thresholds: dict[str, Thresholds], languages: Languages) -> np.ndarray:
    cutoffs = [thresholds.get(label, HALF) for label in task.labels]
    return np.stack([languages.spread(threshold["by_language"], threshold["pooled"]) for threshold in cutoffs], axis=1)


def decide(task: Task, thresholds: dict[str, Thresholds], prob: np.ndarray, languages: Languages) -> np.ndarray:
    if task.label_type == "exclusive":
        return task.decide(prob) & ~np.isnan(prob)
    return prob >= threshold_matrix(task, thresholds, languages)


def fit_thresholds(
    task: Task,
    way: str,
    prob: np.ndarray,
    rows: FitData,
    halves: np.ndarray,
    operating_point: OperatingPoint,
    on_gold: bool,
) -> dict[str, Thresholds]:
    """Thresholds for `prob`, which belongs to `rows`, by one of the ways of --thresholds.

    `halves` is what calibration has made of a raw 0.5, for `rows.languages.each()`. `on_gold` says that `prob` is
    the chance of a gold 1, and not a raw score or a share of annotators.
    """
    thresholds: dict[str, Thresholds] = {}
    for subtask in task.subtasks if task.label_type != "exclusive" else ():
        for label, column in zip(subtask.labels, task.columns(subtask.labels), strict=True):
            has_prob = ~np.isnan(prob[:, column])
            scores, truth, languages = (
                prob[has_prob, column],
                rows.gold[has_prob, column],
                rows.languages.take(has_prob),
            )
            if not len(truth):
                continue
            if (operating_point or way != "global") and not enough(truth):
                if (threshold := _on_few_examples(way, scores, truth, languages, operating_point)) != HALF["pooled"]:
                    thresholds[label] = {"pooled": threshold, "by_language": {}}
                continue
            known = ~np.isnan(truth)
            labelled = scores[known], truth[known], languages.take(known)
            chance = scores
            if not on_gold and (way == "calibrated" or operating_point):
                chance = scale(fit_scaling(*labelled), scores, languages)
            tuned = _tuned(subtask, *labelled) if way == "per-label" else None
            trust = min(1, int(known.sum()) / FULL_TRUST_ROWS)
            half = dict(zip(languages.each().names, halves[:, column].tolist(), strict=True))
            cutoffs = {}
            for name, block in [(UNKNOWN_LANGUAGE, slice(None)), *languages.named_blocks()]:
                if len(scores[block]) < MIN_ROWS and way != "global":
                    continue
                threshold = tuned or half[name]
                if way == "calibrated":
                    threshold += trust * (
                        best_expected_threshold(subtask, scores[block], chance[block], on_gold) - threshold
                    )
                cutoffs[name] = (
                    _within(operating_point, threshold, scores[block], chance[block], truth[block])
                    if operating_point
                    else threshold
                )
            pooled = cutoffs[UNKNOWN_LANGUAGE]
            thresholds[label] = {
                "pooled": pooled,
                "by_language": {k: threshold for k, threshold in cutoffs.items() if threshold != pooled},
            }
    return thresholds


def _on_few_examples(
    way: str, scores: np.ndarray, truth: np.ndarray, languages: Languages, operating_point: OperatingPoint
) -> float:
    """A handful of positives can't place a threshold, but they do say about how many rows to flag."""
    threshold, known = HALF["pooled"], ~np.isnan(truth)
    positives = int((truth >= 0.5).sum())
    # Where only one or two should be flagged, none often is by chance. Then even the highest must be far below.
    telling = positives >= MIN_TO_COUNT or logit(scores).max() < -logit(scores).std()
    if way == "calibrated" and telling and is_starved(int((scores[known] >= threshold).sum()), positives):
        threshold = threshold_that_flags(scores[known], positives, otherwise=threshold)
    if operating_point and known.any():
        chance = scale(fit_scaling(scores[known], truth[known], languages.take(known)), scores, languages)
        threshold = _within(operating_point, threshold, scores, chance, truth)
    return threshold


def _tuned(subtask: Task, scores: np.ndarray, truth: np.ndarray, languages: Languages) -> float:
    """The one threshold for all languages with the best official score on gold. Of equals, the nearest to 0.5."""
    grid = GRID[np.argsort(abs(GRID - 0.5), kind="stable")]
    each = [counts_by_threshold(scores[block], truth[block], grid)[1] for _, block in languages.blocks()]
    return float(grid[overall_score(subtask, Counts(*np.stack(each, axis=1))).argmax()])


def _within(
    operating_point: OperatingPoint, threshold: float, scores: np.ndarray, chance: np.ndarray, truth: np.ndarray
) -> float:
    """Move a threshold no further than the operating point demands. Where both can't be met, precision wins."""
    weight = np.nansum(truth) / (np.nansum(truth) + EVEN_TRUST)
    cutoffs, counts = counts_by_threshold(
        scores, np.where(np.isnan(truth), chance, weight * truth + (1 - weight) * chance)
    )
    if operating_point.recall:
        threshold = min(threshold, cutoffs[counts.recall[:, 0] >= operating_point.recall].max(initial=0))
    if operating_point.precision:
        precise = counts.precision[:, 0] >= operating_point.precision
        if not precise[counts.predicted[:, 0] == (scores >= threshold).sum()].any():
            threshold = cutoffs[precise & (cutoffs > threshold)].min(initial=NEVER)
    return float(threshold)
