"""Distillation: targets from a teacher's probabilities, and loss weights from its thresholds."""

from typing import NamedTuple

import numpy as np

from polarkit.data.posts import Posts
from polarkit.data.probabilities import in_label_order
from polarkit.distributed import gather_rows, shard_indices
from polarkit.ensembling.alignment import align
from polarkit.ensembling.ensembles import Ensemble
from polarkit.ensembling.fit_data import Languages
from polarkit.ensembling.fitted import Candidate, fit_candidates
from polarkit.ensembling.members import load_member
from polarkit.ensembling.method import FitOptions
from polarkit.ensembling.methods.soft import SoftVote
from polarkit.ensembling.selection import fitting_rows
from polarkit.ensembling.thresholds import decide, threshold_matrix
from polarkit.errors import UserError
from polarkit.evaluation.thresholds import THRESHOLD_RANGE
from polarkit.predictor import Predictor
from polarkit.storage import hub
from polarkit.storage.records import ENSEMBLE_RECORD
from polarkit.tasks import Task


class DistillationTargets(NamedTuple):
    """For each row and label."""

    targets: np.ndarray
    # Of a target's positive part. (1 - t) / t moves the best answer for a probability of t to 0.5.
    weights: np.ndarray
    # The teacher's decision, blended with gold as the targets are. A student should flag about as many.
    flags: np.ndarray


class Teacher:
    """A run, an ensemble or a probability dataset whose probabilities a student learns."""

    def __init__(self, ref: str, task: Task) -> None:
        self.task = task
        self.member = member = load_member(ref)
        if missing := [label for label in task.labels if label not in member.labels]:
            raise UserError(f"--teacher {ref} does not predict {', '.join(missing)}. Choose one of the same task.")
        self.fingerprint = hub.probabilities_hash(member.folder)
        self.stored = [table for name, table in align(task, [member])[0].items() if name != "test"]
        self.calibrated = bool(member.source and (member.source.folder / ENSEMBLE_RECORD).exists())
        if member.source and self.calibrated:
            self.fitted = Ensemble.read(member.source.folder).fitted
        else:
            # A run has no thresholds of its own, so it gets those of an ensemble of one.
            rows = fitting_rows(task, self.stored)[0]
            self.fitted = fit_candidates(FitOptions(task), [Candidate(SoftVote.name)], rows)[0]

    def check(self, posts: Posts) -> None:
        """Refuse now whatever teaching these posts would refuse, without scoring any."""
        if (unscored := self._stored(posts)[1]).any():
            self._require_model(posts.take(unscored))

    def teach(self, posts: Posts, gold: np.ndarray, share: float) -> DistillationTargets:
        """`share` is the teacher's in the targets, and gold has the rest."""

        def blend(own: np.ndarray) -> np.ndarray:
            return np.where(np.isnan(gold), own, np.where(np.isnan(own), gold, share * own + (1 - share) * gold))

        languages, (raw, unscored) = Languages.of(posts.langs), self._stored(posts)
        if unscored.any():
            model = self._require_model(new := posts.take(unscored))
            scored = gather_rows(model.score(new.take(shard_indices(len(new)))).score)
            raw[unscored] = in_label_order(scored, model.task.labels, self.task.labels)
        prob = raw if self.calibrated else self.fitted.combine(raw[None], languages)
        decisions = decide(self.task, self.fitted.thresholds if self.calibrated else {}, raw, languages)
        cutoffs = threshold_matrix(self.task, self.fitted.thresholds, languages).clip(*THRESHOLD_RANGE)
        return DistillationTargets(
            blend(prob), (1 - cutoffs) / cutoffs, blend(np.where(np.isnan(raw), np.nan, decisions))
        )

    def _stored(self, posts: Posts) -> tuple[np.ndarray, np.ndarray]:
        """Its stored probabilities, and the rows that have none. It has learned its training rows' gold by heart."""
        prob = np.full(posts.gold.shape, np.nan, np.float32)
        unscored = np.ones(len(posts), bool)
        labelled = np.flatnonzero(~np.isnan(posts.gold).all(axis=1))
        for table in self.stored:
            place = {key: row for row, key in enumerate(zip(table.split.langs, table.split.ids, strict=True))}
            found = np.array([place.get((posts.langs[row], posts.ids[row]), -1) for row in labelled], np.int64)
            own, theirs = labelled[found >= 0], found[found >= 0]
            # The first table is the teacher's training split, if it has one. Ids may start again in the next.
            own, theirs = own[unscored[own]], theirs[unscored[own]]
            gaps: np.ndarray = table.split.gold[theirs] - posts.gold[own]
            if (abs(gaps) > 0).any():
                # Equal ids with other labels are other posts.
                continue
            prob[own], unscored[own] = table.prob[0, theirs], False
        return prob, unscored

    def _require_model(self, posts: Posts) -> Predictor:
        if self.member.source is None:
            raise UserError(
                f"--teacher {self.member.ref} is a probability dataset, and {len(posts):,} training rows "
                f"(such as id {posts.ids[0]!r}) are not in it with the same labels. "
                "Give it out-of-fold rows for the same data, or name a run or an ensemble, which can score them."
            )
        return Predictor(self.member.ref)
