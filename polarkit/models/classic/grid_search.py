"""Classifiers on TF-IDF features, with their settings from a cross-validated grid search."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from scipy import sparse
from tqdm import tqdm

from polarkit.data.posts import Posts
from polarkit.data.splits import assign_folds
from polarkit.models.classic.logistic import balance, fit_logistic, label_probabilities
from polarkit.models.classic.ngrams import BUCKETS, Weighting, count_ngrams
from polarkit.models.kind import EstimatorKind, Examples
from polarkit.storage.arrays import Arrays, load_arrays, save_arrays
from polarkit.storage.files import read_json, write_json
from polarkit.tasks import Task

FOLDS = 10
# The search fits dozens of models, so it uses a sample of a set that is larger than this.
SEARCH_ROWS = 10_000
SEARCH_RECORD = "search.json"
# Words are the usual choice. Characters suit misspellings, and scripts without spaces.
UNITS = ("words", "characters")
Setting = dict[str, Any]


class GridSearchKind(EstimatorKind):
    """A kind of this family gives a `grid`, and `train` and `apply` for one label."""

    grid: tuple[Setting, ...] = ()

    def train(
        self, features: sparse.csr_array, classes: np.ndarray, weights: np.ndarray, setting: Setting, seed: int
    ) -> Arrays:
        raise NotImplementedError

    def apply(self, arrays: Arrays, features: sparse.csr_array) -> np.ndarray:
        """Scores that rise with the label's probability."""
        raise NotImplementedError

    def fit(self, examples: Examples) -> "SearchedModel":
        return _search(self, examples.posts, examples.inputs, examples.targets, examples.task, examples.seed)

    def fit_like(self, estimator: "SearchedModel", examples: Examples) -> "SearchedModel":
        best = estimator.search["best"]
        weighting, by_label = _fit_labels(self, best, examples.inputs, examples.targets, examples.seed)
        by_label = [{**new, "platt": old["platt"]} for new, old in zip(by_label, estimator.by_label, strict=True)]
        return replace(estimator, weighting=weighting, by_label=by_label)

    def load_estimator(self, folder: Path, task: Task) -> "SearchedModel":
        groups = load_arrays(folder / f"{self.name}.safetensors")
        by_label = [groups[str(label)] for label in range(len(task.labels))]
        return SearchedModel(self, task, read_json(folder / SEARCH_RECORD), Weighting(**groups["weighting"]), by_label)

    def fit_label(self, features: sparse.csr_array, targets: np.ndarray, setting: Setting, seed: int) -> Arrays:
        # A row with split votes appears once for each class, and an unknown one not at all.
        sides = balance(targets[:, None])[::-1, :, 0]
        classes, rows = np.nonzero(sides)
        # Two empty rows that weigh next to nothing make sure that both classes exist.
        padded = sparse.vstack([features[rows], sparse.csr_array((2, features.shape[1]), dtype=np.float32)], "csr")
        return self.train(padded, np.r_[classes, 0, 1], np.r_[sides[classes, rows], 1e-3, 1e-3], setting, seed)


@dataclass(frozen=True)
class SearchedModel:
    """The best setting's model for each label, and the record of the search."""

    kind: GridSearchKind
    task: Task
    # {"best": a trial, "trials": [{"features", "setting", "average_precision"}]}
    search: dict[str, Any]
    weighting: Weighting
    # Each label's model, with the slope and offset that turn its scores into logits under "platt".
    by_label: list[Arrays]

    def predict_proba(self, texts: list[str], langs: np.ndarray) -> np.ndarray:
        logits = np.empty((len(texts), len(self.by_label)))
        if texts:
            features = self.weighting.apply(_count(self.search["best"]["features"], texts))
            for label, arrays in enumerate(self.by_label):
                logits[:, label] = np.polyval(arrays["platt"], self.kind.apply(arrays, features))
        return label_probabilities(logits, self.task)

    def shifted(self, shift: np.ndarray) -> "SearchedModel":
        moved = [{**own, "platt": np.add(own["platt"], [0, by])} for own, by in zip(self.by_label, shift, strict=True)]
        return replace(self, by_label=moved)

    def save(self, folder: Path) -> None:
        groups = {str(label): arrays for label, arrays in enumerate(self.by_label)}
        save_arrays(folder / f"{self.kind.name}.safetensors", {"weighting": vars(self.weighting), **groups})
        write_json(folder / SEARCH_RECORD, self.search)


def _search(
    kind: GridSearchKind, posts: Posts, texts: list[str], targets: np.ndarray, task: Task, seed: int
) -> SearchedModel:
    sample = np.sort(np.random.default_rng(0).permutation(len(texts))[:SEARCH_ROWS])
    folds = assign_folds(posts.take(sample), FOLDS)
    trials: list[dict[str, Any]] = []
    held_out = []
    with tqdm(desc="grid search", total=len(UNITS) * len(np.unique(folds)), unit="fold", disable=None) as progress:
        for unit in UNITS:
            counts = _count(unit, [texts[row] for row in sample])
            scores = _cross_validate(kind, counts, targets[sample], folds, seed, progress)
            for setting, tried in zip(kind.grid, scores, strict=True):
                merit = _average_precision(tried, targets[sample])
                trials.append({"features": unit, "setting": setting, "average_precision": merit})
                held_out.append(tried)
    winner = int(np.argmax([trial["average_precision"] for trial in trials]))
    best = trials[winner]

    weighting, by_label = _fit_labels(kind, best, texts, targets, seed)
    for arrays, scores, column in zip(by_label, held_out[winner].T, targets[sample].T, strict=True):
        arrays["platt"] = _platt(scores, column)
    return SearchedModel(kind, task, {"best": best, "trials": trials}, weighting, by_label)


def _fit_labels(
    kind: GridSearchKind, trial: dict[str, Any], texts: list[str], targets: np.ndarray, seed: int
) -> tuple[Weighting, list[Arrays]]:
    counts = _count(trial["features"], texts)
    weighting = Weighting.fit(counts)
    features = weighting.apply(counts)
    jobs = (delayed(kind.fit_label)(features, column, trial["setting"], seed) for column in targets.T)
    return weighting, Parallel(-1, prefer="threads")(jobs)


def _count(unit: str, texts: list[str]) -> sparse.csr_array:
    if unit == "characters":
        return count_ngrams(texts)
    from sklearn.feature_extraction.text import HashingVectorizer

    counter = HashingVectorizer(n_features=BUCKETS, alternate_sign=False, norm=None, dtype=np.float32)
    return sparse.csr_array(counter.transform(texts))


def _cross_validate(
    kind: GridSearchKind, counts: sparse.csr_array, targets: np.ndarray, folds: np.ndarray, seed: int, progress: tqdm
) -> np.ndarray:
    """Out-of-fold scores, shaped (settings, rows, labels)."""
    scores = np.empty((len(kind.grid), *targets.shape), np.float32)

    def fill(held: np.ndarray) -> None:
        weighting = Weighting.fit(counts[~held])
        fitting, scoring = weighting.apply(counts[~held]), weighting.apply(counts[held])
        for index, setting in enumerate(kind.grid):
            for label, column in enumerate(targets[~held].T):
                scores[index, held, label] = kind.apply(kind.fit_label(fitting, column, setting, seed), scoring)
        progress.update()

    Parallel(-1, require="sharedmem")(delayed(fill)(folds == fold) for fold in np.unique(folds))
    return scores


def _average_precision(scores: np.ndarray, targets: np.ndarray) -> float:
    """The mean over labels. Unlike F1 it does not depend on a threshold, which is fitted later."""
    from sklearn.metrics import average_precision_score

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
