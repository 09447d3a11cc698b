"""Rows of text with their labels: what readers produce and models consume."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

UNKNOWN_LANGUAGE = "und"


@dataclass(frozen=True)
class Posts:
    """Parallel arrays, a row for each post. Strings are in object arrays, and labels in the task's order."""

    ids: np.ndarray
    langs: np.ndarray
    texts: np.ndarray
    # float32 (rows, labels): 0, 1, or NaN where unknown. Exclusive classes are one-hot.
    gold: np.ndarray
    # Annotators' mean votes, shaped like `gold`.
    soft: np.ndarray | None = None
    # Rows of one group stay on one side of any split.
    groups: np.ndarray | None = None
    # The conversation around each text, "" where there is none.
    before: np.ndarray | None = None
    after: np.ndarray | None = None
    # From `copies.copy_groups`, which a corpus runs once over all its splits.
    copies: np.ndarray | None = None
    # How many votes each value of `soft` is the mean of, or 0 where that is not known.
    voters: np.ndarray | None = None
    # Whether a model chose the post for labelling, by `sample.py --for training`.
    picked: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray | slice) -> "Posts":
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return Posts(**{name: column[rows] for name, column in columns.items() if column is not None})

    def column(self, name: str) -> np.ndarray:
        """A field's values, or what its absence means: no votes beyond gold, no relatives, no context."""
        values = getattr(self, name)
        if values is not None:
            return values
        if name == "picked":
            return np.zeros(len(self), bool)
        if name == "voters":
            return np.zeros(self.gold.shape, np.float32)
        return {"soft": self.gold, "groups": self.ids}.get(name, np.full(len(self), "", dtype=object))


def concatenate(parts: Sequence[Posts]) -> Posts:
    names = [field.name for field in fields(Posts) if any(getattr(part, field.name) is not None for part in parts)]
    if "copies" in names and any(part.copies is None for part in parts):
        names.remove("copies")
    return Posts(**{name: np.concatenate([part.column(name) for part in parts]) for name in names})


def given_labels(gold: np.ndarray, soft: np.ndarray | None) -> np.ndarray:
    """The soft label where there is one, and otherwise gold."""
    return gold if soft is None else np.where(np.isnan(soft), gold, soft)


def language_rows(langs: np.ndarray) -> dict[str, np.ndarray]:
    """The row numbers of each language, in the order of the codes."""
    names, codes = language_codes(langs)
    ends = np.cumsum(np.bincount(codes))
    return dict(zip(names, np.split(np.argsort(codes, kind="stable"), ends)[:-1], strict=True))


def language_codes(langs: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The sorted languages and each row's index among them, without sorting the rows as np.unique would."""
    listed = list(langs)
    index = {lang: code for code, lang in enumerate(sorted(set(listed)))}
    return list(index), np.fromiter(map(index.__getitem__, listed), np.intp, len(listed))
