"""--fit_on: an ensemble's members score labelled rows of another domain, which replace those that they stored."""

from dataclasses import replace

import numpy as np

from polarkit.data.posts import Posts, given_labels
from polarkit.data.probabilities import Probabilities, in_label_order
from polarkit.data.sources import in_languages
from polarkit.data.tables import listing
from polarkit.ensembling.members import Member
from polarkit.ensembling.overlap import has_trained_on
from polarkit.errors import UserError
from polarkit.predictor import Predictor
from polarkit.reports.member_posts import posts_by_split
from polarkit.settings.config import ReadOptions
from polarkit.settings.values import Source
from polarkit.tasks import Task


def labelled_splits(source: Source, options: ReadOptions, task: Task) -> dict[str, Posts]:
    """All the rows that are not test are fitted on, and an ensemble needs some of them to be called validation."""
    stated, splits = posts_by_split(source, options, task), {}
    if None in stated and len(stated) > 1:
        raise UserError(
            f"{source}, column 'split': the row with id {stated[None].ids[0]!r} is not train, validation or test. "
            "Correct it, or rename the column to have all rows fitted on."
        )
    for name, whole in stated.items():
        posts = whole.take(in_languages(whole, options))
        labelled = ~np.isnan(given_labels(posts.gold, posts.soft)).all(axis=1)
        # Picked rows are no random sample, so they would bias the calibration.
        if len(kept := posts.take(labelled & ~posts.column("picked"))):
            splits[name or "train"] = kept
    known = sum((~np.isnan(posts.gold)).sum(axis=0) for name, posts in splits.items() if name != "test")
    # A label that was left unfitted would lose its threshold, and might never be flagged.
    if lacking := np.array(task.labels)[known + np.zeros(len(task.labels)) == 0].tolist():
        raise UserError(
            f"{source} has no value for {listing(lacking)}, in the rows that are neither test nor picked for training. "
            "--fit_on needs all the members' labels, under the names that they have."
        )
    if "validation" not in splits:
        splits["validation"] = splits.pop("train")
    return splits


def rescored(member: Member, task: Task, splits: dict[str, Posts]) -> Member:
    if member.source is None:
        raise UserError(f"{member.ref} is a probability dataset without a model, so it can't score --fit_on.")
    if any(has_trained_on(member, posts, task.labels) for name, posts in splits.items() if name != "test"):
        raise UserError(
            f"{member.ref} was trained on the rows of --fit_on, so its scores for them say nothing about new posts. "
            "Give other labelled rows, or leave out --fit_on."
        )
    source = member.source
    predictor = Predictor(f"{source.repo_id}@{source.revision}" if source.repo_id else source.folder)
    scored, rates = {}, {}
    for name, posts in splits.items():
        score = in_label_order(predictor.score(posts).score, predictor.task.labels, task.labels)
        scored[name] = Probabilities.of(posts, task.labels, score)
        rates[name] = replace(scored[name], prob=given_labels(posts.gold, posts.soft))
    # The member's own calibration implies the rates of its old domain. Here the labels themselves give them.
    return replace(member, splits=scored, rates=rates, is_cross_validated=False)
