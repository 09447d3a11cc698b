"""Fitting one fold of a kind that needs no loop."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from polarkit.data.posts import Posts
from polarkit.data.splits import assign_folds
from polarkit.distributed import log_main
from polarkit.errors import UserError
from polarkit.models.kind import Estimator, EstimatorKind, Examples
from polarkit.training.base_rates import fit_shift, rare_sides
from polarkit.training.folds import CROSS_FITTED, FoldResult, FoldSpec, held_out_posts, scored_posts
from polarkit.training.plan import TrainingPlan

# With fewer held-out rows than these, folds of the training rows are held out too: to find a shift, and to calibrate.
ENOUGH_ROWS, ENOUGH_TO_CALIBRATE = 2000, 300
INNER_FOLDS = 5


def fit_estimator(
    plan: TrainingPlan, kind: EstimatorKind, featurize: Callable[[Posts], Any], fold: FoldSpec, folder: Path | None
) -> FoldResult:
    config, task, posts = plan.config, plan.task, fold.train
    # On soft labels bce is the default, and not the user's wish.
    tune_for_threshold = config.loss != "bce" or (kind.balances_soft_labels and config.targets == "soft")

    def examples(rows: Posts, targets: np.ndarray) -> Examples:
        return Examples(task, rows, featurize(rows), targets, config.seed, tune_for_threshold)

    def score(model: Estimator, rows: Posts) -> np.ndarray:
        return model.predict_proba(featurize(rows), rows.langs)

    log_main(f"Fitting {fold.name}." if config.folds else f"Fitting the {fold.name} on {len(posts):,} rows.")
    targets, flags = plan.labels(posts), task.mask_unreliable(posts.gold, posts.langs)
    if plan.teacher:
        targets, _, flags = plan.teacher.teach(posts, targets, config.teacher_weight)
    model = kind.fit(examples(posts, targets))

    @functools.cache
    def inner_folds() -> list[tuple[Estimator, np.ndarray]]:
        return _cross_fitted(lambda *own: kind.fit_like(model, examples(*own)), posts, targets)

    held_out = held_out_posts(plan.corpus, fold)
    picked = posts.column("picked")
    shift, sides = fold.shift, rare_sides(task, flags[~picked])
    skewed = bool(plan.teacher or (tune_for_threshold and picked.any()))
    if shift is None and (skewed or (tune_for_threshold and sides.any())):
        trials = [(model, held_out, task.mask_unreliable(held_out.gold, held_out.langs))]
        if plan.teacher or len(held_out) < ENOUGH_ROWS:
            trials = [(own, posts.take(rows), flags[rows]) for own, rows in inner_folds()] or trials

        def held_out_prob(shift: np.ndarray) -> np.ndarray:
            return np.concatenate([score(own.shifted(shift), rows) for own, rows, _ in trials])

        wanted = np.concatenate([own for _, _, own in trials])
        shift = fit_shift(task, held_out_prob, wanted, sides, skewed).tolist()

    def finished(estimator: Estimator) -> Estimator:
        return estimator.shifted(np.array(shift)) if shift else estimator

    final = finished(model)
    prob = {name: score(final, own) for name, own in scored_posts(plan.corpus, fold).items()}
    if not config.folds and not fold.is_refit and len(held_out) < ENOUGH_TO_CALIBRATE:
        prob[CROSS_FITTED] = np.full(targets.shape, np.nan, np.float32)
        for own, rows in inner_folds():
            prob[CROSS_FITTED][rows] = score(finished(own), posts.take(rows))
    if folder:
        final.save(folder)
    if folder and fold.number == 0:
        kind.save_shared(plan.backbone, folder)
    return FoldResult(prob, {}, shift)


def _cross_fitted(
    fit: Callable[[Posts, np.ndarray], Estimator], posts: Posts, targets: np.ndarray
) -> list[tuple[Estimator, np.ndarray]]:
    """Estimators that each left a fold out, with that fold's rows: as many as give enough rows."""
    trials: list[tuple[Estimator, np.ndarray]] = []
    # A few large groups can't be dealt into that many folds.
    with contextlib.suppress(UserError):
        folds = assign_folds(posts, INNER_FOLDS)
        for held in (folds == fold for fold in range(INNER_FOLDS)):
            if sum(len(rows) for _, rows in trials) < ENOUGH_ROWS:
                trials.append((fit(posts.take(~held), targets[~held]), np.flatnonzero(held & ~posts.column("picked"))))
    return trials
