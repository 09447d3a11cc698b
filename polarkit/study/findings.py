"""What a study finds: every label's share in each group and over all posts, and how the model did on the sample."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from polarkit.data.grouping import Groups
from polarkit.errors import UserError
from polarkit.study.answers import Answers
from polarkit.study.estimator import Estimate, Labelled, estimate, levels_of, wilson
from polarkit.study.scored import ScoredTable
from polarkit.study.sheet import free_names

COLUMNS = ("label", "posts", "labelled", "share", "low", "high")
# A group that is due this many of the answers is weighted to its known size.
ENOUGH_TO_WEIGH = 10
# Groups without answers that hold this many standard errors more posts than chance would leave out were passed over.
PASSED_OVER = 4.0
# A sample whose mean lies this many standard errors from that of all posts was not drawn from them at random.
UNLIKE = 4.5
NO_RANDOM_SAMPLE = (
    "The labelled posts are no random sample of {name}: their probabilities or their places in it differ too much from "
    "the rest. Restore any rows or `chance` column that were deleted, and give the table that the sample was drawn "
    "from. If it covers only some sources or dates, name that column in --by."
)


class Rate(NamedTuple):
    """A precision or a recall, with its interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class LabelFinding:
    """One label's results."""

    label: str
    overall: Estimate
    by_group: Estimate
    # The share of all posts that lie in groups which the labellers passed over.
    passed_over: float
    # What the model alone says: its mean probability, and the share that it flags.
    model_mean: float
    flagged: float
    precision: Rate | None
    recall: Rate | None

    @property
    def is_partly_unchecked(self) -> bool:
        return not self.by_group.labelled.all()


def find_shares(scored: ScoredTable, answers: Answers, groups: Groups) -> list[LabelFinding]:
    findings = [_find(scored, answers, groups.codes, column) for column in range(len(scored.labels))]
    if scored.is_exclusive:
        overall, by_group = (
            _adding_to_one([getattr(own, name) for own in findings]) for name in ("overall", "by_group")
        )
        return [replace(own, overall=a, by_group=b) for own, a, b in zip(findings, overall, by_group, strict=True)]
    return findings


def shares_table(scored: ScoredTable, findings: list[LabelFinding]) -> pa.Table:
    """For each label, a row for each group and then one for all posts."""
    names = free_names(scored.grouping.names, COLUMNS)
    keys: list[tuple[str | None, ...]] = [*(scored.groups.keys if names else ()), (None,) * len(names)]
    sizes = [*(np.bincount(scored.groups.codes) if names else ()), len(scored)]
    parts = [part for own in findings for part in ((own.by_group, own.overall) if names else (own.overall,))]
    by = {name: pa.array([key[place] for key in keys] * len(findings), pa.string()) for place, name in enumerate(names)}
    figures = {name: np.concatenate([getattr(part, name) for part in parts]) for name in COLUMNS[2:]}
    return pa.table(
        by
        | {"label": [own.label for own in findings for _ in keys], "posts": sizes * len(findings)}
        | {name: pa.array(values, from_pandas=True) for name, values in figures.items()}
    )


