"""Everything that train.py settles before it trains: the data, the models to train, their targets and settings."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polarkit.data.check import describe
from polarkit.data.copies import differ_as_copies
from polarkit.data.corpus import Corpus, read_unlabelled
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, concatenate, given_labels
from polarkit.data.probabilities import SPLITS
from polarkit.ensembling.members import load_member
from polarkit.ensembling.overlap import has_trained_on
from polarkit.errors import UserError
from polarkit.models.kind import EstimatorKind, NetworkKind, kind_of
from polarkit.models.language_id import Identifier
from polarkit.models.neural.tokens import TokenStore
from polarkit.models.runs import Run
from polarkit.settings.config import TrainConfig
from polarkit.settings.recorded import recorded
from polarkit.settings.values import Source
from polarkit.storage.records import RUN_RECORD
from polarkit.training.folds import plan_cross_validation, plan_folds
from polarkit.training.recipe import Recipe, resolve_defaults, resolve_targets

if TYPE_CHECKING:
    from polarkit.training.distillation import Teacher

# A smaller validation split is too small to judge a model by, and its labels are better spent on training.
SMALL_VALIDATION = 1000


class TrainingPlan:
    """A run's plan, made from its settings and its data."""

    def __init__(self, given: TrainConfig, corpus: Corpus, is_member: bool = False) -> None:
        """A member of --model auto that is an estimator is always cross-validated, and measures its learning curve."""
        self.is_member = is_member
        self.given = given
        self.kind = kind = kind_of(given.model)
        self.task = corpus.task.trusting_all_labels() if given.trust_all_labels else corpus.task
        # Other kinds carry too little from one language to another, and do better with the labels that there are.
        if kind.is_pretrained:
            self.task = self.task.doubting_parent(corpus.train.gold, corpus.train.langs)
        self.corpus = replace(corpus, task=self.task)
        self.fingerprint = corpus.fingerprint
        if given.unlabelled:
            self._add_unlabelled(given.unlabelled, given)
        targets, loss = resolve_targets(given, has_soft_labels=corpus.train.soft is not None)

        # Each pretrained model or file of word vectors that the kind starts from, with its tokens for all the rows.
        parts = [part for part in (corpus.train, corpus.validation, corpus.test, self.corpus.extra) if part]
        self.backbones = {
            backbone: TokenStore(backbone.encoder, concatenate(parts))
            for backbone in kind.open_backbones(given, self.task)
        }

        # The settings with their open choices made. A network's hyperparameters are in `recipe`.
        self.config = replace(
            given,
            targets=targets,
            loss=loss,
            lora=given.lora and kind.supports_lora,
            backbone=given.backbone or kind.default_backbone,
            max_length=max((own.encoder.limit for own in self.backbones), default=given.max_length),
        )
        self.recipe: Recipe | None = None
        if isinstance(kind, NetworkKind):
            ((backbone, tokens),) = self.backbones.items()
            # A few labels with many texts for the teacher are large data, and need its few epochs and large steps.
            rows = (
                concatenate([corpus.train, self.corpus.extra])
                if given.unlabelled and self.corpus.extra
                else corpus.train
            )
            model, lengths = (backbone.width, backbone.has_mlm_head), tokens.of(rows).lengths
            self.recipe = resolve_defaults(self.config, kind.recipe_defaults, self.task, *model, lengths)

        is_small = corpus.split_off_validation and len(corpus.validation) < SMALL_VALIDATION
        is_left_open = not (given.folds or given.refit or given.teacher or given.max_train_samples)
        if isinstance(kind, EstimatorKind) and (is_member or (kind.fits_quickly and is_small and is_left_open)):
            self.folds = plan_cross_validation(self.corpus, given.folds)
            self.config = replace(self.config, folds=None)
        else:
            self.folds = plan_folds(self.corpus, given.folds, given.refit)

    def check_backbones(self) -> None:
        """Out-of-fold scores mean nothing if the backbone is a run that has learnt those rows."""
        corpus = self.corpus
        for backbone in self.backbones if self.given.backbone and "train" in self.folds[0].scored else ():
            folder = Path(backbone.source)
            if (folder / RUN_RECORD).exists() and (folder / "probabilities").is_dir():
                same_data = Run.read(folder).data.get("fingerprint") == corpus.fingerprint
                labelled = concatenate([corpus.train, corpus.validation])
                if same_data or has_trained_on(load_member(backbone.source), labelled, self.task.labels):
                    raise UserError(
                        f"--backbone {backbone.ref} was trained on these very rows, so every score and threshold "
                        "would be wrong. Name a run that was trained on other data."
                    )

    def data_check(self) -> str:
        truncated = {
            name: max(tokens.truncated(getattr(self.corpus, name)) for tokens in self.backbones.values())
            for name in (SPLITS if self.backbones else ())
        }
        check = describe(self.corpus, truncated or None)
        if inner := self.folds[0].inner:
            check += f"\n- The model learns from validation too. Both splits are scored in {len(inner)} folds."
        return check

    def _add_unlabelled(self, source: Source, given: TrainConfig) -> None:
        texts, extra = read_unlabelled(source, self.corpus, given, given.max_unlabelled_samples), self.corpus.extra
        self.fingerprint += hashlib.sha256("\0".join(texts.texts).encode()).hexdigest()
        unnamed = texts.langs == UNKNOWN_LANGUAGE
        texts.langs[unnamed] = self.identifier.identify(texts.texts[unnamed])[0]
        self.corpus = replace(self.corpus, extra=concatenate([extra, texts]) if extra else texts)

    @property
    def base_model(self) -> str | None:
        """The backbone's Hub id. A local path means nothing to those who get the run."""
        return next((backbone.hub_id for backbone in self.backbones), None)

    @cached_property
    def most_texts(self) -> int:
        """The distinct texts of the model that learns from most."""
        return max(len(set(fold.train.texts)) for fold in self.folds)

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
        for backbone in self.backbones:
            settings["model"] += f" ({backbone.fingerprint()[:12]})"
        if self.teacher:
            settings["teacher"] += f" ({self.teacher.fingerprint[:12]})"
        return settings
