"""Where to cut each label. A label's cuts are {"pooled": x, "by_language": {lang: x}}, and a label without any has 0.5."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from polarkit.combining.calibration import Calibration, enough, fit_scaling, scale
from polarkit.combining.rows import Languages
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.metrics import Counts, overall_score
from polarkit.tasks import Task

Cuts = dict[str, Any]
HALF: Cuts = {"pooled": 0.5, "by_language": {}}
# A language with fewer rows says too little about how its probabilities are spread.
MIN_ROWS = 20
# For a floor on precision or recall, a cell with this many positives trusts them and the calibration equally.
EVEN_TRUST = 10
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
    task: Task, way: str, prob: np.ndarray, gold: np.ndarray, languages: Languages, floors: Floors, on_gold: bool
) -> dict[str, Cuts]:
    """`on_gold` says that `prob` is already the chance of a gold 1, and not a raw score or a share of annotators."""
    thresholds: dict[str, Cuts] = {}
    if task.kind == "exclusive" or (way == "global" and not floors):
        return thresholds
    for part in task.parts:
        for label, column in zip(part.labels, task.columns(part.labels), strict=True):
            rows = ~np.isnan(prob[:, column])
            scores, truth, spoken = prob[rows, column], gold[rows, column], languages.take(rows)
            if not enough(truth):
                continue
            chance, known = scores, ~np.isnan(truth)
            if not on_gold and (way == "calibrated" or floors):
                chance = scale(fit_scaling(scores[known], truth[known], spoken.take(known)), scores, spoken)
            fixed = 0.5 if way == "global" else None
            if way == "per-label":
                fixed = _tuned(part, scores[known], truth[known], spoken.take(known))
            blocks = [block for block in spoken.named_blocks() if block[1].stop - block[1].start >= MIN_ROWS]
            cuts = []
            for block in [slice(None), *(block for _, block in blocks)]:
                cut = fixed or _expected_best(part, scores[block], chance[block], on_gold)
                cuts.append(_within(floors, cut, scores[block], chance[block], truth[block]) if floors else cut)
            by_language = {name: cut for (name, _), cut in zip(blocks, cuts[1:], strict=True) if cut != cuts[0]}
            thresholds[label] = {"pooled": cuts[0], "by_language": by_language}
    return thresholds


def calibrated_halves(task: Task, calibration: Calibration) -> dict[str, Cuts]:
    """Where a calibration puts 0.5, so that a majority of votes still decides after it."""
    thresholds = {}
    for label, scaling in calibration.items() if task.kind != "exclusive" else ():
        names = list(scaling["by_language"])
        languages = Languages([*names, UNKNOWN_LANGUAGE], np.arange(len(names) + 1))
        *cuts, pooled = scale(scaling, np.full(len(names) + 1, 0.5), languages).tolist()
        thresholds[label] = {"pooled": pooled, "by_language": dict(zip(names, cuts, strict=True))}
    return thresholds


def _counts(scores: np.ndarray, positives: np.ndarray, cuts: np.ndarray | None = None) -> tuple[np.ndarray, Counts]:
    """Counts shaped (cuts, 1), where a row may be a share of a positive. By default a cut lies in each gap."""
    order = np.argsort(-scores)
    ranked = scores[order]
    if cuts is None:
        edges = np.concatenate([[1], ranked, [0]])
        taken = np.flatnonzero(edges[:-1] > edges[1:])
        cuts = (edges[taken] + edges[taken + 1]) / 2
    else:
        taken = np.searchsorted(-ranked, -cuts, side="right")
    hits = np.concatenate([[0], np.cumsum(positives[order])])
    whole = np.ones((len(taken), 1))
    return cuts, Counts(hits[taken, None], taken[:, None], hits[-1] * whole, len(scores) * whole)


def _expected_best(part: Task, scores: np.ndarray, chance: np.ndarray, on_gold: bool) -> float:
    """The cut with the highest expected score. It needs no gold, so a handful of positives can't mislead it."""
    cuts, counts = _counts(scores, chance)
    if part.metric == "two_class_f1":
        return float(cuts[counts.with_negative_class().f1.sum(axis=1).argmax()])
    # A row raises the expected F1 exactly when its chance is above half of the best F1.
    half = float(counts.f1.max() / 2)
    return half if on_gold else float(np.interp(half, np.r_[0, np.sort(chance), 1], np.r_[0, np.sort(scores), 1]))


def _tuned(part: Task, scores: np.ndarray, truth: np.ndarray, languages: Languages) -> float:
    """The one cut for all languages with the best official score on gold. Of equals, the nearest to 0.5."""
    grid = GRID[np.argsort(abs(GRID - 0.5), kind="stable")]
    each = [_counts(scores[block], truth[block], grid)[1] for _, block in languages.blocks()]
    return float(grid[overall_score(part, Counts(*np.stack(each, axis=1))).argmax()])


def _within(floors: Floors, cut: float, scores: np.ndarray, chance: np.ndarray, truth: np.ndarray) -> float:
    """Move a cut no further than the floors demand. Where both can't be met, precision wins."""
    trust = np.nansum(truth) / (np.nansum(truth) + EVEN_TRUST)
    cuts, counts = _counts(scores, np.where(np.isnan(truth), chance, trust * truth + (1 - trust) * chance))
    if floors.recall:
        cut = min(cut, cuts[counts.recall[:, 0] >= floors.recall].max(initial=0))
    if floors.precision:
        precise = counts.precision[:, 0] >= floors.precision
        if not precise[counts.predicted[:, 0] == (scores >= cut).sum()].any():
            cut = cuts[precise & (cuts > cut)].min(initial=NEVER)
    return float(cut)
