"""TF-IDF: balanced logistic regression for each language, and a pooled one for all other text."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from scipy import sparse
from scipy.special import log_expit, logit

from polarkit.data.languages import respelled
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts
from polarkit.models.classic.logistic import balance, by_longer_side, fit_logistic, label_probabilities
from polarkit.models.classic.ngrams import Weighting, count_ngrams
from polarkit.models.kind import EstimatorKind, Examples
from polarkit.registry import MODEL_KINDS
from polarkit.storage.arrays import Arrays, load_arrays, save_arrays
from polarkit.tasks import Task

WEIGHTS = "tfidf.safetensors"
# A language with fewer known rows than this, for a label, is left to the pooled model.
MIN_ROWS = 30
# An n-gram's share of positive texts is smoothed with this many texts of the average kind.
SMOOTHING = 8
# The solver holds about ten arrays of (n-grams, labels), so it takes this many labels at a time.
LABELS_A_BLOCK = 32
# Half a gigabyte, for all languages and labels. Where they would need more, the rarest n-grams are left out.
MAX_WEIGHTS = 1 << 28


@dataclass(frozen=True)
class Linear:
    """One language's model, or the pooled one."""

    weighting: Weighting
    # float16 (n-grams, labels).
    weights: np.ndarray
    # NaN for a label that is left to the pooled model.
    intercept: np.ndarray

    @classmethod
    def fit(
        cls, counts: sparse.csr_array, targets: np.ndarray, langs: np.ndarray, min_rows: int, ngrams: int
    ) -> "Linear":
        weighting = Weighting.fit(counts, ngrams)
        features = by_longer_side(weighting.apply(counts))
        weights = np.empty((features.shape[1], targets.shape[1]), np.float16)
        intercept = np.empty(targets.shape[1], np.float32)

        def fit_labels(labels: slice) -> None:
            own = targets[:, labels]
            # Balancing within each language keeps the pooled model from learning a language in place of a label.
            sides = np.empty((2, *own.shape), np.float32)
            for lang in np.unique(langs):
                sides[:, langs == lang] = balance(own[langs == lang])
            weights[:, labels], intercept[labels] = fit_logistic(
                features, sides[0], sides[1], _prior_variance(features, own)
            )

        blocks = _label_blocks(targets.shape[1])
        # Each thread holds a block's arrays, so their number must not grow with the cores.
        Parallel(min(2, len(blocks)), require="sharedmem")(map(delayed(fit_labels), blocks))
        intercept[np.isfinite(targets).sum(axis=0) < min_rows] = np.nan
        return cls(weighting, weights, intercept)

    @cached_property
    def _wide_weights(self) -> np.ndarray:
        return self.weights.astype(np.float32)

    def logits(self, counts: sparse.csr_array) -> np.ndarray:
        features, blocks = self.weighting.apply(counts), _label_blocks(len(self.intercept))
        # A lasting float32 copy of many labels' weights would take gigabytes.
        wide = [self._wide_weights] if len(blocks) == 1 else (self.weights[:, own].astype(np.float32) for own in blocks)
        return np.hstack([features @ weights for weights in wide]) + self.intercept

    def arrays(self) -> Arrays:
        return {**vars(self.weighting), "weights": self.weights, "intercept": self.intercept}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Linear":
        return cls(Weighting(arrays["buckets"], arrays["idf"]), arrays["weights"], arrays["intercept"])


def _label_blocks(count: int) -> list[slice]:
    return [slice(start, start + LABELS_A_BLOCK) for start in range(0, count, LABELS_A_BLOCK)]


