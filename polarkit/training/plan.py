"""Everything that train.py settles before it trains: the data, the models to train, their targets and settings."""

import hashlib
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from polarkit.data.check import describe
from polarkit.data.copies import differ_as_copies
from polarkit.data.corpus import load_corpus, read_unlabelled
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, concatenate, given_labels
from polarkit.data.probabilities import SPLITS
from polarkit.distributed import log_main
from polarkit.models.kind import NetworkKind, kind_of
from polarkit.models.language_id import Identifier
from polarkit.models.neural.tokens import TokenStore
from polarkit.settings.config import TrainConfig
from polarkit.settings.recorded import recorded
from polarkit.settings.values import Source
from polarkit.training.folds import plan_folds
from polarkit.training.recipe import Recipe, resolve_defaults, resolve_targets

if TYPE_CHECKING:
    from polarkit.training.distillation import Teacher


class TrainingPlan:
    """A run's plan, made from its settings and its data. Making one prints the data check."""

    def __init__(self, given: TrainConfig) -> None:
        self.kind = kind = kind_of(given.model)
        corpus = load_corpus(given)
        self.task = corpus.task.trusting_all_labels() if given.trust_all_labels else corpus.task
        self.corpus = replace(corpus, task=self.task)
        self.fingerprint = corpus.fingerprint
        if given.unlabelled:
            self._add_unlabelled(given.unlabelled, given)
        targets, loss = resolve_targets(given, has_soft_labels=corpus.train.soft is not None)

        # Only the kinds that start from a pretrained model or from word vectors have these two.
        self.backbone = kind.open_backbone(given, self.task)
        self.tokens: TokenStore | None = None
        truncated = None
        if self.backbone:
            parts = [corpus.train, corpus.validation, corpus.test, self.corpus.extra]
            self.tokens = TokenStore(self.backbone.encoder, concatenate([part for part in parts if part]))
            truncated = {name: self.tokens.truncated(getattr(corpus, name)) for name in SPLITS}

        # The settings with their open choices made. A network's hyperparameters are in `recipe`.
        self.config = replace(
            given,
            targets=targets,
            loss=loss,
            lora=given.lora and kind.supports_lora,
            backbone=given.backbone or kind.default_backbone,
            max_length=self.backbone.encoder.limit if self.backbone else given.max_length,
        )
        self.recipe: Recipe | None = None
        if isinstance(kind, NetworkKind) and self.backbone and self.tokens:
            model = (self.backbone.width, self.backbone.has_mlm_head)
            lengths = self.tokens.of(corpus.train).lengths
            self.recipe = resolve_defaults(self.config, kind.recipe_defaults, self.task, *model, lengths)
        log_main(describe(self.corpus, truncated))
        self.folds = plan_folds(self.corpus, given.folds, given.refit)

    def _add_unlabelled(self, source: Source, given: TrainConfig) -> None:
        texts, extra = read_unlabelled(source, self.corpus, given), self.corpus.extra
        self.fingerprint += hashlib.sha256("\0".join(texts.texts).encode()).hexdigest()
        unnamed = texts.langs == UNKNOWN_LANGUAGE
        texts.langs[unnamed] = self.identifier.identify(texts.texts[unnamed])[0]
        self.corpus = replace(self.corpus, extra=concatenate([extra, texts]) if extra else texts)

    @cached_property
    def identifier(self) -> Identifier:
        return Identifier.fit(self.corpus.train)

    @cached_property
    def teacher(self) -> "Teacher | None":
        if not self.config.teacher:
            return None
        from polarkit.training.distillation import Teacher

        return Teacher(self.config.teacher, self.task)

    def labels(self, posts: Posts) -> np.ndarray:
        soft = posts.soft if self.config.targets == "soft" else None
        return self.task.mask_unreliable(given_labels(posts.gold, soft), posts.langs)

    def flags(self) -> dict[str, Any]:
        """As the run records them."""
        return recorded(self.config) | (recorded(self.recipe) if self.recipe else {})

    def settings(self) -> dict[str, Any]:
        """What must stay the same for a run to be continued. The data may move, but not change."""
        settings = {**self.flags(), "data": self.fingerprint}
        if self.config.folds and differ_as_copies(concatenate(self.corpus.shared or self.corpus.unsampled[:2])):
            # Earlier releases dealt such rows into other folds, so what they finished belongs to other rows.
            settings["data"] += " with copies"
        if self.backbone:
            settings["model"] += f" ({self.backbone.fingerprint()[:12]})"
        if self.teacher:
            settings["teacher"] += f" ({self.teacher.fingerprint[:12]})"
        return settings
