"""A probe: logistic regression on a frozen backbone's features, for all languages and then for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit, log_expit, logit

from polarkit.data.languages import respelled
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, language_rows
from polarkit.evaluation.thresholds import THRESHOLD_RANGE, best_expected_threshold
from polarkit.models.classic.logistic import fit_logistic, label_probabilities
from polarkit.models.kind import EstimatorKind, Examples
from polarkit.models.loading import Encoded, Loader, Scorer, require_finite
from polarkit.models.neural.tokens import TokenStore
from polarkit.models.runs import Run
from polarkit.registry import MODEL_KINDS
from polarkit.settings.config import ModelOptions, RuntimeOptions
from polarkit.storage.arrays import Arrays, load_arrays, save_arrays
from polarkit.tasks import Task

if TYPE_CHECKING:
    from polarkit.models.neural.backbone import Backbone

WEIGHTS = "probe.safetensors"
# One copy serves all folds.
BACKBONE_FOLDER = "backbone"
# The prior variance of the shared weights, and of a language's changes to them, for features of length 1.
SHARED_VARIANCE, LANGUAGE_VARIANCE = 1.5, 3.0
# A language with fewer rows than this keeps the shared weights.
MIN_ROWS = 30


@MODEL_KINDS.register
class Probe(EstimatorKind):
    """The backbone reads each text once, however many folds there are, so it suits a CPU."""

    name = "probe"
    description = "Logistic regression over a frozen transformer"
    default_backbone = "sentence-transformers/LaBSE"
    balances_soft_labels = False

    def open_backbone(self, options: ModelOptions, task: Task) -> "Backbone":
        from polarkit.models.neural.backbone import Backbone

        return Backbone("--backbone", options.backbone or self.default_backbone, options, task)

    def featurizer(
        self,
        preparation: str,
        runtime: RuntimeOptions,
        backbone: "Backbone | None",
        tokens: TokenStore | None,
        cache: Path,
    ) -> Callable[[Posts], np.ndarray]:
        from polarkit.models.neural.features import Features

        assert backbone and tokens
        return Features(backbone, tokens, runtime, cache).of

    def fit(self, examples: Examples) -> "ProbeHead":
        return fit(examples.inputs, examples.posts.langs, examples.targets, examples.task, examples.tune_for_threshold)

    def save_shared(self, backbone: "Backbone | None", folder: Path) -> None:
        assert backbone
        backbone.save(backbone.body(), folder / BACKBONE_FOLDER)

    def load_estimator(self, folder: Path, task: Task) -> "ProbeHead":
        return ProbeHead(task, respelled(load_arrays(folder / WEIGHTS)))

    def load(self, run: Run, folder: Path, loader: Loader) -> Scorer:
        from polarkit.models.neural.devices import own_device
        from polarkit.models.neural.pooling import Pooler, load_body

        heads = [self.load_estimator(fold, run.task) for fold in run.model_folders(folder)]
        key = loader.add_encoder(run, folder / BACKBONE_FOLDER)
        # The heads were fitted on states that integers would blur.
        precision = None if loader.precision == "int8" else loader.precision
        precision = precision or ("fp32" if run.flags.get("precision") == "fp32" else None)
        body, pad_id = load_body(folder / BACKBONE_FOLDER), loader.encoders[key].pad_id
        pooler = Pooler(body, pad_id, own_device(), precision, loader.budget)

        def score(posts: Posts, encoded: Encoded) -> np.ndarray:
            features = pooler.features(encoded[key])
            return require_finite(
                np.mean([head.predict_proba(features, posts.langs) for head in heads], axis=0), folder
            )

        return score


@dataclass(frozen=True)
class ProbeHead:
    """The weights that turn features into probabilities."""

    task: Task
    # "weights", "intercept" and "shift" for each. The shared ones stand under UNKNOWN_LANGUAGE.
    by_language: dict[str, Arrays]

    def predict_proba(self, features: np.ndarray, langs: np.ndarray) -> np.ndarray:
        logits = np.empty((len(features), len(self.task.labels)))
        for lang, rows in language_rows(langs).items():
            own = self.by_language.get(lang, self.by_language[UNKNOWN_LANGUAGE])
            logits[rows] = _joint(self.task, features[rows] @ own["weights"] + own["intercept"]) + own["shift"]
        return label_probabilities(logits, self.task)

    def shifted(self, shift: np.ndarray) -> "ProbeHead":
        moved = {lang: {**own, "shift": own["shift"] + shift} for lang, own in self.by_language.items()}
        return replace(self, by_language=moved)

    def save(self, folder: Path) -> None:
        save_arrays(folder / WEIGHTS, self.by_language)


def fit(
    features: np.ndarray, langs: np.ndarray, targets: np.ndarray, task: Task, tune_for_threshold: bool
) -> ProbeHead:
    """`tune_for_threshold` asks for probabilities that decide well at 0.5, and not for ones that match the targets."""
    centre = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    features = features - centre
    spread = np.sqrt(np.einsum("ij,ij->j", features, features) / len(features))
    # A feature that hardly varies must not have its rounding noise blown up.
    scale = 1 / ((spread + 0.01 * spread.mean() + 1e-6) * np.float32(np.sqrt(len(spread))))
    features *= scale
    positive, negative = _sides(task, targets)

    def arrays(weights: np.ndarray, intercept: np.ndarray, own: np.ndarray) -> Arrays:
        shift = (
            _shift(task, expit(_joint(task, own @ weights + intercept)))
            if tune_for_threshold
            else np.zeros(len(intercept))
        )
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
    return ProbeHead(task, by_language)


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
    """What moves each label's best threshold to 0.5. Exclusive classes go half of the way to being equally common."""
    if task.label_type == "exclusive":
        return -np.log(prob.mean(axis=0).clip(*THRESHOLD_RANGE)) / 2
    cutoffs = np.empty(len(task.labels))
    for subtask in task.subtasks:
        for column in task.columns(subtask.labels):
            cutoffs[column] = best_expected_threshold(subtask, prob[:, column], prob[:, column], on_gold=True)
    return -logit(cutoffs.clip(*THRESHOLD_RANGE))


def _joint(task: Task, logits: np.ndarray) -> np.ndarray:
    """From the logits of labels given their parent, to those of the labels outright."""
    if not task.parent:
        return logits
    parent = task.labels.index(task.parent)
    own, above = logits.astype(np.float64), logits[:, parent, None].astype(np.float64)
    joint = log_expit(own) + log_expit(above) - np.logaddexp(log_expit(-above), log_expit(above) + log_expit(-own))
    joint[:, parent] = logits[:, parent]
    return joint
