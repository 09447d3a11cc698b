"""A run's calibration: from the scores that decide at 0.5 to probabilities, whose mean is the label's rate.

Each label gets `b + a * logit(score) + offset[language]`. The fit starts from undoing what training is known to have
added to the logits. The slope then comes from the held-out labels. So does the level, as far as there are enough of
them: where a label has few held-out examples, its rate among all labelled rows says more.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, concatenate
from polarkit.data.probabilities import Probabilities
from polarkit.ensembling.calibration import MIN_EXAMPLES, Calibration, calibrate
from polarkit.ensembling.fit_data import Languages
from polarkit.ensembling.multilevel import MultilevelFit, fit_multilevel, logit
from polarkit.tasks import Task
from polarkit.training.folds import CROSS_FITTED, FoldResult, Tilt
from polarkit.training.plan import TrainingPlan

# Held-out rows that point the wrong way by chance must neither invert the model nor flatten it.
MIN_SLOPE = 0.1
SLOPE_PENALTY, WEAK_PENALTY, LANGUAGE_PENALTY = 1.0, 0.01, 0.25
# Undoing the loss weights is right for a model that has learnt its label well. It is trusted fully from this many
# training examples on, and then counts for about as much as 20 held-out ones.
WELL_LEARNT, TRUSTED_PENALTY = 1000, 4.0


def fit_run_calibration(
    plan: TrainingPlan, splits: dict[str, Probabilities], results: Sequence[FoldResult]
) -> Calibration:
    """`splits` hold the models' scores. Test rows play no part."""
    corpus = plan.corpus
    held_out = [(getattr(corpus, name), splits[name].prob) for name in ("train", "validation") if name in splits]
    if CROSS_FITTED in results[0].prob and "train" not in splits:
        held_out.append((corpus.train, results[0].prob[CROSS_FITTED][: len(corpus.train)]))
    posts, scores = concatenate([own for own, _ in held_out]), np.concatenate([own for _, own in held_out])
    labelled = concatenate([corpus.train, corpus.validation])
    tilts = [result.tilt for result in results if result.tilt]
    return fit_labels(plan.task, posts.langs, scores, plan.labels(posts), _with_gold(plan, labelled), tilts)


def fit_labels(
    task: Task, langs: np.ndarray, scores: np.ndarray, targets: np.ndarray, labelled: Posts, tilts: Sequence[Tilt] = ()
) -> Calibration:
    """From held-out rows' languages, scores and targets. `labelled` are all the labelled rows, held out or not."""
    everywhere = Languages.of(np.concatenate([langs, labelled.langs]))
    own, others = everywhere.take(np.arange(len(langs))), everywhere.take(np.arange(len(langs), len(everywhere.codes)))
    order = np.argsort(own.codes, kind="stable")
    calibration = {}
    for column, label in enumerate(task.labels):
        rows = order[~np.isnan(scores[order, column] + targets[order, column])]
        if len(rows):
            held_out = own.take(rows), logit(scores[rows, column]), targets[rows, column].astype(np.float64)
            tilt = _mean_tilt(tilts, column, everywhere.names)
            calibration[label] = _fit_label(*held_out, _totals(others, labelled.gold[:, column]), tilt)
    return calibration


def calibrated(task: Task, calibration: Calibration, split: Probabilities) -> Probabilities:
    """A split of scores as the run stores it: with probabilities, and with the scores' own decisions."""
    prob = calibrate(task, calibration, split.prob, Languages.of(split.langs)).astype(np.float32)
    return replace(split, prob=prob, score=split.prob, pred=task.decide(split.prob))


def _with_gold(plan: TrainingPlan, posts: Posts) -> Posts:
    return replace(posts, gold=plan.labels(posts))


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
    for name, (offset,) in level["by_language"].items():
        offsets[name] = [offsets.get(name, [0.0])[0] + offset]
    return {"weights": [level["weights"][0] - shared, slope], "by_language": dict(sorted(offsets.items()))}


def _likely_rates(held_out: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Each language's rate: that of its held-out rows, drawn towards that of all its rows where examples are few."""
    positives, rows = held_out
    overall = (labelled[0].sum() + 0.5) / (labelled[1].sum() + 1)
    usual = (labelled[0] + overall) / (labelled[1] + 1)
    examples = rows * np.minimum(usual, 1 - usual)
    weight = examples / (examples + MIN_EXAMPLES)
    return weight * positives / np.maximum(rows, 1) + (1 - weight) * usual
