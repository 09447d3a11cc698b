"""A result beside its members and other methods, and beside the published POLAR scores."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polarkit.metrics import Scores, bootstrap_scores, decisions_of, score_split
from polarkit.probabilities import Probabilities
from polarkit.tasks import Task

ROUNDS = 1000
# Macro-F1 on the full official test set, from github.com/Polar-SemEval/Leaderboards.
PUBLISHED = Path(__file__).with_name("published.csv")


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, resampled: np.ndarray) -> "Estimate":
        """The middle 95% of the resamples, moved so that their mean is the value.

        A resample that draws none of a rare label's positives scores 0 on it. Unmoved, the interval of a small split
        would therefore lie too low, and could miss the value itself.
        """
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
    # NaN where the task has no soft track.
    soft: float


def standings(task: Task, result: Probabilities, candidates: dict[str, Probabilities]) -> dict[str, list[Standing]]:
    """For each part with gold: the result, then the candidates that cover the part, best first."""
    entrants: dict[str | None, Probabilities] = {None: result}
    entrants.update(candidates.items())
    resamples = bootstrap_scores(task, result, [decisions_of(task, split) for split in entrants.values()], ROUNDS, 0)
    scores = [score_split(task, split) for split in entrants.values()]
    tables = {}
    for index, part in enumerate(task.parts):
        if part.name not in scores[0]:
            continue
        rows = []
        for name, score, resampled in zip(entrants, scores, resamples[..., index], strict=True):
            if own := score.get(part.name):
                gain = Estimate.of(own["score"] - scores[0][part.name]["score"], resampled - resamples[0, :, index])
                soft = own["soft"]["score"] if "soft" in own else np.nan
                rows.append(Standing(name, Estimate.of(own["score"], resampled), gain, soft))
        tables[part.name] = [rows[0], *sorted(rows[1:], key=lambda row: -row.score.value)]
    return tables


@dataclass(frozen=True)
class Published:
    lang: str
    ours: float
    yeze: float
    best: float
    best_team: str


def beside_published(task: Task, scores: Scores) -> dict[str, list[Published]]:
    """For each POLAR part: the languages that were both scored and published, then their mean."""
    entries = list(csv.DictReader(PUBLISHED.read_text(encoding="utf-8").splitlines()))
    tables = {}
    for part in task.parts:
        ours = scores[part.name]["by_language"] if part.campaign == "polar" and part.name in scores else {}
        rows = [
            Published(
                entry["lang"], ours[entry["lang"]], float(entry["yeze"]), float(entry["best"]), entry["best_team"]
            )
            for entry in entries
            if int(entry["subtask"]) == part.number and entry["lang"] in ours
        ]
        if rows:
            mean, yeze, best = np.mean([(row.ours, row.yeze, row.best) for row in rows], axis=0)
            tables[part.name] = [*rows, Published("mean", mean, yeze, best, "")]
    return tables
