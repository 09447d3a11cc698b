"""The models that one run trains, and which rows each may score: never one that it trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polarkit.data.corpus import Corpus
from polarkit.data.posts import Posts, concatenate
from polarkit.data.probabilities import SPLITS, Probabilities
from polarkit.ensembling.rates import Tilt
from polarkit.errors import UserError

# A key of `FoldResult.prob`, for the fold's own training rows. Models that each left some out have scored them, and
# the rest are NaN.
CROSS_FITTED = "cross-fitted"
USUAL_FOLDS = 5


@dataclass(frozen=True)
class FoldSpec:
    """One model to train."""

    name: str
    train: Posts
    # Whether the validation split chooses the epoch. If not, the last one is kept.
    validates: bool
    # By split, the rows that go into the probability dataset.
    scored: dict[str, np.ndarray]
    # Its place in the run, or None for a model that is not kept.
    number: int | None = 0
    # What to add to its logits, where it has no held-out rows to find that on. See `base_rates`.
    shift: list[float] | None = None
    # Whether it is the second model of --refit, which takes its epochs and its shift from the first.
    is_refit: bool = False
    # Where it trains on train and validation both: the models that score those rows for it, and are not kept.
    inner: tuple["FoldSpec", ...] = ()


@dataclass(frozen=True)
class FoldResult:
    """What a finished fold leaves besides its model."""

    # By split, for the fold's `scored` rows.
    prob: dict[str, np.ndarray]
    history: dict
    shift: list[float] | None = None
    tilt: Tilt | None = None


def plan_folds(corpus: Corpus, folds: int | None, refit: bool) -> list[FoldSpec]:
    train, validation = corpus.train, corpus.validation
    every = {name: np.arange(len(getattr(corpus, name))) for name in ("validation", "test")}
    pool = concatenate([train, validation]) if refit else train
    nothing = train.take(slice(0))
    if not folds:
        first = corpus.training_rows(train, nothing)
        if not refit:
            return [FoldSpec("model", first, True, every)]
        return [
            FoldSpec("first model", first, True, {"validation": every["validation"]}, None),
            FoldSpec("refit", corpus.training_rows(pool, nothing), False, {"test": every["test"]}, is_refit=True),
        ]
    specs, fold_of = [], corpus.folds(pool, folds)
    for number in range(folds):
        held = np.flatnonzero(fold_of == number)
        scored = {**every, "train": held[held < len(train)]}
        if refit:
            scored["validation"] = held[held >= len(train)] - len(train)
        own = corpus.training_rows(pool.take(fold_of != number), pool.take(held))
        specs.append(FoldSpec(f"fold {number + 1} of {folds}", own, not refit, scored, number))
    return specs


def plan_cross_validation(corpus: Corpus, folds: int | None) -> list[FoldSpec]:
    """One model for all labelled rows, which are scored in the folds of `--folds K --refit`."""
    try:
        inner = tuple(plan_folds(corpus, folds or USUAL_FOLDS, refit=True))
    except UserError:
        if folds:
            raise
        # A few large groups can't be dealt into that many folds, but validation shows that there are two.
        inner = tuple(plan_folds(corpus, 2, refit=True))
    pool = concatenate([corpus.train, corpus.validation])
    rows = corpus.training_rows(pool, pool.take(slice(0)))
    every = {name: np.arange(len(getattr(corpus, name))) for name in SPLITS}
    return [FoldSpec("cross-validated model", rows, False, every, inner=inner)]


def scored_posts(corpus: Corpus, fold: FoldSpec) -> dict[str, Posts]:
    return {name: getattr(corpus, name).take(rows) for name, rows in fold.scored.items() if len(rows)}


def held_out_posts(corpus: Corpus, fold: FoldSpec) -> Posts:
    """The rows that the fold's model has not trained on and may be adjusted by, which test rows never are."""
    parts = [posts for name, posts in scored_posts(corpus, fold).items() if name != "test" and not fold.inner]
    return concatenate(parts or [corpus.train.take(slice(0))])


def average_folds(corpus: Corpus, folds: Sequence[FoldSpec], results: Sequence[FoldResult]) -> dict[str, Probabilities]:
    """For each row that was scored, the mean over the models that scored it."""
    splits = {}
    for name in SPLITS:
        posts = getattr(corpus, name)
        total, count = np.zeros(posts.gold.shape), np.zeros(len(posts))
        for fold, result in zip(folds, results, strict=True):
            if name in result.prob:
                total[fold.scored[name]] += result.prob[name]
                count[fold.scored[name]] += 1
        if (rows := np.flatnonzero(count)).size:
            splits[name] = Probabilities.of(posts.take(rows), corpus.task.labels, total[rows] / count[rows, None])
    return splits