def _prior_variance(features: sparse.csr_array | sparse.csc_array, targets: np.ndarray) -> np.ndarray:
    """Naive-Bayes weighting: the more an n-gram leans to one class, the less its weight is held back."""
    present = type(features)((np.ones_like(features.data), features.indices, features.indptr), shape=features.shape)
    positive, negative = np.hsplit(present.T @ np.nan_to_num(np.hstack([targets, 1 - targets])), 2)
    texts = positive + negative
    total = texts.sum(axis=0, dtype=np.float64)
    usual = ((positive.sum(axis=0, dtype=np.float64) + 1) / (total + 2)).clip(1e-4, 1 - 1e-4).astype(np.float32)
    lean = (np.log((positive + SMOOTHING * usual) / (negative + SMOOTHING * (1 - usual))) - logit(usual)) ** 2
    mean_lean = ((texts * lean).sum(axis=0, dtype=np.float64) + 1e-3) / (total + 1)
    return (1 + lean / mean_lean.astype(np.float32)) / 2


@dataclass(frozen=True)
class TfidfModel:
    """The models of all languages."""

    task: Task
    # The pooled model stands under UNKNOWN_LANGUAGE.
    by_language: dict[str, Linear]

    def predict_proba(self, texts: list[str], langs: np.ndarray) -> np.ndarray:
        counts = count_ngrams(texts)
        logits = np.full((len(texts), len(self.task.labels)), np.nan, np.float32)

        def fill(lang: str, rows: np.ndarray) -> None:
            logits[rows] = np.where(np.isnan(logits[rows]), self.by_language[lang].logits(counts[rows]), logits[rows])

        jobs = [delayed(fill)(lang, langs == lang) for lang in set(langs) & set(self.by_language)]
        Parallel(-1 if len(jobs) > 1 else 1, require="sharedmem")(jobs)
        if len(rest := np.flatnonzero(np.isnan(logits).any(axis=1))):
            fill(UNKNOWN_LANGUAGE, rest)
        if self.task.parent:
            # The parent has the most positives to learn from, and no other label holds without it.
            others = np.array(self.task.labels) != self.task.parent
            logits[:, others] += (np.log(2) + log_expit(logits[:, ~others])) / 2
        return label_probabilities(logits, self.task)

    def shifted(self, shift: np.ndarray) -> "TfidfModel":
        moved = {
            lang: replace(own, intercept=own.intercept + shift.astype(np.float32))
            for lang, own in self.by_language.items()
        }
        return replace(self, by_language=moved)

    def save(self, folder: Path) -> None:
        save_arrays(folder / WEIGHTS, {lang: linear.arrays() for lang, linear in self.by_language.items()})


def fit(posts: Posts, texts: list[str], targets: np.ndarray, task: Task) -> TfidfModel:
    """The problem is convex and starts from zero, so it needs no seed."""
    counts = count_ngrams(texts)
    names, language, sizes = np.unique(posts.langs.astype(str), return_inverse=True, return_counts=True)
    own = (sizes >= MIN_ROWS) & (sizes < len(texts)) & (names != UNKNOWN_LANGUAGE)
    language[~own[language]] = -1
    ngrams = MAX_WEIGHTS // (targets.shape[1] * (1 + int(own.sum())))

    def fit_language(index: int) -> Linear:
        rows = language == index
        return Linear.fit(counts[rows], targets[rows], language[rows], MIN_ROWS, ngrams)

    # The pooled model takes longest, so it starts first.
    jobs = [delayed(Linear.fit)(counts, targets, language, 0, ngrams), *map(delayed(fit_language), np.flatnonzero(own))]
    fitted = Parallel(-1, prefer="threads")(jobs)
    return TfidfModel(task, dict(zip([UNKNOWN_LANGUAGE, *names[own].tolist()], fitted, strict=True)))


@MODEL_KINDS.register
class Tfidf(EstimatorKind):
    """The fastest kind, and a useful member beside a transformer."""

    name = "tfidf"
    description = "Logistic regression over hashed character TF-IDF"
    fits_quickly = True

    def fit(self, examples: Examples) -> TfidfModel:
        return fit(examples.posts, examples.inputs, examples.targets, examples.task)

    def load_estimator(self, folder: Path, task: Task) -> TfidfModel:
        saved = respelled(load_arrays(folder / WEIGHTS))
        return TfidfModel(task, {lang: Linear.from_arrays(arrays) for lang, arrays in saved.items()})
