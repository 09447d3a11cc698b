"""What one label cell says, before it is known which labels there are."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from polarkit.data.annotators import ANNOTATOR, VOTER
from polarkit.data.nested import paths_in, structure
from polarkit.data.tables import LabelCell, Votes, as_text, canonical, listing
from polarkit.settings.config import ReadOptions

# A word or a number, a list of those, a number for each name, or several annotators' cells. None is unknown.
Answer = str | list[str] | dict[str, float] | Votes | None

_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "sí", "si", "ja", "oui", "wahr", "vrai", "verdadero"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "nein", "non", "falsch", "faux", "falso"), 0.0),
    **dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null"), np.nan),
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
# Programs write these for a missing value, and nobody names a class so. NA could be North America.
NO_CLASS = ("null", "nan", "#n/a")
# Two or more votes with only commas between them, which can't be a decimal number.
_JOINED_DIGITS = re.compile(r"([1-9]),\1|-?\d(,-?\d){2,}")
# The keys under which annotation tools put the chosen labels.
_LABEL_KEYS = ("choices", "label", "labels")


def number(cell: str) -> float | None:
    word = cell.strip().casefold()
    return float(word.replace(",", ".")) if _NUMBER.fullmatch(word) else _WORDS.get(word)


def joins_digits(cells: Collection[LabelCell]) -> bool:
    """Whether a column's distinct cells show that 0,1 is two votes in it, and not a tenth."""
    if {"0,1", "1,0"} <= set(cells) <= {"0,0", "0,1", "1,0", "0", "1", ""}:
        return True
    return any(isinstance(cell, str) and "," in cell and _JOINED_DIGITS.fullmatch(cell.strip()) for cell in cells)


def pieces(text: str, separator: str = ",") -> list[str]:
    return [piece.strip() for piece in re.split(separator, text) if piece.strip()]


def joined_votes(cell: str) -> list[str]:
    """The entries of `a,b`, `a;b` or `a|b`. Numbers may have only spaces between them."""
    spaced = pieces(cell, r"[,;|\s]")
    return spaced if all(number(piece) is not None for piece in spaced) else pieces(cell, "[,;|]")


def listed_labels(cell: str, whole: Collection[str]) -> list[str]:
    """The labels in a cell that is not JSON. A comma separates two, except within the names that are `whole`."""
    if canonical(cell) in whole:
        return [cell]
    phrases = pieces(cell, "[;|]")
    items = [item for phrase in phrases for item in ([phrase] if canonical(phrase) in whole else pieces(phrase))]
    return [] if [canonical(item) for item in items] == ["none"] else items


def class_name(cell: str) -> str:
    # A spreadsheet or pandas may have turned the class 2 into 2.0.
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def unknown_flag(value: str) -> str:
    # argparse takes a word that begins with a dash for a flag, unless it is a number.
    return f"--unknown_values{'=' if re.match(r'-.*[^0-9.]', value) else ' '}{shlex.quote(value)}"


