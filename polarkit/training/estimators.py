"""Fitting one fold of a kind that needs no loop."""

import contextlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polarkit.data.posts import Posts
from polarkit.data.splits import assign_folds
from polarkit.deadline import OutOfTime, require_time
from polarkit.distributed import log_main
from polarkit.errors import UserError
from polarkit.evaluation.thresholds import has_few_examples
from polarkit.models.kind import Estimator, EstimatorKind, Examples
from polarkit.training.base_rates import fit_shift, rare_sides
from polarkit.training.folds import CROSS_FITTED, USUAL_FOLDS, FoldResult, FoldSpec, held_out_posts, scored_posts
from polarkit.training.learning_curve import half_of, is_enough_for_curve, measure_gain
from polarkit.training.plan import TrainingPlan

# With fewer held-out rows than these, folds of the training rows are held out too: to find a shift, and to calibrate.
ENOUGH_ROWS, ENOUGH_TO_CALIBRATE = 2000, 300


class Trial(NamedTuple):
    """An estimator that left out some of a fold's training rows, and their numbers."""

    model: Estimator
    rows: np.ndarray


def fit_estimator(
    plan: TrainingPlan, kind: EstimatorKind, featurize: Callable[[Posts], Any], fold: FoldSpec, folder: Path | None
) -> FoldResult:
    config, corpus = plan.config, plan.corpus
    log_main(f"Fitting {fold.name}." if config.folds else f"Fitting the {fold.name} on {len(fold.train):,} rows.")
    fit = EstimatorFit(plan, kind, featurize, fold)
    shift = fit.find_shift() if fold.shift is None else fold.shift
    final = _shifted(fit.model, shift)
    scored = scored_posts(corpus, fold)
    prob = {name: fit.score(final, own) for name, own in scored.items() if name == "test" or not fold.inner}
    history = {}
    if fold.inner:
        held_out = fit.cross_fitted(fit.trials, shift)[: len(corpus.train) + len(corpus.validation)]
        prob["train"], prob["validation"] = np.split(held_out, [len(corpus.train)])
        # The curve only gives advice, which is not worth losing the member for.
        with contextlib.suppress(OutOfTime):
            if plan.is_member:
                history = {"learning_curve": fit.learning_curve(held_out)}
    elif not config.folds and not fold.is_refit and len(fit.held_out) < ENOUGH_TO_CALIBRATE:
        prob[CROSS_FITTED] = fit.cross_fitted(fit.trials, shift)
    if folder:
        final.save(folder)
    if folder and fold.number == 0:
        kind.save_shared(plan.backbones, folder)
    return FoldResult(prob, history, shift)


class EstimatorFit:
    """One fold's estimator, and others like it that show how it does on rows that it has not seen."""

    def __init__(
        self, plan: TrainingPlan, kind: EstimatorKind, featurize: Callable[[Posts], Any], fold: FoldSpec
    ) -> None:
        self.plan, self.kind, self.featurize, self.fold = plan, kind, featurize, fold
        config, posts = plan.config, fold.train
        # On soft labels bce is the default, and not the user's wish.
        self.tune_for_threshold = config.loss != "bce" or (kind.balances_soft_labels and config.targets == "soft")
        self.targets, self.flags = plan.labels(posts), plan.task.mask_unreliable(posts.gold, posts.langs)
        if plan.teacher:
            self.targets, _, self.flags = plan.teacher.teach(posts, self.targets, config.teacher_weight)
        self.held_out = held_out_posts(plan.corpus, fold)
        self.model = kind.fit(self._examples(posts, self.targets))

    def score(self, model: Estimator, posts: Posts) -> np.ndarray:
        return model.predict_proba(self.featurize(posts), posts.langs)

    @cached_property
    def trials(self) -> list[Trial]:
        """The fold's own `inner` ones, or else as many as give enough rows."""
        if self.fold.inner:
            return [self._planned_trial(inner, inner.train) for inner in self.fold.inner]
        posts, trials = self.fold.train, list[Trial]()
        # A few large groups can't be dealt into that many folds.
        with contextlib.suppress(UserError):
            folds = assign_folds(posts, USUAL_FOLDS)
            for held in (folds == fold for fold in range(USUAL_FOLDS)):
                if sum(len(trial.rows) for trial in trials) < ENOUGH_ROWS:
                    model = self._fit_again(posts.take(~held), self.targets[~held])
                    trials.append(Trial(model, np.flatnonzero(held & ~posts.column("picked"))))
        return trials

    def learning_curve(self, with_all: np.ndarray) -> dict[str, Any]:
        """`with_all` holds the scores of `trials`, which are compared with those from half of their rows."""
        halves: list[Trial] = []
        for inner in self.fold.inner:
            halves.append(self._planned_trial(inner, half_of(inner.train)))
            rows = np.sort(np.concatenate([trial.rows for trial in halves]))
            if is_enough_for_curve(self.flags[rows]):
                break
        with_half = self.cross_fitted(halves, self.find_shift(halves))
        return measure_gain(self.plan.task, self.fold.train.take(rows), with_half[rows], with_all[rows])

    def cross_fitted(self, trials: list[Trial], shift: list[float] | None) -> np.ndarray:
        """A score for each training row that a trial left out, and NaN for the rest."""
        prob = np.full(self.targets.shape, np.nan, np.float32)
        for model, rows in trials:
            prob[rows] = self.score(_shifted(model, shift), self.fold.train.take(rows))
        return prob

    def find_shift(self, trials: list[Trial] | None = None) -> list[float] | None:
        """For the estimator, or else for the given trials."""
        task, teacher, posts = self.plan.task, self.plan.teacher, self.fold.train
        picked = posts.column("picked")
        sides = rare_sides(task, self.flags[~picked])
        few = has_few_examples(task, self.flags[~picked]) & self.tune_for_threshold
        skewed = bool(teacher or (self.tune_for_threshold and picked.any()))
        if not (skewed or few.any()):
            return None
        if not trials and (teacher or len(self.held_out) < ENOUGH_ROWS):
            trials = self.trials
        judged = [(model, posts.take(rows), self.flags[rows]) for model, rows in trials or ()] or [
            (self.model, self.held_out, task.mask_unreliable(self.held_out.gold, self.held_out.langs))
        ]
        inputs = [(model, self.featurize(own), own.langs) for model, own, _ in judged]

        def held_out_prob(shift: np.ndarray) -> np.ndarray:
            return np.concatenate([model.shifted(shift).predict_proba(own, langs) for model, own, langs in inputs])

        wanted = np.concatenate([flags for _, _, flags in judged])
        return fit_shift(task, held_out_prob, wanted, sides, skewed, matched=few).tolist()

    def _planned_trial(self, inner: FoldSpec, posts: Posts) -> Trial:
        """For one of the `inner` folds, fitted on `posts` of its training rows."""
        rows = np.r_[inner.scored["train"], len(self.plan.corpus.train) + inner.scored["validation"]]
        return Trial(self._fit_again(posts, self.plan.labels(posts)), rows)

    def _examples(self, posts: Posts, targets: np.ndarray) -> Examples:
        plan, config, inputs = self.plan, self.plan.config, self.featurize(posts)
        return Examples(
            plan.task, posts, inputs, targets, config.seed, self.tune_for_threshold, plan.most_texts, config.precision
        )

    def _fit_again(self, posts: Posts, targets: np.ndarray) -> Estimator:
        require_time()
        return self.kind.fit_like(self.model, self._examples(posts, targets))


def _shifted(model: Estimator, shift: list[float] | None) -> Estimator:
    return model.shifted(np.array(shift)) if shift else model
