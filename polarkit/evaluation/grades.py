"""Predictions that have been joined to their gold: as scores, as the rows of a report, or as rates by group."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polarkit.data.grouping import Grouping
from polarkit.data.probabilities import Probabilities
from polarkit.errors import UserError
from polarkit.evaluation.gold_files import GoldFiles
from polarkit.evaluation.group_columns import Placed, read_groups
from polarkit.evaluation.group_rates import GroupRates
from polarkit.evaluation.joining import in_gold_order, rows_in
from polarkit.evaluation.metrics import Scores, decisions_of
from polarkit.evaluation.predictions import Predictions, read_prob_columns
from polarkit.tasks import Task


@dataclass(frozen=True)
class Gold:
    """One subtask's gold. A row that is all NaN needs no prediction, and may have one."""

    source: str
    ids: np.ndarray
    langs: np.ndarray
    hard: np.ndarray
    # A share for each of the subtask's classes.
    votes: np.ndarray


@dataclass(frozen=True)
class Graded:
    """One subtask's predictions, joined to its gold and scored."""

    gold: Gold
    path: Path
    predictions: list[Predictions]
    score: dict[str, Any]
    # In the order of the gold rows. None where only the soft track could be scored.
    decisions: np.ndarray | None


@dataclass(frozen=True)
class Grades:
    """Each subtask that has gold. They share their rows."""

    task: Task
    files: GoldFiles
    subtasks: dict[Task, Graded]

    @property
    def scores(self) -> Scores:
        """As in one split of metrics.json."""
        return {subtask.name: own.score for subtask, own in self.subtasks.items()}

    def split(self) -> Probabilities:
        """The rows that were scored, with their decisions, and NaN for a probability that was not given."""
        rows, scored = self._rows()
        for subtask, own in self.subtasks.items():
            given = [
                prob for found in own.predictions if not found.soft and (prob := read_prob_columns(subtask, found))
            ]
            columns = self.task.columns(subtask.labels)
            rows.prob[:, columns] = in_gold_order(own.gold.source, rows.ids, given, len(columns))
        return rows.take(scored)

    def by_group(self, specs: Sequence[str]) -> GroupRates:
        rows, scored = self._rows()

        def predictions() -> Placed:
            found = [found for own in self.subtasks.values() for found in own.predictions]
            return list(zip([own.table for own in found], rows_in(rows.ids, [own.ids for own in found]), strict=True))

        groups = read_groups(specs, scored, rows.langs, self.files.placed(rows.ids), predictions)
        rows = rows.take(scored)
        return GroupRates.of(Grouping.parse(specs).names, groups, rows.labels, rows.gold, decisions_of(self.task, rows))

    def _rows(self) -> tuple[Probabilities, np.ndarray]:
        """All gold rows and their decisions, with a column for each of the task's labels, and which rows have gold."""
        first = next(iter(self.subtasks.values())).gold
        shape = (len(first.ids), len(self.task.labels))
        gold, decisions = np.full(shape, np.nan, np.float32), np.zeros(shape, bool)
        for subtask, own in self.subtasks.items():
            if own.decisions is None:
                raise UserError(
                    f"--by and --output count decisions, but {own.path} and {own.gold.source} share only soft values. "
                    "Give --pred a prediction table or a hard submission, and --gold hard labels."
                )
            columns = self.task.columns(subtask.labels)
            gold[:, columns], decisions[:, columns] = own.gold.hard, own.decisions
        rows = Probabilities(self.task.labels, first.ids, first.langs, np.full_like(gold, np.nan), gold, pred=decisions)
        return rows, np.count_nonzero(~np.isnan(gold), axis=1) > 0