@dataclass(frozen=True)
class CellParser:
    """Parses the cells of one column. What can't be a label raises ValueError, with the remedy."""

    column: str
    options: ReadOptions
    # What the integers stand for, in a Hub dataset's ClassLabel column.
    class_names: Sequence[str] = ()

    def is_unknown(self, word: str) -> bool:
        return not word or (bool(self._unknown) and class_name(word).casefold() in self._unknown)

    def parse(self, cell: LabelCell) -> Answer:
        answer = self.parse_vote(cell)
        if self.options.label_format == "votes" and isinstance(answer, str | list):
            return Votes(answer if isinstance(answer, list) else joined_votes(answer))
        return answer

    def parse_vote(self, cell: LabelCell) -> Answer:
        """One annotator's cell, in which a list is never a list of votes."""
        if isinstance(cell, Votes):
            return cell
        cell = cell.strip()
        if self.is_unknown(cell):
            return None
        answer: Answer = cell
        if cell.startswith(("('", '("', "()")) and cell.endswith(")"):
            cell = f"[{cell[1:-1]}]"
        if cell[0] + cell[-1] in ("[]", "{}"):
            answer = self._of_structure(re.sub(r"\bnp\.\w+\(([^()]*)\)", r"\1", cell))
        elif cell.startswith(('["', "['", '{"', "{'", "[{")):
            raise ValueError("is JSON that has been cut off. Correct it")
        elif self.options.label_separator and self.options.label_separator in cell:
            answer = pieces(cell, re.escape(self.options.label_separator))
        return self._decoded(answer) if self.class_names else answer

    @cached_property
    def _unknown(self) -> set[str]:
        return {class_name(value).casefold() for value in self.options.unknown_values or ()}

    def _of_structure(self, cell: str) -> Answer:
        value = structure(cell)
        if value is None:
            return self._printed_list(cell)
        try:
            return self._of_value(value)
        except LookupError:
            raise self._not_a_label(value) from None

    def _printed_list(self, cell: str) -> Answer:
        """A list as NumPy prints it, a set, or a list that was typed without quotes."""
        inside = cell[1:-1]
        if re.search(r"""["']\s*:|[\[{]""", inside):
            raise ValueError("is neither a label nor valid JSON. Correct it")
        quoted = [item.strip() for _, item in re.findall(r"""(?<![^\s,])(["'])(.*?)\1(?![^\s,])""", inside)]
        if not quoted and self.options.label_format == "classes" and len(joined_votes(inside)) == 1:
            return cell
        return [item for item in quoted if item] or joined_votes(inside)

    def _of_value(self, value: list | dict) -> Answer:
        """Raises LookupError if there is no label in it."""
        if isinstance(value, dict):
            return self._of_object(value)
        if not any(isinstance(item, list | dict) for item in value):
            return [as_text(item).strip() for item in value]
        if all(map(_is_one_annotators, value)):
            return Votes(map(as_text, value))
        raise LookupError

    def _of_object(self, value: dict[Any, Any]) -> Answer:
        cells = {str(key): as_text(own).strip() for key, own in value.items()}
        numbers = {key: np.nan if self.is_unknown(cell) else number(cell) for key, cell in cells.items()}
        for key in _LABEL_KEYS:
            if key in value:
                return (
                    self._of_value(value[key]) if isinstance(value[key], list | dict) else self.parse_vote(cells[key])
                )
        told_votes = self.options.label_format == "votes" and set(numbers.values()) <= {0, 1, None}
        if cells and (all(re.fullmatch(VOTER, canonical(key)) for key in cells) or told_votes):
            return Votes(cells.values())
        known = {key: own for key, own in numbers.items() if own is not None}
        if len(known) < len(numbers):
            raise LookupError
        return {key: own for key, own in known.items() if not np.isnan(own)} or None

    def _not_a_label(self, value: list | dict) -> ValueError:
        paths = [path for path in paths_in(value, self.column) if path != self.column]
        remedy = (
            f"Give --labels the path of the label, one of: {listing(paths)}" if paths else "Give each post its labels"
        )
        if isinstance(value, dict):
            remedy += ". If the keys are annotators, pass --label_format votes"
        return ValueError(f"is JSON, and not a label. {remedy}")

    def _decoded(self, answer: Answer) -> Answer:
        def name(code: str) -> str:
            if code in self.class_names and not code.isdecimal():
                return code
            # The Hub marks an unlabelled row with -1.
            code = class_name(code)
            return self.class_names[int(code)] if code.isdecimal() and int(code) < len(self.class_names) else ""

        if isinstance(answer, list):
            names = list(map(name, answer))
            return names if all(names) else None
        return (name(answer) or None) if isinstance(answer, str) else answer


def _names_an_annotator(record: dict[Any, Any]) -> bool:
    return any(ANNOTATOR.fullmatch(canonical(str(key))) for key in record)


def _is_one_annotators(item: Any) -> bool:
    """A list of labels, or a record that says whose it is. Other lists mark spans, and other records hold scores."""
    if isinstance(item, dict):
        return _names_an_annotator(item) and any(key in item for key in _LABEL_KEYS)
    return isinstance(item, list) and all(isinstance(own, str) for own in item)
