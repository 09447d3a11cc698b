"""The rows that an ensemble is fitted on, and their languages as numbers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from polarkit.data.posts import UNKNOWN_LANGUAGE, language_codes


@dataclass(frozen=True)
class Languages:
    """Each row's language, as an index into `names`."""

    names: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, langs: np.ndarray) -> "Languages":
        return cls(*language_codes(langs))

    def take(self, rows: np.ndarray) -> "Languages":
        return Languages(self.names, self.codes[rows])

    def each(self) -> "Languages":
        """One row for each language, the unknown one included."""
        names = list(dict.fromkeys([*self.names, UNKNOWN_LANGUAGE]))
        return Languages(names, np.arange(len(names)))

    def spread(self, by_language: Mapping[str, Any], otherwise: Any) -> np.ndarray:
        """Each row's own language's value."""
        return np.array([*(by_language.get(name, otherwise) for name in self.names), otherwise])[self.codes]

    def blocks(self) -> Iterator[tuple[str, slice]]:
        """Each language that has rows, for codes that are in order. The unknown language is among them."""
        bounds = np.searchsorted(self.codes, np.arange(len(self.names) + 1)).tolist()
        for name, start, end in zip(self.names, bounds, bounds[1:], strict=False):
            if start < end:
                yield name, slice(start, end)

    def named_blocks(self) -> list[tuple[str, slice]]:
        """The languages that may have values of their own. Rows of unknown language can be in any."""
        return [(name, block) for name, block in self.blocks() if name != UNKNOWN_LANGUAGE]


@dataclass(frozen=True)
class FitData:
    """Validation and out-of-fold rows, in order of language. Test rows never get here."""

    languages: Languages
    # (members, rows, labels), NaN where a member says nothing.
    prob: np.ndarray
    # (rows, labels), NaN where unknown or unreliable.
    gold: np.ndarray
    # Annotators' mean votes, with gold in their place where a row has none.
    soft: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.gold)

    @property
    def targets(self) -> np.ndarray:
        """What probabilities should match."""
        return self.gold if self.soft is None else self.soft

    def take(self, rows: np.ndarray) -> "FitData":
        soft = None if self.soft is None else self.soft[rows]
        return FitData(self.languages.take(rows), self.prob[:, rows], self.gold[rows], soft)
