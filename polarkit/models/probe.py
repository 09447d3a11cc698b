"""The probe's head: logistic regression on a frozen backbone's features, for all languages and then for each."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.special import expit, log_expit, logit

from polarkit.cuts import CUT_RANGE, expected_best
from polarkit.data.languages import respelled
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.metrics import language_rows
from polarkit.models.arrays import Arrays, load_arrays, save_arrays
from polarkit.models.logistic import fit_logistic, label_probabilities
from polarkit.tasks import Task

WEIGHTS = "probe.safetensors"
# One copy serves all folds.
BACKBONE_FOLDER = "backbone"
# The prior variance of the shared weights, and of a language's changes to them, for features of length 1.
SHARED_VARIANCE, LANGUAGE_VARIANCE = 1.5, 3.0
# A language with fewer rows than this keeps the shared weights.
MIN_ROWS = 30


@dataclass(frozen=True)
class Model:
    task: Task
    # "weights", "intercept" and "shift" for each. The shared ones stand under UNKNOWN_LANGUAGE.
    by_language: dict[str, Arrays]

    def score(self, features: np.ndarray, langs: np.ndarray) -> np.ndarray:
        logits = np.empty((len(features), len(self.task.labels)))
        for lang, rows in language_rows(langs).items():
            own = self.by_language.get(lang, self.by_language[UNKNOWN_LANGUAGE])
            logits[rows] = _joint(self.task, features[rows] @ own["weights"] + own["intercept"]) + own["shift"]
        return label_probabilities(logits, self.task)

    def shifted(self, shift: np.ndarray) -> "Model":
        moved = {lang: {**own, "shift": own["shift"] + shift} for lang, own in self.by_language.items()}
        return replace(self, by_language=moved)

    def save(self, folder: Path) -> None:
        save_arrays(folder / WEIGHTS, self.by_language)


def fit(features: np.ndarray, langs: np.ndarray, targets: np.ndarray, task: Task, deciding: bool) -> Model:
    """`deciding` asks for probabilities that are best cut at 0.5, and not for ones that match the targets."""
    centre = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    features = features - centre
    spread = np.sqrt(np.einsum("ij,ij->j", features, features) / len(features))
    # A feature that hardly varies must not have its rounding noise blown up.
    scale = 1 / ((spread + 0.01 * spread.mean() + 1e-6) * np.float32(np.sqrt(len(spread))))
    features *= scale
    positive, negative = _sides(task, targets)

    def arrays(weights: np.ndarray, intercept: np.ndarray, own: np.ndarray) -> Arrays:
        shift = _shift(task, expit(_joint(task, own @ weights + intercept))) if deciding else np.zeros(len(intercept))
        weights = weights * scale[:, None]
        return {"weights": weights, "intercept": intercept - centre @ weights, "shift": shift}

    weights, intercept = fit_logistic(features, positive, negative, SHARED_VARIANCE)
    by_language = {UNKNOWN_LANGUAGE: arrays(weights, intercept, features)}
    for lang, rows in language_rows(langs).items():
        if lang == UNKNOWN_LANGUAGE or not MIN_ROWS <= len(rows) < len(langs):
            continue
        own = features[rows]
        start = own @ weights + intercept
        change, rise = fit_logistic(own, positive[rows], negative[rows], LANGUAGE_VARIANCE, start=start)
        by_language[lang] = arrays(weights + change, intercept + rise, own)
    return Model(task, by_language)


def load(folder: Path, task: Task) -> Model:
    return Model(task, respelled(load_arrays(folder / WEIGHTS)))


def _sides(task: Task, targets: np.ndarray) -> np.ndarray:
    """How much each row counts for and against each label. A label with a parent is learnt where the parent holds."""
    whole = np.ones_like(targets)
    if task.parent:
        parent = task.labels.index(task.parent)
        # Where the parent is unknown or contradicted, any other label shows that it holds.
        whole *= np.nan_to_num(targets).max(axis=1, keepdims=True)
        whole[:, parent] = 1
    return np.nan_to_num(np.stack([targets, whole - targets])).astype(np.float32)


def _shift(task: Task, prob: np.ndarray) -> np.ndarray:
    """What moves each label's best cut to 0.5. Exclusive classes go half of the way to being equally common."""
    if task.kind == "exclusive":
        return -np.log(prob.mean(axis=0).clip(*CUT_RANGE)) / 2
    cuts = np.empty(len(task.labels))
    for part in task.parts:
        for column in task.columns(part.labels):
            cuts[column] = expected_best(part, prob[:, column], prob[:, column], on_gold=True)
    return -logit(cuts.clip(*CUT_RANGE))


def _joint(task: Task, logits: np.ndarray) -> np.ndarray:
    """From the logits of labels given their parent, to those of the labels outright."""
    if not task.parent:
        return logits
    parent = task.labels.index(task.parent)
    own, above = logits.astype(np.float64), logits[:, parent, None].astype(np.float64)
    joint = log_expit(own) + log_expit(above) - np.logaddexp(log_expit(-above), log_expit(above) + log_expit(-own))
    joint[:, parent] = logits[:, parent]
    return joint
