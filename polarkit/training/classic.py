"""Training a kind that fits in one call."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from polarkit.data.preparation import prepare
from polarkit.models.kinds import classic_module
from polarkit.processes import say
from polarkit.training.jobs import Job, Result, scored_posts
from polarkit.training.study import Study

if TYPE_CHECKING:
    from polarkit.training.features import Features


def train_classic(study: Study, job: Job, folder: Path | None) -> Result:
    args, posts, targets = study.args, job.train, _begin(study, job)
    model = classic_module(study.kind).fit(posts, prepare(posts, args.text_preparation), targets, study.task, args.seed)
    if folder:
        model.save(folder)
    scored = scored_posts(study.corpus, job)
    return Result(
        {name: model.score(prepare(own, args.text_preparation), own.langs) for name, own in scored.items()}, {}
    )


def train_probe(study: Study, job: Job, folder: Path | None, features: "Features") -> Result:
    from polarkit.models import probe

    targets = _begin(study, job)
    model = probe.fit(features.of(job.train), job.train.langs, targets, study.task, study.args.loss != "bce")
    if folder:
        model.save(folder)
        if job.fold == 0:
            features.save_backbone(folder / probe.BACKBONE_FOLDER)
    scored = scored_posts(study.corpus, job)
    return Result({name: model.score(features.of(own), own.langs) for name, own in scored.items()}, {})


def _begin(study: Study, job: Job) -> np.ndarray:
    """Announce the job, and give its targets."""
    args, posts = study.args, job.train
    say(f"Fitting the {job.name} on {len(posts):,} rows." if not args.folds else f"Fitting {job.name}.")
    targets = study.labels(posts)
    if args.teacher:
        # These kinds balance their classes themselves, so the teacher's thresholds are of no use to them.
        targets, _ = study.teacher.teach(posts, targets, args.teacher_weight)
    return targets
