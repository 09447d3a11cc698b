"""Everything that train.py settles before it trains: the data, the models to train, their targets and settings."""

import argparse
import hashlib
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from polarkit.data.check import describe
from polarkit.data.copies import differ_as_copies
from polarkit.data.corpus import load_corpus, read_unlabelled
from polarkit.data.flags import Columns
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, concatenate
from polarkit.errors import UserError
from polarkit.models.kinds import CLASSIC, NETWORKS, kind_of
from polarkit.models.language_id import Identifier
from polarkit.models.tokens import TokenStore
from polarkit.probabilities import SPLITS
from polarkit.processes import say
from polarkit.training.jobs import plan_jobs
from polarkit.training.recipe import derive

# These say where and how a run is carried out, and may change when it is continued.
INCIDENTAL = {
    *("output_dir", "overwrite_output_dir", "dry_run", "report_to", "logging_steps", "save_steps"),
    *("push_to_hub", "hub_model_id", "hub_public", "hub_overwrite"),
    *("precision", "max_tokens_per_batch", "gradient_checkpointing", "torch_compile", "fast_path"),
}
PATHS = ("data", "model", "backbone", "teacher", "word_vectors", "extra_train", "unlabelled")


class Study:
    """A run's plan, made from its flags and its data."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.kind = kind_of(args.model)
        corpus = load_corpus(args)
        if args.trust_all_labels:
            corpus = replace(corpus, task=replace(corpus.task, unreliable_cells=()))
        self.corpus, self.task = corpus, corpus.task
        self.fingerprint = corpus.fingerprint
        if args.unlabelled:
            texts = read_unlabelled(args.unlabelled, corpus, Columns.from_args(args))
            self.fingerprint += hashlib.sha256("\0".join(texts.texts).encode()).hexdigest()
            unnamed = texts.langs == UNKNOWN_LANGUAGE
            texts.langs[unnamed] = self.identifier.identify(texts.texts[unnamed])[0]
            self.corpus = corpus = replace(corpus, extra=concatenate([corpus.extra, texts]) if corpus.extra else texts)
        if args.targets == "soft" and corpus.train.soft is None:
            raise UserError("--targets soft needs annotators' votes or labels between 0 and 1, and this data has none.")
        args.targets = args.targets or ("hard" if corpus.train.soft is None else "soft")
        # A weighted loss would push the probabilities away from the votes.
        args.loss = args.loss or ("bce" if args.targets == "soft" else "balanced")

        truncated = None
        if self.kind not in CLASSIC:
            from polarkit.training.backbone import Backbone

            self.backbone = Backbone(args, self.task)
            parts = [corpus.train, corpus.validation, corpus.test, corpus.extra]
            self.tokens = TokenStore(self.backbone.encoder, concatenate([part for part in parts if part]))
            lengths = self.tokens.of(corpus.train).lengths
            if self.kind in NETWORKS:
                derive(args, self.task, self.backbone.width, self.backbone.has_word_head, lengths)
            truncated = {name: self.tokens.truncated(getattr(corpus, name)) for name in SPLITS}
        say(describe(corpus, truncated))
        self.jobs = plan_jobs(corpus, args.folds, args.refit)

    @cached_property
    def identifier(self) -> Identifier:
        return Identifier.fit(self.corpus.train)

    def check_teacher(self) -> None:
        """The last job trains on the most rows."""
        if self.args.teacher:
            self.teacher.check(self.jobs[-1].train)

    @cached_property
    def teacher(self) -> Any:
        from polarkit.training.teacher import Teacher

        return Teacher(self.args.teacher, self.task)

    def labels(self, posts: Posts) -> np.ndarray:
        soft = posts.column("soft") if self.args.targets == "soft" else posts.gold
        return self.task.trusted(np.where(np.isnan(soft), posts.gold, soft), posts.langs)

    def flags(self) -> dict[str, Any]:
        """As the run records them. The record is shared, so a local path is cut to its last name."""
        flags = {name: value for name, value in vars(self.args).items() if name not in INCIDENTAL}
        for name in PATHS:
            if flags[name] and os.path.exists(path := os.path.expanduser(flags[name])):
                flags[name] = Path(os.path.abspath(path)).name
        return flags

    def settings(self) -> dict[str, Any]:
        """What must stay the same for a run to be continued. The data may move, but not change."""
        settings = {**self.flags(), "data": self.fingerprint}
        if self.args.folds and differ_as_copies(concatenate(self.corpus.shared or self.corpus.unsampled[:2])):
            # Earlier releases dealt such rows into other folds, so what they finished belongs to other rows.
            settings["data"] += " with copies"
        if self.kind not in CLASSIC:
            settings["model"] += f" ({self.backbone.fingerprint()[:12]})"
        if self.args.teacher:
            settings["teacher"] += f" ({self.teacher.fingerprint[:12]})"
        return settings
