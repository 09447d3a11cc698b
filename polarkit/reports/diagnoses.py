"""Where one set of predictions goes wrong: by language and label, by class, and by confidence."""

from dataclasses import dataclass

import numpy as np

from polarkit.data.posts import language_rows
from polarkit.data.probabilities import Probabilities
from polarkit.evaluation.metrics import count_by_language, decisions_of
from polarkit.tasks import Task

# Under this many positives, one row moves a cell's F1 by about 0.1 or more.
FEW_POSITIVES = 10
BINS = 10


@dataclass(frozen=True)
class Cell:
    """One label in one language, or in all of them. `said` counts every row, the others only rows with gold."""

    lang: str
    label: str
    rows: int
    said: int
    hits: int
    predicted: int
    positives: int
    known: int
    precision: float
    recall: float
    f1: float

    @property
    def collapse(self) -> str | None:
        """How the label has failed altogether, where gold has both answers."""
        if not 0 < self.positives < self.known:
            return None
        constant = {0: "never predicted", self.known: "always predicted"}
        return constant.get(self.predicted, None if self.hits else "never right")

    @property
    def confusion(self) -> list[list[int]]:
        """Gold down and predicted across, no before yes."""
        false_alarms = self.predicted - self.hits
        return [[self.known - self.positives - false_alarms, false_alarms], [self.positives - self.hits, self.hits]]


@dataclass(frozen=True)
class Reliability:
    """How well one label's probabilities match its rate of positives."""

    label: str
    # For each bin that has rows: mean probability, share of positives, rows.
    bins: list[tuple[float, float, int]]
    # The expected calibration error.
    error: float


def cell_grid(task: Task, split: Probabilities) -> list[list[Cell]]:
    """A row of cells for each language, and a last one for all rows together."""
    languages = language_rows(split.langs)
    decisions = decisions_of(task, split)
    groups = [*languages.items(), ("all", np.arange(len(split)))]
    counts = count_by_language(split.gold, decisions, [rows for _, rows in groups])
    said = np.array([decisions[rows].sum(axis=0) for _, rows in groups])
    measures = [values.tolist() for values in (said, *counts, counts.precision, counts.recall, counts.f1)]
    return [
        [Cell(lang, label, len(rows), *(values[i][j] for values in measures)) for j, label in enumerate(split.labels)]
        for i, (lang, rows) in enumerate(groups)
    ]


def widest_gaps(cells: list[Cell], limit: int) -> list[Cell]:
    """The cells whose precision and recall lie furthest apart, among those with enough positives to tell."""
    telling = [cell for cell in cells if cell.positives >= FEW_POSITIVES and cell.predicted]
    return sorted(telling, key=lambda cell: -abs(cell.precision - cell.recall))[:limit]


def class_confusion(task: Task, split: Probabilities) -> np.ndarray:
    """For exclusive classes: gold down and predicted across."""
    known = ~np.isnan(split.gold).any(axis=1)
    matrix = np.zeros((len(split.labels),) * 2, dtype=int)
    np.add.at(matrix, (split.gold[known].argmax(axis=1), decisions_of(task, split)[known].argmax(axis=1)), 1)
    return matrix


def reliability(split: Probabilities, label: str) -> Reliability:
    column = split.labels.index(label)
    prob, gold = split.prob[:, column], split.gold[:, column]
    known = ~np.isnan(prob + gold)
    place = np.minimum((prob[known] * BINS).astype(int), BINS - 1)
    expected, found, rows = (np.bincount(place, weights, BINS) for weights in (prob[known], gold[known], None))
    bins = [(float(expected[i] / rows[i]), float(found[i] / rows[i]), int(rows[i])) for i in np.flatnonzero(rows)]
    return Reliability(label, bins, np.abs(expected - found).sum() / max(int(rows.sum()), 1))
