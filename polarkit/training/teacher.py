"""Distillation: targets from a teacher's probabilities, and loss weights from its thresholds."""

import numpy as np

from polarkit import hub
from polarkit.combining.alignment import align
from polarkit.combining.ensembles import ENSEMBLE_RECORD, Ensemble
from polarkit.combining.members import load_member
from polarkit.combining.rows import Languages
from polarkit.combining.rules import Method, Settings, fit_rules
from polarkit.combining.selection import fitting_rows
from polarkit.combining.thresholds import threshold_matrix
from polarkit.cuts import CUT_RANGE
from polarkit.data.posts import Posts
from polarkit.errors import UserError
from polarkit.predictor import Predictor
from polarkit.probabilities import in_label_order
from polarkit.tasks import Task


class Teacher:
    def __init__(self, ref: str, task: Task) -> None:
        self.task = task
        self.member = member = load_member(ref)
        if missing := [label for label in task.labels if label not in member.labels]:
            raise UserError(f"--teacher {ref} does not predict {', '.join(missing)}. Choose one of the same task.")
        self.fingerprint = hub.probabilities_hash(member.folder)
        self.stored = [table for name, table in align(task, [member])[0].items() if name != "test"]
        self.calibrated = bool(member.source and (member.source.folder / ENSEMBLE_RECORD).exists())
        if member.source and self.calibrated:
            self.rule = Ensemble.read(member.source.folder).rule
        else:
            # A run has no thresholds of its own, so it gets those of an ensemble of one.
            self.rule = fit_rules(Settings(task), [Method("soft")], fitting_rows(task, self.stored)[0])[0]

    def teach(self, posts: Posts, gold: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
        """Targets in which the teacher has this share, and the weight of their positive part.

        A weight of (1 - t) / t moves the best answer for a probability of t to 0.5, where `pipeline()` users cut.
        """
        languages, prob = Languages.of(posts.langs), self._probabilities(posts)
        if not self.calibrated:
            prob = self.rule.combine(prob[None], languages)
        targets = np.where(np.isnan(gold), prob, np.where(np.isnan(prob), gold, share * prob + (1 - share) * gold))
        cuts = threshold_matrix(self.task, self.rule.thresholds, languages).clip(*CUT_RANGE)
        return targets, (1 - cuts) / cuts

    def _probabilities(self, posts: Posts) -> np.ndarray:
        """Out of fold where the teacher stored them, since it has learned those rows' gold labels by heart."""
        prob = np.full(posts.gold.shape, np.nan, np.float32)
        unscored = np.ones(len(posts), bool)
        labelled = np.flatnonzero(~np.isnan(posts.gold).all(axis=1))
        for table in self.stored:
            place = {key: row for row, key in enumerate(zip(table.split.langs, table.split.ids, strict=True))}
            found = np.array([place.get((posts.langs[row], posts.ids[row]), -1) for row in labelled], np.int64)
            own, theirs = labelled[found >= 0], found[found >= 0]
            # The first table is the teacher's training split, if it has one. Ids may start again in the next.
            own, theirs = own[unscored[own]], theirs[unscored[own]]
            if (np.abs(table.split.gold[theirs] - posts.gold[own]) > 0).any():
                # Equal ids with other labels are other posts.
                continue
            prob[own], unscored[own] = table.prob[0, theirs], False
        if unscored.any():
            if self.member.source is None:
                raise UserError(
                    f"--teacher {self.member.ref} is a probability dataset, and {unscored.sum():,} training rows "
                    f"(such as id {posts.ids[unscored][0]!r}) are not in it with the same labels. "
                    "Give it out-of-fold rows for the same data, or name a run or an ensemble, which can score them."
                )
            teacher = Predictor(self.member.ref)
            prob[unscored] = in_label_order(teacher.score(posts.take(unscored)), teacher.task.labels, self.task.labels)
        return prob
