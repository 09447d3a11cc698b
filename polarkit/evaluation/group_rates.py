"""Precision, recall and false-positive rate for each group of rows and each label, with their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polarkit.data.grouping import Groups
from polarkit.evaluation.intervals import Interval, share_interval
from polarkit.evaluation.metrics import count_by_language


@dataclass(frozen=True)
class Rate:
    """`count` rows out of `total`. Out of none it is undefined, though the official scores would count it as 0."""

    count: int
    total: int

    @property
    def value(self) -> float | None:
        return self.count / self.total if self.total else None

    @property
    def interval(self) -> Interval | None:
        return share_interval(self.count, self.total) if self.total else None


@dataclass(frozen=True)
class GroupLine:
    """One label in one group, over the rows that have gold for that label."""

    # A value for each column, or None for all rows.
    key: tuple[str, ...] | None
    hits: int
    predicted: int
    positives: int
    rows: int

    @property
    def rates(self) -> dict[str, Rate]:
        return {
            "precision": Rate(self.hits, self.predicted),
            "recall": Rate(self.hits, self.positives),
            "false_positive_rate": Rate(self.predicted - self.hits, self.rows - self.positives),
        }


@dataclass(frozen=True)
class GroupRates:
    """For each label that has gold: a line for each group, and a last one for all rows."""

    columns: Sequence[str]
    by_label: dict[str, list[GroupLine]]

    @classmethod
    def of(
        cls, columns: Sequence[str], groups: Groups, labels: Sequence[str], gold: np.ndarray, decisions: np.ndarray
    ) -> "GroupRates":
        ends = np.cumsum(np.bincount(groups.codes))
        rows = [*np.split(np.argsort(groups.codes, kind="stable"), ends[:-1]), np.arange(len(gold))]
        # Shaped (labels, groups, the four counts).
        counts = np.array(count_by_language(gold, decisions, rows)).T.tolist()
        lines = {
            label: [GroupLine(key, *own) for key, own in zip([*groups.keys, None], by_group, strict=True)]
            for label, by_group in zip(labels, counts, strict=True)
        }
        return cls(columns, {label: own for label, own in lines.items() if own[-1].rows})

    def to_json(self) -> list[dict[str, Any]]:
        """A flat record for each line, which a DataFrame can take as it is."""
        records = []
        for label, lines in self.by_label.items():
            for line in lines:
                group = None if line.key is None else dict(zip(self.columns, line.key, strict=True))
                record: dict[str, Any] = {"label": label, "group": group, "rows": line.rows}
                record |= {"positives": line.positives, "predicted": line.predicted}
                for name, rate in line.rates.items():
                    record |= {name: rate.value, f"{name}_interval": rate.interval}
                records.append(record)
        return records