def _find(scored: ScoredTable, answers: Answers, groups: np.ndarray, column: int) -> LabelFinding:
    prob, flagged = np.ascontiguousarray(scored.prob[:, column]), scored.flagged[:, column]
    known, levels = ~np.isnan(answers.values[:, column]), levels_of(prob)
    labelled = Labelled(answers.rows[known], answers.values[known, column], answers.weights[known])
    sizes = np.bincount(groups) / len(groups)
    skipped = _passed_over(sizes, groups[answers.rows], known)
    labelled = replace(labelled, weights=_to_known_sizes(sizes * ~skipped, groups[labelled.rows], labelled.weights))
    if len(labelled.rows) and (answers.is_partial or not answers.has_chances):
        # A plain sample may well be the first rows of a shuffled table.
        traits = [prob, np.arange(len(prob))] if answers.is_partial else [prob]
        if any(_is_unlike(trait, ~skipped[groups], labelled) for trait in traits):
            raise UserError(NO_RANDOM_SAMPLE.format(name=scored.name))

    # The posts of groups that were passed over are estimated apart, and could have any share.
    reached, *others = zip(*estimate(prob, levels, skipped[groups].astype(np.int32), labelled), strict=True)
    (share, low, high, count, slope), gap = reached, float(sizes[skipped].sum())
    if others:
        share, low, high = share * (1 - gap) + others[0][0] * gap, low * (1 - gap), high * (1 - gap) + gap
    overall = Estimate(*(np.array([value]) for value in (share, low, high, count, slope)))
    by_group = estimate(prob, levels, groups, labelled, slope) if len(sizes) > 1 else overall

    is_flagged = flagged[labelled.rows]
    precision = _rate(labelled.answers, labelled.weights * is_flagged)
    recall = _rate(is_flagged, labelled.weights * labelled.answers)
    means = float(prob.mean(dtype=np.float64)), float(flagged.mean())
    return LabelFinding(scored.labels[column], overall, by_group, gap, *means, precision, recall)


def _passed_over(sizes: np.ndarray, drawn: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The groups without answers, unless chance alone could well have left them so. `drawn` gives each row's group."""
    empty = np.bincount(drawn[known], minlength=len(sizes)) == 0
    if not known.any():
        return ~empty
    # Posts that the model is sure of are drawn about half as often as the average one.
    missed = np.exp(-known.sum() * sizes / 2)
    if sizes[empty].sum() - sizes @ missed > PASSED_OVER * np.sqrt(sizes**2 @ (missed * (1 - missed))):
        return empty
    # A small group may have had many rows in the sample, all of them left blank.
    all_blank = (1 - known.mean()) ** np.bincount(drawn, minlength=len(sizes))
    return empty & (all_blank < 0.01 / len(sizes))


def _is_unlike(trait: np.ndarray, among: np.ndarray, labelled: Labelled) -> bool:
    """Whether the sample's weighted mean of a trait is far from that of the posts that it should stand for."""
    weights, whole = labelled.weights / labelled.weights.sum(), trait[among].astype(np.float64)
    gaps = trait[labelled.rows] - whole.mean()
    # The sample's own scatter counts too, because one rare post can move a mean by many of the usual errors.
    variance = max(whole.var() * (weights @ weights), weights**2 @ (gaps - weights @ gaps) ** 2)
    return bool(abs(weights @ gaps) > UNLIKE * variance**0.5 + 1e-6)


def _to_known_sizes(sizes: np.ndarray, answered: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Post-stratification, which makes up for a group in which more answers were left blank than in others."""
    strata = np.where(len(answered) * sizes >= ENOUGH_TO_WEIGH, np.arange(len(sizes)) + 1, 0)
    own = strata[answered]
    return weights * np.bincount(strata, sizes)[own] / np.bincount(own, weights)[own]


def _rate(hits: np.ndarray, weights: np.ndarray) -> Rate | None:
    """Wilson's interval, for as many equally weighted answers as these are worth."""
    if not weights.any():
        return None
    value = (weights @ hits / weights.sum()).clip(0, 1)
    low, high = wilson(value, weights.sum() ** 2 / (weights @ weights))
    return Rate(float(value), float(low), float(high))


def _adding_to_one(classes: list[Estimate]) -> Iterator[Estimate]:
    """Each class was estimated against the rest, so their shares add up to 1 only roughly."""
    total = sum(own.share for own in classes)
    # A checked share must not give way to the model's guesses about the other classes.
    is_checked = np.array([own.labelled > 0 for own in classes])
    total = np.where(is_checked.all(axis=0) & (total > 0), total, 1)
    for own in classes:
        share = own.share / total
        yield own._replace(share=share, low=np.minimum(own.low, share), high=np.maximum(own.high, share))
