"""The TF-IDF member: balanced logistic regression for each language, and a pooled one for all other text."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from safetensors.numpy import load_file, save_file
from scipy import sparse
from scipy.special import expit

from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts
from polarkit.models.logistic import fit_logistic
from polarkit.models.ngrams import Weighting, count_ngrams
from polarkit.tasks import Task

WEIGHTS = "tfidf.safetensors"
# A language with fewer known rows than this, for a label, is better served by the pooled model.
MIN_ROWS = 100
C = 2.0


@dataclass(frozen=True)
class Linear:
    weighting: Weighting
    weights: np.ndarray
    # NaN for a label that is left to the pooled model.
    intercept: np.ndarray

    @classmethod
    def fit(cls, counts: sparse.csr_array, targets: np.ndarray, min_rows: int) -> "Linear":
        weighting = Weighting.fit(counts)
        positive, negative = np.nan_to_num(targets), np.nan_to_num(1 - targets)
        known = np.isfinite(targets).sum(axis=0)
        for side in (positive, negative):
            side *= known / 2 / np.maximum(side.sum(axis=0), 1)
        weights, intercept = fit_logistic(weighting.apply(counts), positive, negative, C)
        intercept[known < min_rows] = np.nan
        return cls(weighting, weights.astype(np.float16), intercept)

    def logits(self, counts: sparse.csr_array) -> np.ndarray:
        return self.weighting.apply(counts) @ self.weights.astype(np.float32) + self.intercept


@dataclass(frozen=True)
class Model:
    task: Task
    # The pooled model stands under UNKNOWN_LANGUAGE.
    by_language: dict[str, Linear]

    def score(self, texts: list[str], langs: np.ndarray) -> np.ndarray:
        counts = count_ngrams(texts)
        logits = np.full((len(texts), len(self.task.labels)), np.nan, np.float32)
        for lang in set(langs) & set(self.by_language):
            logits[langs == lang] = self.by_language[lang].logits(counts[langs == lang])
        rows = np.isnan(logits).any(axis=1)
        pooled = self.by_language[UNKNOWN_LANGUAGE].logits(counts[rows])
        logits[rows] = np.where(np.isnan(logits[rows]), pooled, logits[rows])
        prob = expit(logits)
        return prob / prob.sum(axis=1, keepdims=True) if self.task.kind == "exclusive" else prob

    def save(self, folder: Path) -> None:
        arrays = {}
        for lang, linear in self.by_language.items():
            named = {**vars(linear.weighting), "weights": linear.weights, "intercept": linear.intercept}
            arrays |= {f"{lang}.{name}": array for name, array in named.items()}
        folder.mkdir(parents=True, exist_ok=True)
        save_file(arrays, folder / WEIGHTS)


def fit(posts: Posts, texts: list[str], targets: np.ndarray, task: Task, seed: int) -> Model:
    counts = count_ngrams(texts)
    jobs = {UNKNOWN_LANGUAGE: delayed(Linear.fit)(counts, targets, 0)}
    for lang in sorted(set(posts.langs) - {UNKNOWN_LANGUAGE}):
        rows = posts.langs == lang
        if MIN_ROWS <= rows.sum() < len(rows):
            jobs[lang] = delayed(Linear.fit)(counts[rows], targets[rows], MIN_ROWS)
    return Model(task, dict(zip(jobs, Parallel(-1, prefer="threads")(jobs.values()), strict=True)))


def load(folder: Path, task: Task) -> Model:
    arrays = load_file(folder / WEIGHTS)
    by_language = {}
    for lang in sorted({name.rpartition(".")[0] for name in arrays}):
        weighting = Weighting(arrays[f"{lang}.buckets"], arrays[f"{lang}.idf"])
        by_language[lang] = Linear(weighting, arrays[f"{lang}.weights"], arrays[f"{lang}.intercept"])
    return Model(task, by_language)
