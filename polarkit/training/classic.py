"""Training a kind that fits in one call."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polarkit.data.posts import Posts
from polarkit.data.preparation import prepare
from polarkit.data.splits import assign_folds
from polarkit.errors import UserError
from polarkit.models.kinds import classic_module
from polarkit.processes import say
from polarkit.training.base_rates import fit_shift, rare_sides
from polarkit.training.jobs import Job, Result, held_out_posts, scored_posts
from polarkit.training.study import Study

if TYPE_CHECKING:
    from polarkit.training.features import Features

# From posts and targets, and with `like`, a fitted model whose settings are kept.
Fit = Callable[..., Any]
Score = Callable[[Any, Posts], np.ndarray]
# With fewer held-out rows than this, folds of the training rows are held out instead.
ENOUGH_ROWS = 2000
INNER_FOLDS = 5


def train_classic(study: Study, job: Job, folder: Path | None) -> Result:
    args = study.args

    def fit(posts: Posts, targets: np.ndarray, like: Any = None) -> Any:
        texts = prepare(posts, args.text_preparation)
        if like:
            return like.refitted(posts, texts, targets, args.seed)
        return classic_module(study.kind).fit(posts, texts, targets, study.task, args.seed)

    def score(model: Any, posts: Posts) -> np.ndarray:
        return model.score(prepare(posts, args.text_preparation), posts.langs)

    # These kinds balance their classes even on votes, where bce is the default and not the user's wish.
    return _train(study, job, folder, fit, score, deciding=args.loss != "bce" or args.targets == "soft")


def train_probe(study: Study, job: Job, folder: Path | None, features: "Features") -> Result:
    from polarkit.models import probe

    deciding = study.args.loss != "bce"

    def fit(posts: Posts, targets: np.ndarray, like: Any = None) -> Any:
        return probe.fit(features.of(posts), posts.langs, targets, study.task, deciding)

    def score(model: Any, posts: Posts) -> np.ndarray:
        return model.score(features.of(posts), posts.langs)

    result = _train(study, job, folder, fit, score, deciding)
    if folder and job.fold == 0:
        features.save_backbone(folder / probe.BACKBONE_FOLDER)
    return result


def _train(study: Study, job: Job, folder: Path | None, fit: Fit, score: Score, deciding: bool) -> Result:
    """`deciding` asks for probabilities that are best cut at 0.5."""
    args, task, posts = study.args, study.task, job.train
    say(f"Fitting the {job.name} on {len(posts):,} rows." if not args.folds else f"Fitting {job.name}.")
    targets, flags = study.labels(posts), task.trusted(posts.gold, posts.langs)
    if args.teacher:
        targets, _, flags = study.teacher.teach(posts, targets, args.teacher_weight)
    model = fit(posts, targets)

    shift, sides = job.shift, rare_sides(task, flags)
    if shift is None and (args.teacher or (deciding and sides.any())):
        held_out = held_out_posts(study.corpus, job)
        trials = [(model, held_out, task.trusted(held_out.gold, held_out.langs))]
        if args.teacher or len(held_out) < ENOUGH_ROWS:
            trials = _cross_fitted(partial(fit, like=model), posts, targets, flags) or trials

        def held_out_prob(shift: np.ndarray) -> np.ndarray:
            return np.concatenate([score(own.shifted(shift), rows) for own, rows, _ in trials])

        wanted = np.concatenate([own for _, _, own in trials])
        shift = fit_shift(task, held_out_prob, wanted, sides, taught=bool(args.teacher)).tolist()
    if shift:
        model = model.shifted(np.array(shift))
    if folder:
        model.save(folder)
    return Result({name: score(model, own) for name, own in scored_posts(study.corpus, job).items()}, {}, shift)


def _cross_fitted(
    fit: Fit, posts: Posts, targets: np.ndarray, flags: np.ndarray
) -> list[tuple[Any, Posts, np.ndarray]]:
    """Models that each left a fold out, with its rows and their flags: as many as give enough rows."""
    trials: list[tuple[Any, Posts, np.ndarray]] = []
    # A few large groups can't be dealt into that many folds.
    with contextlib.suppress(UserError):
        folds = assign_folds(posts, INNER_FOLDS)
        for held in (folds == fold for fold in range(INNER_FOLDS)):
            if sum(len(rows) for _, rows, _ in trials) < ENOUGH_ROWS:
                trials.append((fit(posts.take(~held), targets[~held]), posts.take(held), flags[held]))
    return trials
