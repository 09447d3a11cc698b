"""Training a kind that fits in one call."""

from pathlib import Path

from polarkit.data.preparation import prepare
from polarkit.models.kinds import classic_module
from polarkit.processes import say
from polarkit.training.jobs import Job, Result, scored_posts
from polarkit.training.study import Study


def train_classic(study: Study, job: Job, folder: Path | None) -> Result:
    args, posts = study.args, job.train
    say(f"Fitting the {job.name} on {len(posts):,} rows." if not args.folds else f"Fitting {job.name}.")
    targets = study.labels(posts)
    if args.teacher:
        # These kinds balance their classes themselves, so the teacher's thresholds are of no use to them.
        targets, _ = study.teacher.teach(posts, targets, args.teacher_weight)
    model = classic_module(study.kind).fit(posts, prepare(posts, args.text_preparation), targets, study.task, args.seed)
    if folder:
        model.save(folder)
    scored = scored_posts(study.corpus, job)
    return Result(
        {name: model.score(prepare(own, args.text_preparation), own.langs) for name, own in scored.items()}, {}
    )
