"""The members that suit the data and the hardware, cheapest first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from polarkit.data.languages import normalise
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.models.kind import kind_of
from polarkit.models.kinds.probe import Probe
from polarkit.models.kinds.tfidf import Tfidf
from polarkit.settings.config import MINILM, ModelOptions, TrainConfig
from polarkit.settings.values import listed_references

MPNET = "sentence-transformers/paraphrase-multilingual-mpnet-base-v2"
# Those that its model card lists. MiniLM has the same, and LaBSE about twice as many.
MPNET_LANGUAGES = (
    "ar bg ca cs da de el en es et fa fi fr gl gu he hi hr hu hy id it ja ka ko ku lt lv mk mn mr ms my nb nl pl pt ro "
    "ru sk sl sq sr sv th tr uk ur vi zh"
)
# With a larger share of the rows in other languages, LaBSE is the probe that the time must be enough for.
MOST_UNCOVERED = 0.25
# Each further member slows down all scoring, and with fewer rows than this it gains too little to repay that.
ROWS_FOR_MORE = 1000
# Bytes that a GPU needs to fine-tune XLM-R-large.
LARGE_GPU = 12 << 30


@dataclass(frozen=True)
class Choice:
    """A member that may be trained."""

    # Its folder's name.
    name: str
    model: str
    backbone: str | None = None
    # Whether a fault in it ends the command. The result is sound without any other member.
    is_essential: bool = False

    def config(self, given: TrainConfig, folds: int | None) -> TrainConfig:
        if given.precision == "int8" and kind_of(self.model).trains_in_steps:
            given = replace(given, precision=None)
        return replace(given, model=self.model, backbone=self.backbone, folds=folds, refit=True, time_limit=None)


# It needs no download and takes seconds, so there is a result whatever the limit.
FIRST = Choice("tfidf", Tfidf.name)


def further_members(backbone: str | None, langs: np.ndarray, gpu_memory: int) -> Iterator[list[Choice]]:
    """For each, its choices from the best to the cheapest. The first that fits into the time left is trained."""
    yield from [[Choice("probe", Probe.name, backbone, is_essential=True)]] if backbone else _usual_probes(langs)
    if not gpu_memory and len(langs) < ROWS_FOR_MORE:
        return
    if backbone:
        # The folder's absolute path, since a name such as `probe` would be taken for a kind.
        first = listed_references(backbone)[0]
        yield [Choice("fine-tuned", str(Path(first).absolute()) if Path(first).exists() else first)]
    else:
        large = [Choice("xlm-roberta-large", ModelOptions.model)] if gpu_memory >= LARGE_GPU else []
        yield [*large, Choice("fine-tuned-minilm", MINILM)]


def _usual_probes(langs: np.ndarray) -> list[list[Choice]]:
    labse = [Choice("probe-labse", Probe.name, Probe.default_backbone)]
    mpnet = [
        Choice("probe-mpnet", Probe.name, MPNET, is_essential=True),
        Choice("probe-minilm", Probe.name, MINILM, is_essential=True),
    ]
    if len(langs) < ROWS_FOR_MORE:
        return [mpnet]
    covered = {UNKNOWN_LANGUAGE, *map(normalise, MPNET_LANGUAGES.split())}
    uncovered = np.mean([lang not in covered for lang in langs])
    return [labse, mpnet] if uncovered > MOST_UNCOVERED else [mpnet, labse]
