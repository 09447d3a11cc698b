"""What a user should know about scored rows: those in a language that the model never saw, and those cut short."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.data.tables import listing

if TYPE_CHECKING:
    from polarkit.predictor import Predictor, Scored

# Some rows look foreign even where all are in a training language, so fewer than this share are not reported. Hardly
# any look so far off as another script does, and those are reported from a smaller share.
FOREIGN_SHARE, FAR_OFF_SHARE, FAR_OFF_LIKENESS = 0.05, 0.005, 0.4


class Coverage:
    """Counts over a stream of scored rows, and the notes that they call for."""

    def __init__(self, predictor: "Predictor") -> None:
        self.predictor = predictor
        self.rows = self.truncated = self.far_off = 0
        # By language: the rows that named one, the foreign rows by what they named, and the rows that were identified.
        self.stated: Counter[str] = Counter()
        self.foreign: Counter[str] = Counter()
        self.identified: Counter[str] = Counter()

    def add(self, stated: np.ndarray, scored: "Scored") -> None:
        self.rows += len(stated)
        self.truncated += int(scored.truncated.sum())
        self.stated.update(stated.tolist())
        self.foreign.update(stated[scored.likeness < 1].tolist())
        self.far_off += int((stated[scored.likeness < FAR_OFF_LIKENESS] == UNKNOWN_LANGUAGE).sum())
        self.identified.update(scored.langs[stated != scored.langs].tolist())

    def remarks(self) -> list[str]:
        """What was done, or could not be done, about the rows' languages."""
        named = self.predictor.languages - {UNKNOWN_LANGUAGE}
        if len(named) > 1 and self.identified:
            share = self._share(self.identified.total())
            return [f"{share} name no language, and were identified as {_counts(self.identified)}."]
        unchecked = self.stated[UNKNOWN_LANGUAGE] if named else self.rows
        if unchecked and not self.predictor.identifier.by_language:
            return [
                f"This model was saved without a language identifier, so {self._share(unchecked)} could be in a "
                "language that it never saw, and are scored as of no language. Training it again adds one."
            ]
        return []

    def warnings(self) -> list[str]:
        notes, named = [], sorted(self.predictor.languages - {UNKNOWN_LANGUAGE})
        trained = f" It was trained on {listing(named, 30)}." if named else ""
        # Where training named no languages, a stated one is known to be unseen only by the look of its rows.
        by_name = UNKNOWN_LANGUAGE not in self.predictor.languages
        unseen = Counter({
            lang: rows
            for lang, rows in self.stated.items()
            if lang != UNKNOWN_LANGUAGE and lang not in named and (by_name or 2 * self.foreign[lang] > rows)
        })  # fmt: skip
        if unseen:
            notes.append(
                f"{self._share(unseen.total())} are in a language that the model never saw ({_counts(unseen)}), "
                f"so their scores may be far off.{trained}"
            )
        foreign, unnamed = self.foreign[UNKNOWN_LANGUAGE], self.stated[UNKNOWN_LANGUAGE]
        if foreign > FOREIGN_SHARE * unnamed or self.far_off > FAR_OFF_SHARE * unnamed:
            notes.append(
                f"{self._share(foreign)} look unlike the training texts. If they are in a language that the model "
                f"never saw, their scores may be far off.{trained}"
            )
        if self.truncated:
            remedy = "" if self.predictor.loader.windows else " With --windows it reads all of each text."
            notes.append(f"{self._share(self.truncated)} were truncated to the length that the model reads.{remedy}")
        return notes

    def _share(self, rows: int) -> str:
        return f"{rows:,} of {self.rows:,} rows"


def _counts(by_language: Counter[str]) -> str:
    return listing(f"{lang} {rows:,}" for lang, rows in by_language.most_common())
