"""A result beside its members and other methods, and beside the published POLAR scores."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polarkit.intervals import ROUNDS, Interval, estimate_split, interval_of_mean
from polarkit.metrics import Scores, bootstrap_scores, decisions_of
from polarkit.probabilities import Probabilities
from polarkit.tasks import Task

# Macro-F1 on the full official test set, from github.com/Polar-SemEval/Leaderboards.
PUBLISHED = Path(__file__).with_name("published.csv")


@dataclass(frozen=True)
class Estimate:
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
    # None for the result itself.
    name: str | None
    score: Estimate
    # This score less the result's, on the same resamples.
    difference: Estimate
    # The soft track's entry, where the task has one.
    soft: dict[str, Any] | None


def standings(task: Task, result: Probabilities, candidates: dict[str, Probabilities]) -> dict[str, list[Standing]]:
    """For each part with gold: the result, then the candidates that cover the part, best first."""
    entrants: dict[str | None, Probabilities] = {None: result}
    entrants.update(candidates.items())
    resamples = bootstrap_scores(task, result, [decisions_of(task, split) for split in entrants.values()], ROUNDS, 0)
    scores = [estimate_split(task, split, gated=False) for split in entrants.values()]
    tables = {}
    for index, part in enumerate(task.parts):
        if part.name not in scores[0]:
            continue
        rows = []
        for name, score, resampled in zip(entrants, scores, resamples[..., index], strict=True):
            if own := score.get(part.name):
                gain = Estimate.of(own["score"] - scores[0][part.name]["score"], resampled - resamples[0, :, index])
                rows.append(Standing(name, Estimate(own["score"], *own["interval"]), gain, own.get("soft")))
        tables[part.name] = [rows[0], *sorted(rows[1:], key=lambda row: -row.score.value)]
    return tables


@dataclass(frozen=True)
class Published:
    lang: str
    ours: float
    yeze: float
    best: float
    best_team: str
    interval: Interval | None


def beside_published(task: Task, scores: Scores) -> dict[str, list[Published]]:
    """For each POLAR part: the languages that were both scored and published, then their mean."""
    entries = list(csv.DictReader(PUBLISHED.read_text(encoding="utf-8").splitlines()))
    tables = {}
    for part in task.parts:
        if part.campaign != "polar" or part.name not in scores:
            continue
        ours, intervals = (scores[part.name][key] for key in ("by_language", "interval_by_language"))
        rows = [
            Published(lang, ours[lang], float(entry["yeze"]), float(entry["best"]), entry["best_team"], intervals[lang])
            for entry in entries
            if int(entry["subtask"]) == part.number and (lang := entry["lang"]) in ours
        ]
        if rows:
            mean, yeze, best = np.mean([(row.ours, row.yeze, row.best) for row in rows], axis=0)
            interval = interval_of_mean(scores[part.name], [row.lang for row in rows])
            tables[part.name] = [*rows, Published("mean", mean, yeze, best, "", interval)]
    return tables
