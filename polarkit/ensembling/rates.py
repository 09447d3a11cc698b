"""Calibration that holds on few rows: from scores to probabilities whose mean is the label's rate.

Each label gets `b + a * logit(score) + offset[language]`. The fit starts from undoing what training is known to have
added to the logits. The slope then comes from the held-out labels. So does the level, as far as there are enough of
them: where a label has few held-out examples, its rate among all labelled rows says more.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.data.probabilities import Probabilities
from polarkit.ensembling.calibration import MIN_EXAMPLES, Calibration, calibrate, scale
from polarkit.ensembling.fit_data import Languages
from polarkit.ensembling.multilevel import MultilevelFit, fit_multilevel, logit
from polarkit.evaluation.metrics import decisions_of
from polarkit.tasks import Task

# By language, what a network's loss weights and its shift add to each label's logit. UNKNOWN_LANGUAGE has the mean.
Tilt = dict[str, list[float]]
# Held-out rows that point the wrong way by chance must neither invert the model nor flatten it.
MIN_SLOPE = 0.1
SLOPE_PENALTY, WEAK_PENALTY, LANGUAGE_PENALTY = 1.0, 0.01, 0.25
# Undoing the loss weights is right for a model that has learnt its label well. It is trusted fully from this many
# training examples on, and then counts for about as much as 20 held-out ones.
WELL_LEARNT, TRUSTED_PENALTY = 1000, 4.0
SCALING_ROUNDS = 12


def fit_to_rates(
    task: Task, held_out: Probabilities, labelled: Probabilities, tilts: Sequence[Tilt] = ()
) -> Calibration:
    """`held_out` has scores as its `prob`, and targets as its `gold`. Of `labelled`, only the gold's rates are used."""
    scores, targets, count = held_out.prob, held_out.gold, len(held_out)
    everywhere = Languages.of(np.concatenate([held_out.langs, labelled.langs]))
    own, others = everywhere.take(np.arange(count)), everywhere.take(np.arange(count, len(everywhere.codes)))
    order = np.argsort(own.codes, kind="stable")
    calibration = {}
    for column, label in enumerate(task.labels):
        rows = order[~np.isnan(scores[order, column] + targets[order, column])]
        if len(rows):
            known = own.take(rows), logit(scores[rows, column]), targets[rows, column].astype(np.float64)
            tilt = _mean_tilt(tilts, column, everywhere.names)
            calibration[label] = _fit_label(*known, _totals(others, labelled.gold[:, column]), tilt)
    if task.label_type == "exclusive" and len(calibration) == len(task.labels):
        scored = ~np.isnan(scores).any(axis=1)
        _keep_rates(task, calibration, scores[scored], own.take(scored))
    return calibration


def calibrated(task: Task, calibration: Calibration, split: Probabilities) -> Probabilities:
    """A split of scores as it is stored: with probabilities, and with the scores' own decisions."""
    prob = calibrate(task, calibration, split.prob, Languages.of(split.langs)).astype(np.float32)
    return replace(split, prob=prob, score=split.prob, pred=decisions_of(task, split))


def _keep_rates(task: Task, calibration: Calibration, scores: np.ndarray, languages: Languages) -> None:
    """Scaling the classes to sum to 1 moves their means, so their levels are moved until the means are back."""
    wanted = np.array(
        [scale(calibration[label], own, languages).mean() for label, own in zip(task.labels, scores.T, strict=True)]
    )
    for _ in range(SCALING_ROUNDS):
        reached = calibrate(task, calibration, scores, languages).mean(axis=0)
        for label, change in zip(task.labels, logit(wanted / wanted.sum()) - logit(reached), strict=True):
            calibration[label]["weights"][0] += float(change) / 2


def _totals(languages: Languages, targets: np.ndarray) -> np.ndarray:
    """For each language, its positives and its rows with a known label."""
    parts = (np.nan_to_num(targets), ~np.isnan(targets))
    return np.array([np.bincount(languages.codes, part, len(languages.names)) for part in parts])


def _mean_tilt(tilts: Sequence[Tilt], column: int, names: Sequence[str]) -> dict[str, float] | None:
    if not tilts:
        return None
    return {
        name: float(np.mean([tilt.get(name, tilt[UNKNOWN_LANGUAGE])[column] for tilt in tilts]))
        for name in {*names, UNKNOWN_LANGUAGE}
    }


def _fit_label(
    languages: Languages, logits: np.ndarray, targets: np.ndarray, totals: np.ndarray, tilt: dict[str, float] | None
) -> MultilevelFit:
    positives, rows = totals.sum(axis=1)
    trust = min(min(positives, rows - positives) / WELL_LEARNT, 1) ** 2 * TRUSTED_PENALTY if tilt else 0.0
    tilt = tilt or {UNKNOWN_LANGUAGE: 0.0}
    features = np.stack([np.ones(len(logits)), logits - languages.spread(tilt, 0.0)])

    def fit(wanted: np.ndarray, slope: float, slope_penalty: float) -> MultilevelFit:
        penalties = [WEAK_PENALTY + trust, slope_penalty], [LANGUAGE_PENALTY + trust / 4]
        return fit_multilevel(features, wanted, languages, [0, slope], *penalties)

    slope = max(fit(targets, 1, SLOPE_PENALTY + trust)["weights"][1], MIN_SLOPE)
    # With the slope held, a fit only makes each language's probabilities add up to its targets.
    level = fit(_likely_rates(_totals(languages, targets), totals)[languages.codes], slope, 1e12)
    shared = slope * tilt[UNKNOWN_LANGUAGE]
    offsets = {name: [shared - slope * own] for name, own in tilt.items() if name != UNKNOWN_LANGUAGE}
    # A language that has no offset gets the level of the typical row, unless such rows have set their own.
    has_unknown = UNKNOWN_LANGUAGE in dict(languages.blocks())
    typical = 0.0 if has_unknown else float(languages.spread(level["by_language"], [0.0]).mean())
    for name, (offset,) in level["by_language"].items():
        offsets[name] = [offsets.get(name, [0.0])[0] + offset - typical]
    return {"weights": [level["weights"][0] + typical - shared, slope], "by_language": dict(sorted(offsets.items()))}


def _likely_rates(held_out: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Each language's rate: that of its held-out rows, drawn towards that of all its rows where examples are few."""
    positives, rows = held_out
    overall = (labelled[0].sum() + 0.5) / (labelled[1].sum() + 1)
    # A language of a few rows is given two examples' worth of rows at the overall rate.
    added = 2 / min(overall, 1 - overall)
    usual = (labelled[0] + added * overall) / (labelled[1] + added)
    examples = rows * np.minimum(usual, 1 - usual)
    weight = examples / (examples + MIN_EXAMPLES)
    return weight * positives / np.maximum(rows, 1) + (1 - weight) * usual
