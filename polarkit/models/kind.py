"""What a model kind is. The kinds themselves are in `kinds/`, and derive from one of the two families here.

torch is imported only inside methods, so that a kind that needs none never waits for it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from polarkit.data.preparation import prepare
from polarkit.errors import UserError
from polarkit.registry import MODEL_KINDS
from polarkit.settings.config import AUTO

if TYPE_CHECKING:
    from polarkit.data.posts import Posts
    from polarkit.models.loading import Loader, Scorer
    from polarkit.models.neural.backbone import Backbone
    from polarkit.models.neural.tokens import TokenStore
    from polarkit.models.portable.exporter import Exporter
    from polarkit.models.portable.graph import Value
    from polarkit.models.runs import Run
    from polarkit.settings.config import ModelOptions, RuntimeOptions
    from polarkit.tasks import Task


class ModelKind:
    """One way to train, store and load a model."""

    # As --model and run.json give it.
    name = ""
    # How a card's first sentence begins.
    description = ""
    # Whether a --model that names no kind, but a Hub id or a folder, is of this kind.
    is_default = False
    # For a kind that takes --backbone: what that is if it is not given.
    default_backbone: str | None = None
    opens_in_pipeline = False
    supports_lora = False
    can_export = False
    # Whether it knows something of language before it has seen the labels.
    is_pretrained = False
    # Whether the Accelerate loop trains it, on any number of processes.
    trains_in_steps = False

    def check(self, options: ModelOptions) -> None:
        """Refuse settings that it can't work with, before any data is read."""
        if options.backbone and not self.default_backbone:
            takers = " or ".join(name for name, kind in MODEL_KINDS.items() if kind.default_backbone)
            raise UserError(f"--backbone is for --model {takers} or {AUTO}. To fine-tune it, give it as --model.")
        if options.layers and not self.is_pretrained:
            raise UserError(f"--layers shortens a transformer, and --model {self.name} has none. Leave it out.")
        if options.layers and options.lora and self.supports_lora:
            raise UserError("--layers can't go with --lora: the adapter would not fit the whole backbone.")

    def open_backbones(self, options: ModelOptions, task: Task) -> list[Backbone]:
        """The pretrained models or vectors that it starts from."""
        return []

    def load(self, run: Run, folder: Path, loader: Loader) -> Scorer:
        """A function that gives the mean probabilities of a stored run's folds."""
        raise NotImplementedError

    def export(self, run: Run, folder: Path, exporter: Exporter) -> list[Value]:
        """For a kind that `can_export`: add the run to the exporter's graph, and return each fold's stock logits."""
        raise NotImplementedError


class Estimator(Protocol):
    """What an `EstimatorKind` fits."""

    def predict_proba(self, inputs: Any, langs: np.ndarray) -> np.ndarray:
        """Probabilities, shaped (rows, labels)."""

    def shifted(self, shift: np.ndarray) -> Estimator:
        """A copy with a number added to each label's logit."""

    def save(self, folder: Path) -> None:
        """As safetensors or JSON, never as a pickle, and without any training text."""


@dataclass(frozen=True)
class Examples:
    """The rows that one estimator is fitted on."""

    task: Task
    posts: Posts
    # What the kind's `featurizer` makes of the posts.
    inputs: Any
    # Shaped (rows, labels), from 0 to 1, and NaN where unknown.
    targets: np.ndarray
    seed: int
    # Whether the probabilities should decide well at 0.5, or else match the targets.
    tune_for_threshold: bool
    # The most distinct texts that any of the run's models learns from. A choice by size then makes them all alike.
    run_texts: int = 0
    # As the user gave it.
    precision: str | None = None


class EstimatorKind(ModelKind):
    """A kind that is fitted in one call, by one process. Folds, distillation and all outputs come with it.

    A subclass gives `name`, `description`, `fit` and `load_estimator`. One that reads more than texts also overrides
    both `featurizer`, for training, and `load`, for prediction.
    """

    # Whether it gives a rare class extra weight even on soft labels. It is then tuned for a threshold there too.
    balances_soft_labels = True
    # Whether a fit takes so little time that small data is cross-validated by default.
    fits_quickly = False

    def featurizer(
        self,
        task: Task,
        preparation: str,
        runtime: RuntimeOptions,
        backbones: Mapping[Backbone, TokenStore],
        cache: Path,
    ) -> Callable[[Posts], Any]:
        """From posts to an estimator's inputs, which by default are their texts. `cache` outlasts an interruption."""
        return lambda posts: prepare(posts, preparation)

    def fit(self, examples: Examples) -> Estimator:
        """One fold's estimator."""
        raise NotImplementedError

    def fit_like(self, estimator: Any, examples: Examples) -> Estimator:
        """Fit on other rows, with any hyperparameters that `estimator` searched for. It saves a second search."""
        return self.fit(examples)

    def save_shared(self, backbones: Iterable[Backbone], folder: Path) -> None:
        """Write what all of a run's folds share."""

    def load_estimator(self, folder: Path, task: Task) -> Estimator:
        """What the estimator's `save` wrote there."""
        raise NotImplementedError

    def load(self, run: Run, folder: Path, loader: Loader) -> Scorer:
        folds = [self.load_estimator(own, run.task) for own in run.model_folders(folder)]

        def score(posts: Posts, _: object) -> np.ndarray:
            texts = prepare(posts, run.preparation)
            return np.array([fold.predict_proba(texts, posts.langs) for fold in folds], np.float64).mean(axis=0)

        return score


class NetworkKind(ModelKind):
    """A kind that the loop in train.py trains. A subclass gives `name`, `description` and `open_backbone`."""

    trains_in_steps = True
    # Recipe settings that it wants in the place of the derived ones. The user's own still come first.
    recipe_defaults: Mapping[str, float] = MappingProxyType({})
    # The precision that it trains in by default and always scores in. None chooses by the hardware.
    precision: str | None = None

    def open_backbone(self, options: ModelOptions, task: Task) -> Backbone:
        """Its `classifier` makes the `transformers` model that is trained."""
        raise NotImplementedError

    def open_backbones(self, options: ModelOptions, task: Task) -> list[Backbone]:
        return [self.open_backbone(options, task)]

    def load(self, run: Run, folder: Path, loader: Loader) -> Scorer:
        folds = [loader.classifier(run, own, self.precision or loader.precision) for own in run.model_folders(folder)]
        return lambda *chunk: np.mean([score(*chunk) for score in folds], axis=0, dtype=np.float64)


def kind_of(model: str) -> ModelKind:
    """The kind that a value of --model asks for."""
    return MODEL_KINDS.get(model) or next(kind for kind in MODEL_KINDS.values() if kind.is_default)
