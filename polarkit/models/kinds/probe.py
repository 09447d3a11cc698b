"""A probe: one small head over frozen backbones' features and TF-IDF. The head is in `classic/probe_head.py`."""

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
from polarkit.models.neural.scoring import strongest, text_outputs
from polarkit.models.neural.tokens import TokenStore
from polarkit.models.runs import Run
from polarkit.registry import MODEL_KINDS
from polarkit.settings.config import ModelOptions, RuntimeOptions
from polarkit.settings.values import listed_references
from polarkit.tasks import Task

if TYPE_CHECKING:
    from polarkit.models.neural.backbone import Backbone
    from polarkit.models.portable.exporter import Exporter
    from polarkit.models.portable.graph import Value


@MODEL_KINDS.register
class Probe(EstimatorKind):
    """Each backbone reads each text once, however many folds there are, so it suits a CPU."""

    name = "probe"
    description = "A classifier over character n-grams and a frozen transformer"
    default_backbone = "sentence-transformers/LaBSE"
    is_pretrained = True
    can_export = True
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
        heads = [self.load_estimator(fold, run.task) for fold in run.model_folders(folder)]
        precision = loader.precision or ("fp32" if run.flags.get("precision") == "fp32" else None)
        networks = [loader.add_network(run, own, precision, pooled=True) for own in stored_backbones(folder)]

        def score(posts: Posts, encoded: Encoded) -> np.ndarray:
            # Tokenizers differ in how many windows a text fills. The n-grams are always those of the whole text.
            windows = np.max([encoded[key].windows for _, key in networks], axis=0)
            states = [text_outputs(own, encoded[key])[_nearest(encoded[key].windows, windows)] for own, key in networks]
            inputs = _inputs(states, posts, run.preparation)._replace(windows=windows)
            prob = np.mean([head.predict_proba(inputs, posts.langs) for head in heads], axis=0)
            return strongest(run.task, require_finite(prob, folder), windows, run.data.get("rates"))

        return score

    def export(self, run: Run, folder: Path, exporter: "Exporter") -> list["Value"]:
        from polarkit.models.portable.probe_graph import head_logits

        heads = [self.load_estimator(fold, run.task) for fold in run.model_folders(folder)]
        states = [exporter.add_network(own, True, number) for number, own in enumerate(stored_backbones(folder))]
        logits = head_logits(exporter.graph, heads, exporter.graph.Concat(*states, axis=1))
        return list(map(exporter.as_classes, logits))


def backbone_folder(run_folder: Path, number: int) -> Path:
    """One copy of each backbone serves all folds."""
    return run_folder / (f"backbone-{number + 1}" if number else "backbone")


def stored_backbones(run_folder: Path) -> list[Path]:
    return list(takewhile(Path.is_dir, (backbone_folder(run_folder, number) for number in count())))


def _nearest(own: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Texts have `own` windows each. For each of `wanted` windows instead, the row of the one at the same place."""
    texts = np.repeat(np.arange(len(own)), wanted)
    places = (np.arange(len(texts)) - (np.cumsum(wanted) - wanted)[texts]) / np.maximum(wanted - 1, 1)[texts]
    return (np.cumsum(own) - own)[texts] + np.rint(places * (own - 1)[texts]).astype(np.int64)


def _inputs(states: list[np.ndarray], posts: Posts, preparation: str) -> ProbeInputs:
    return ProbeInputs(states[0] if len(states) == 1 else np.hstack(states), count_ngrams(prepare(posts, preparation)))
