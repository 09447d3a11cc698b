"""A classifier on TF-IDF features, with its settings from a cross-validated grid search.

The SVM and the random forest differ only in their `Learner`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.metrics import average_precision_score
from tqdm import tqdm

from polarkit.data.posts import Posts
from polarkit.data.splits import assign_folds
from polarkit.folders import read_json, write_json
from polarkit.models.arrays import Arrays, load_arrays, save_arrays
from polarkit.models.logistic import balance, fit_logistic, label_probabilities
from polarkit.models.ngrams import BUCKETS, Weighting, count_ngrams
from polarkit.tasks import Task

FOLDS = 10
# The search fits dozens of models, so it uses a sample of a set that is larger than this.
SEARCH_ROWS = 10_000
SEARCH_RECORD = "search.json"
# Words are the usual choice. Characters suit misspellings, and scripts without spaces.
COUNTERS: dict[str, Callable[[list[str]], Any]] = {
    "words": HashingVectorizer(n_features=BUCKETS, alternate_sign=False, norm=None, dtype=np.float32).transform,
    "characters": count_ngrams,
}
Setting = dict[str, Any]


@dataclass(frozen=True)
class Learner:
    name: str
    grid: list[Setting]
    # (features, classes, row weights, setting, seed) -> one label's model.
    train: Callable[[sparse.csr_array, np.ndarray, np.ndarray, Setting, int], Arrays]
    # (that model, features) -> scores that rise with the label's probability.
    apply: Callable[[Arrays, sparse.csr_array], np.ndarray]

    def fit_label(self, features: sparse.csr_array, targets: np.ndarray, setting: Setting, seed: int) -> Arrays:
        # A row with split votes appears once for each class, and an unknown one not at all.
        sides = balance(targets[:, None])[::-1, :, 0]
        classes, rows = np.nonzero(sides)
        # Two empty rows that weigh next to nothing make sure that both classes exist.
        padded = sparse.vstack([features[rows], sparse.csr_array((2, features.shape[1]), dtype=np.float32)], "csr")
        return self.train(padded, np.r_[classes, 0, 1], np.r_[sides[classes, rows], 1e-3, 1e-3], setting, seed)


@dataclass(frozen=True)
class Model:
    learner: Learner
    task: Task
    # {"best": a trial, "trials": [{"features", "setting", "average_precision"}]}
    search: dict[str, Any]
    weighting: Weighting
    # Each label's model, with the slope and offset that turn its scores into logits under "platt".
    by_label: list[Arrays]

    def score(self, texts: list[str], langs: np.ndarray) -> np.ndarray:
        logits = np.empty((len(texts), len(self.by_label)))
        if texts:
            features = self.weighting.apply(_count(self.search["best"]["features"], texts))
            for label, arrays in enumerate(self.by_label):
                logits[:, label] = np.polyval(arrays["platt"], self.learner.apply(arrays, features))
        return label_probabilities(logits, self.task)

    def refitted(self, posts: Posts, texts: list[str], targets: np.ndarray, seed: int) -> "Model":
        """The same on other rows, without another search."""
        weighting, by_label = _fit_labels(self.learner, self.search["best"], texts, targets, seed)
        by_label = [{**new, "platt": old["platt"]} for new, old in zip(by_label, self.by_label, strict=True)]
        return replace(self, weighting=weighting, by_label=by_label)

    def shifted(self, shift: np.ndarray) -> "Model":
        moved = [{**own, "platt": np.add(own["platt"], [0, by])} for own, by in zip(self.by_label, shift, strict=True)]
        return replace(self, by_label=moved)

    def save(self, folder: Path) -> None:
        groups = {str(label): arrays for label, arrays in enumerate(self.by_label)}
        save_arrays(folder / f"{self.learner.name}.safetensors", {"weighting": vars(self.weighting), **groups})
        write_json(folder / SEARCH_RECORD, self.search)


def fit(learner: Learner, posts: Posts, texts: list[str], targets: np.ndarray, task: Task, seed: int) -> Model:
    sample = np.sort(np.random.default_rng(0).permutation(len(texts))[:SEARCH_ROWS])
    folds = assign_folds(posts.take(sample), FOLDS)
    trials: list[dict[str, Any]] = []
    held_out = []
    with tqdm(desc="grid search", total=len(COUNTERS) * len(np.unique(folds)), unit="fold", disable=None) as progress:
        for kind in COUNTERS:
            counts = _count(kind, [texts[row] for row in sample])
            scores = _cross_validate(learner, counts, targets[sample], folds, seed, progress)
            for setting, tried in zip(learner.grid, scores, strict=True):
                merit = _average_precision(tried, targets[sample])
                trials.append({"features": kind, "setting": setting, "average_precision": merit})
                held_out.append(tried)
    winner = int(np.argmax([trial["average_precision"] for trial in trials]))
    best = trials[winner]

    weighting, by_label = _fit_labels(learner, best, texts, targets, seed)
    for arrays, scores, column in zip(by_label, held_out[winner].T, targets[sample].T, strict=True):
        arrays["platt"] = _platt(scores, column)
    return Model(learner, task, {"best": best, "trials": trials}, weighting, by_label)


def _fit_labels(
    learner: Learner, trial: dict[str, Any], texts: list[str], targets: np.ndarray, seed: int
) -> tuple[Weighting, list[Arrays]]:
    counts = _count(trial["features"], texts)
    weighting = Weighting.fit(counts)
    features = weighting.apply(counts)
    jobs = (delayed(learner.fit_label)(features, column, trial["setting"], seed) for column in targets.T)
    return weighting, Parallel(-1, prefer="threads")(jobs)


def load(learner: Learner, folder: Path, task: Task) -> Model:
    groups = load_arrays(folder / f"{learner.name}.safetensors")
    by_label = [groups[str(label)] for label in range(len(task.labels))]
    return Model(learner, task, read_json(folder / SEARCH_RECORD), Weighting(**groups["weighting"]), by_label)


def _count(kind: str, texts: list[str]) -> sparse.csr_array:
    return sparse.csr_array(COUNTERS[kind](texts))


def _cross_validate(
    learner: Learner, counts: sparse.csr_array, targets: np.ndarray, folds: np.ndarray, seed: int, progress: tqdm
) -> np.ndarray:
    """Out-of-fold scores, shaped (settings, rows, labels)."""
    scores = np.empty((len(learner.grid), *targets.shape), np.float32)

    def fill(held: np.ndarray) -> None:
        weighting = Weighting.fit(counts[~held])
        fitting, scoring = weighting.apply(counts[~held]), weighting.apply(counts[held])
        for index, setting in enumerate(learner.grid):
            for label, column in enumerate(targets[~held].T):
                scores[index, held, label] = learner.apply(learner.fit_label(fitting, column, setting, seed), scoring)
        progress.update()

    Parallel(-1, require="sharedmem")(delayed(fill)(folds == fold) for fold in np.unique(folds))
    return scores


def _average_precision(scores: np.ndarray, targets: np.ndarray) -> float:
    """The mean over labels. Unlike F1 it does not depend on a threshold, which is fitted later."""
    values = [
        average_precision_score(column[known] >= 0.5, score[known])
        for score, column, known in zip(scores.T, targets.T, np.isfinite(targets).T, strict=True)
        if (column >= 0.5).any()
    ]
    return float(np.mean(values)) if values else 0.0


def _platt(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A slope and offset from held-out scores to logits, with balanced classes as in training."""
    centre, spread = scores.mean(), scores.std() + 0.05
    standard = sparse.csr_array(((scores - centre) / spread)[:, None])
    positive, negative = balance(targets[:, None])
    weights, intercept = fit_logistic(standard, positive, negative, 10.0)
    # On a few rows the held-out scores can point the wrong way by chance, and must not invert the model.
    slope = max(weights[0, 0] / spread, 1.0)
    return np.array([slope, intercept[0] - slope * centre])
