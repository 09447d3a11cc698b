"""Where to cut each label. A label's cuts are {"pooled": x, "by_language": {lang: x}}, or else 0.5."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from polarkit.combining.calibration import enough, fit_scaling, scale
from polarkit.combining.logistic import logit
from polarkit.combining.rows import Languages, Rows
from polarkit.cuts import counts_by_cut, cut_that_flags, expected_best, is_starved
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.metrics import Counts, overall_score
from polarkit.tasks import Task

Cuts = dict[str, Any]
HALF: Cuts = {"pooled": 0.5, "by_language": {}}
# A language with fewer rows says too little about how its probabilities are spread.
MIN_ROWS = 20
# With fewer labelled rows than this, a cut makes only that share of its move away from the raw 0.5.
FULL_TRUST_ROWS = 200
# For a floor on precision or recall, a cell with this many positives trusts them and the calibration equally.
EVEN_TRUST = 10
# The fewest positives whose count alone shows that a label is flagged too rarely.
MIN_TO_COUNT = 3
# No probability reaches this.
NEVER = 1.01
GRID = np.arange(1, 100) / 100


@dataclass(frozen=True)
class Floors:
    """An analyst's operating point."""

    precision: float | None = None
    recall: float | None = None

    def __bool__(self) -> bool:
        return bool(self.precision or self.recall)


def threshold_matrix(task: Task, thresholds: dict[str, Cuts], languages: Languages) -> np.ndarray:
    cuts = [thresholds.get(label, HALF) for label in task.labels]
    return np.stack([languages.spread(cut["by_language"], cut["pooled"]) for cut in cuts], axis=1)


def decide(task: Task, thresholds: dict[str, Cuts], prob: np.ndarray, languages: Languages) -> np.ndarray:
    if task.kind == "exclusive":
        return task.decide(prob) & ~np.isnan(prob)
    return prob >= threshold_matrix(task, thresholds, languages)


def fit_thresholds(
    task: Task, way: str, prob: np.ndarray, rows: Rows, halves: np.ndarray, floors: Floors, on_gold: bool
) -> dict[str, Cuts]:
    """Cuts for `prob`, which belongs to `rows`, by one of the ways of --thresholds.

    `halves` is what calibration has made of a raw 0.5, for `rows.languages.each()`. `on_gold` says that `prob` is
    the chance of a gold 1, and not a raw score or a share of annotators.
    """
    thresholds: dict[str, Cuts] = {}
    for part in task.parts if task.kind != "exclusive" else ():
        for label, column in zip(part.labels, task.columns(part.labels), strict=True):
            spoken = ~np.isnan(prob[:, column])
            scores, truth, languages = prob[spoken, column], rows.gold[spoken, column], rows.languages.take(spoken)
            if not len(truth):
                continue
            if (floors or way != "global") and not enough(truth):
                if (cut := _on_few_examples(way, scores, truth, languages, floors)) != HALF["pooled"]:
                    thresholds[label] = {"pooled": cut, "by_language": {}}
                continue
            known = ~np.isnan(truth)
            labelled = scores[known], truth[known], languages.take(known)
            chance = scores
            if not on_gold and (way == "calibrated" or floors):
                chance = scale(fit_scaling(*labelled), scores, languages)
            tuned = _tuned(part, *labelled) if way == "per-label" else None
            trust = min(1, int(known.sum()) / FULL_TRUST_ROWS)
            half = dict(zip(languages.each().names, halves[:, column].tolist(), strict=True))
            cuts = {}
            for name, block in [(UNKNOWN_LANGUAGE, slice(None)), *languages.named_blocks()]:
                if len(scores[block]) < MIN_ROWS and way != "global":
                    continue
                cut = tuned or half[name]
                if way == "calibrated":
                    cut += trust * (expected_best(part, scores[block], chance[block], on_gold) - cut)
                cuts[name] = _within(floors, cut, scores[block], chance[block], truth[block]) if floors else cut
            pooled = cuts[UNKNOWN_LANGUAGE]
            thresholds[label] = {"pooled": pooled, "by_language": {k: cut for k, cut in cuts.items() if cut != pooled}}
    return thresholds


def _on_few_examples(way: str, scores: np.ndarray, truth: np.ndarray, languages: Languages, floors: Floors) -> float:
    """A handful of positives can't place a cut, but they do say about how many rows to flag."""
    cut, known = HALF["pooled"], ~np.isnan(truth)
    positives = (truth >= 0.5).sum()
    # Where only one or two should be flagged, none often is by chance. Then even the highest must be far below.
    telling = positives >= MIN_TO_COUNT or logit(scores).max() < -logit(scores).std()
    if way == "calibrated" and telling and is_starved((scores[known] >= cut).sum(), positives):
        cut = cut_that_flags(scores[known], positives, otherwise=cut)
    if floors and known.any():
        chance = scale(fit_scaling(scores[known], truth[known], languages.take(known)), scores, languages)
        cut = _within(floors, cut, scores, chance, truth)
    return cut


def _tuned(part: Task, scores: np.ndarray, truth: np.ndarray, languages: Languages) -> float:
    """The one cut for all languages with the best official score on gold. Of equals, the nearest to 0.5."""
    grid = GRID[np.argsort(abs(GRID - 0.5), kind="stable")]
    each = [counts_by_cut(scores[block], truth[block], grid)[1] for _, block in languages.blocks()]
    return float(grid[overall_score(part, Counts(*np.stack(each, axis=1))).argmax()])


def _within(floors: Floors, cut: float, scores: np.ndarray, chance: np.ndarray, truth: np.ndarray) -> float:
    """Move a cut no further than the floors demand. Where both can't be met, precision wins."""
    weight = np.nansum(truth) / (np.nansum(truth) + EVEN_TRUST)
    cuts, counts = counts_by_cut(scores, np.where(np.isnan(truth), chance, weight * truth + (1 - weight) * chance))
    if floors.recall:
        cut = min(cut, cuts[counts.recall[:, 0] >= floors.recall].max(initial=0))
    if floors.precision:
        precise = counts.precision[:, 0] >= floors.precision
        if not precise[counts.predicted[:, 0] == (scores >= cut).sum()].any():
            cut = cuts[precise & (cuts > cut)].min(initial=NEVER)
    return float(cut)
