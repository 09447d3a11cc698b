"""A probe: one linear head over frozen backbones' features and TF-IDF. The head is in `classic/probe_head.py`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from polarkit.data.in_memory import posts_from_texts
from polarkit.data.posts import Posts
from polarkit.data.preparation import prepare
from polarkit.models.classic.ngrams import count_ngrams
from polarkit.models.classic.probe_head import ProbeHead, ProbeInputs, fit_head
from polarkit.models.kind import EstimatorKind, Examples
from polarkit.models.loading import Encoded, Loader, Scorer, require_finite
from polarkit.models.neural.tokens import TokenStore
from polarkit.models.runs import Run
from polarkit.registry import MODEL_KINDS
from polarkit.settings.config import ModelOptions, RuntimeOptions
from polarkit.settings.values import listed_references
from polarkit.tasks import Task

if TYPE_CHECKING:
    from polarkit.models.neural.backbone import Backbone


@MODEL_KINDS.register
class Probe(EstimatorKind):
    """Each backbone reads each text once, however many folds there are, so it suits a CPU."""

    name = "probe"
    description = "Logistic regression over character n-grams and a frozen transformer"
    default_backbone = "sentence-transformers/LaBSE"
    is_pretrained = True
    balances_soft_labels = False
    fits_quickly = True

    def open_backbones(self, options: ModelOptions, task: Task) -> list["Backbone"]:
        from polarkit.models.neural.backbone import Backbone

        refs = listed_references(options.backbone or self.default_backbone)
        return [Backbone("--backbone", ref, options, task) for ref in refs]

    def featurizer(
        self,
        task: Task,
        preparation: str,
        runtime: RuntimeOptions,
        backbones: Mapping["Backbone", TokenStore],
        cache: Path,
    ) -> Callable[[Posts], ProbeInputs]:
        from polarkit.models.neural.features import Features

        features = [
            Features(backbone, tokens, runtime, backbone_folder(cache, number))
            for number, (backbone, tokens) in enumerate(backbones.items())
        ]
        names = posts_from_texts([label.replace("_", " ") for label in task.labels])
        name_states = functools.cache(lambda: np.hstack([own.of_others(names) for own in features]))

        def featurize(posts: Posts) -> ProbeInputs:
            inputs = _inputs([own.of(posts) for own in features], posts, preparation)
            return inputs._replace(name_states=name_states())

        return featurize

    def fit(self, examples: Examples) -> ProbeHead:
        return fit_head(examples)

    def fit_like(self, estimator: ProbeHead, examples: Examples) -> ProbeHead:
        return fit_head(examples, estimator.choices)

    def save_shared(self, backbones: Iterable["Backbone"], folder: Path) -> None:
        for number, backbone in enumerate(backbones):
            backbone.save(backbone.body(), backbone_folder(folder, number))

    def load_estimator(self, folder: Path, task: Task) -> ProbeHead:
        return ProbeHead.load(folder, task)

    def load(self, run: Run, folder: Path, loader: Loader) -> Scorer:
        from polarkit.models.neural.devices import own_device
        from polarkit.models.neural.pooling import Pooler, load_body

        heads = [self.load_estimator(fold, run.task) for fold in run.model_folders(folder)]
        # The heads were fitted on states that integers would blur.
        precision = None if loader.precision == "int8" else loader.precision
        precision = precision or ("fp32" if run.flags.get("precision") == "fp32" else None)
        poolers = []
        for own in takewhile(Path.is_dir, (backbone_folder(folder, number) for number in count())):
            key = loader.add_encoder(run, own)
            pad_id = loader.encoders[key].pad_id
            poolers.append((key, Pooler(load_body(own), pad_id, own_device(), precision, loader.budget)))

        def score(posts: Posts, encoded: Encoded) -> np.ndarray:
            inputs = _inputs([pooler.features(encoded[key]) for key, pooler in poolers], posts, run.preparation)
            return require_finite(np.mean([head.predict_proba(inputs, posts.langs) for head in heads], axis=0), folder)

        return score


def backbone_folder(run_folder: Path, number: int) -> Path:
    """One copy of each backbone serves all folds."""
    return run_folder / (f"backbone-{number + 1}" if number else "backbone")


def _inputs(states: list[np.ndarray], posts: Posts, preparation: str) -> ProbeInputs:
    return ProbeInputs(states[0] if len(states) == 1 else np.hstack(states), count_ngrams(prepare(posts, preparation)))
