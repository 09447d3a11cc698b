"""A result beside its members and other methods, and beside a shared task's published scores."""

import csv
from dataclasses import dataclass
from typing import Any

import numpy as np

from polarkit.data.probabilities import Probabilities
from polarkit.evaluation.intervals import ROUNDS, Interval, estimate_split, interval_of_mean
from polarkit.evaluation.metrics import Scores, bootstrap_scores, decisions_of
from polarkit.tasks import Task


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, resampled: np.ndarray) -> "Estimate":
        """The middle 95% of the resamples, moved so that their mean is the value, which they could otherwise miss."""
        resampled = resampled[~np.isnan(resampled)]
        low, high = np.quantile(resampled, [0.025, 0.975]) - resampled.mean() + value
        return cls(value, low, high)


@dataclass(frozen=True)
class Standing:
    """One row of the table that compares a result with its members and with other methods."""

    # None for the result itself.
    name: str | None
    score: Estimate
    # This score less the result's, on the same resamples.
    difference: Estimate
    # The soft track's entry, where the task has one.
    soft: dict[str, Any] | None


def standings(task: Task, result: Probabilities, candidates: dict[str, Probabilities]) -> dict[str, list[Standing]]:
    """For each subtask with gold: the result, then the candidates that cover the subtask, best first."""
    entrants: dict[str | None, Probabilities] = {None: result}
    entrants.update(candidates.items())
    resamples = bootstrap_scores(task, result, [decisions_of(task, split) for split in entrants.values()], ROUNDS, 0)
    scores = [estimate_split(task, split, gated=False) for split in entrants.values()]
    tables = {}
    for index, subtask in enumerate(task.subtasks):
        if subtask.name not in scores[0]:
            continue
        rows = []
        for name, score, resampled in zip(entrants, scores, resamples[..., index], strict=True):
            if own := score.get(subtask.name):
                gain = Estimate.of(own["score"] - scores[0][subtask.name]["score"], resampled - resamples[0, :, index])
                rows.append(Standing(name, Estimate(own["score"], *own["interval"]), gain, own.get("soft")))
        tables[subtask.name] = [rows[0], *sorted(rows[1:], key=lambda row: -row.score.value)]
    return tables


@dataclass(frozen=True)
class Published:
    """One language's score, beside those of the reference system and of the best team."""

    lang: str
    ours: float
    reference: float
    best: float
    best_team: str
    interval: Interval | None


def beside_published(task: Task, scores: Scores) -> dict[str, list[Published]]:
    """For each subtask: the languages that were both scored and published, then their mean."""
    if task.rules.published_scores is None:
        return {}
    entries = list(csv.DictReader(task.rules.published_scores.read_text(encoding="utf-8").splitlines()))
    tables = {}
    for subtask in task.subtasks:
        if subtask.name not in scores:
            continue
        ours, intervals = (scores[subtask.name][key] for key in ("by_language", "interval_by_language"))
        rows = [
            Published(
                lang, ours[lang], float(entry["reference"]), float(entry["best"]), entry["best_team"], intervals[lang]
            )
            for entry in entries
            if int(entry["subtask"]) == subtask.number and (lang := entry["lang"]) in ours
        ]
        if rows:
            mean, reference, best = np.mean([(row.ours, row.reference, row.best) for row in rows], axis=0)
            interval = interval_of_mean(scores[subtask.name], [row.lang for row in rows])
            tables[subtask.name] = [*rows, Published("mean", mean, reference, best, "", interval)]
    return tables
