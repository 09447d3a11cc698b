"""Label cells as people write them: 0/1 or soft columns, annotators' votes, class names and label lists."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from polarkit.data.tables import Table, canonical, listing
from polarkit.errors import UserError
from polarkit.tasks import Task, custom_task

MAX_LABELS = 1000
_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "sí", "si", "ja", "oui", "wahr", "vrai", "verdadero"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "nein", "non", "falsch", "faux", "falso"), 0.0),
    **dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null"), np.nan),
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
_VOTER = r"(?:annotator|rater|coder|a)_?\d+"
# What to do with a cell that can't be read. If it returns, the cell is unknown.
Complaint = Callable[[str], None]


def refuse(message: str) -> None:
    raise UserError(message)


def _number(cell: str) -> float | None:
    word = cell.strip().casefold()
    return float(word.replace(",", ".")) if _NUMBER.fullmatch(word) else _WORDS.get(word)


def _soft(cell: str) -> float:
    value = _number(cell)
    if value is None or value < 0 or value > 1:
        raise ValueError(
            "is not a label. Write 0 or 1, yes or no, true or false, or a share from 0 to 1, and leave unknown cells "
            "blank. If this is the one label column and it names classes, pass --label_format classes"
        )
    return value


def _hard(cell: str) -> float:
    value = _number(cell)
    if value is None or not (value in (0, 1) or np.isnan(value)):
        raise ValueError("is not 0 or 1. Correct it, or leave the cell blank if the label is unknown")
    return value


def _vote(cell: str) -> float:
    """An annotator who saw a row twice, as in "1, 0", still has one vote."""
    return float(np.mean([_soft(vote) for vote in cell.split(", ")]))


def _phrases(cell: str) -> list[str] | None:
    """The entries of `a;b`, `a|b`, or a list as JSON, Python or NumPy prints it. None means unknown."""
    cell = cell.strip()
    if not cell:
        return None
    if cell[0] + cell[-1] in ("[]", "{}"):
        return _quoted(cell) or _pieces(cell[1:-1], "[,;|]")
    return _pieces(cell, "[;|]")


def _quoted(cell: str) -> list[str]:
    inside = cell[1:-1] if cell[:1] + cell[-1:] in ("[]", "{}") else ""
    return [item.strip() for _, item in re.findall(r"""(?<![^\s,])(["'])(.*?)\1(?![^\s,])""", inside) if item.strip()]


def _pieces(text: str, separator: str = ",") -> list[str]:
    return [piece.strip() for piece in re.split(separator, text) if piece.strip()]


def _items(cell: str, whole: Collection[str]) -> list[str] | None:
    """The labels that a cell lists. A comma separates two, except in quotes and in the plain names that are `whole`."""
    phrases = _phrases(cell)
    if phrases is None or _quoted(cell.strip()):
        return phrases
    items = [item for phrase in phrases for item in ([phrase] if canonical(phrase) in whole else _pieces(phrase))]
    return [] if [canonical(item) for item in items] == ["none"] else items


def _class(cell: str) -> list[str] | None:
    # A spreadsheet or pandas may have turned the class 2 into 2.0.
    return [re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell.strip())] if cell.strip() else None


def _names(table: Table, column: str, cell: str, exclusive: bool, whole: Collection[str]) -> list[str] | None:
    names = _class(cell) if exclusive else _items(cell, whole)
    if names and (coded := table.class_names.get(column)):
        # The Hub marks an unlabelled row with -1.
        known = all(name.isdecimal() and int(name) < len(coded) for name in names)
        return [coded[int(name)] for name in names] if known else None
    return names


def _decode(table: Table, column: str, parse: Callable[[str], Any], unknown: Any, complain: Complaint) -> np.ndarray:
    """Parse each distinct cell once: label columns have few."""
    cells = table.cells(column)
    codes = {cell: code for code, cell in enumerate(dict.fromkeys(cells))}
    values, faulted = [], False
    for cell in codes:
        try:
            values.append(parse(cell))
        except ValueError as fault:
            if not faulted:
                complain(f"{table.place(cells.index(cell), column)}: {cell[:40]!r} {fault}.")
            values.append(unknown)
            faulted = True
    return np.array(values, np.float32)[np.fromiter(map(codes.__getitem__, cells), np.intp, len(cells))]


def vote_columns(table: Table, label: str) -> list[str]:
    """Columns such as toxic_a1 or Annotator2_toxic."""
    name = re.escape(canonical(label))
    pattern = re.compile(f"{_VOTER}[_.]{name}|{name}[_.]{_VOTER}")
    return [column for column in table.header if pattern.fullmatch(canonical(column))]


def voted_labels(table: Table) -> list[str]:
    """The labels that have such columns."""
    pattern = re.compile(f"^{_VOTER}[_.]|[_.]{_VOTER}$", re.IGNORECASE)
    return list(dict.fromkeys(pattern.sub("", column) for column in table.header if pattern.search(column)))


def has_label(table: Table, label: str) -> bool:
    return bool(table.find(label) or vote_columns(table, label))


def read_columns(
    table: Table, labels: Sequence[str], complain: Complaint, hard: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """Gold and, where there are votes or shares, soft labels. An absent column is unknown."""
    stated = np.full((len(table), len(labels)), np.nan, np.float32)
    voted = stated.copy()
    has_voters = any(re.search(_VOTER, canonical(column)) for column in table.header)
    for index, label in enumerate(labels):
        if column := table.find(label):
            stated[:, index] = _decode(table, column, _hard if hard else _soft, np.nan, complain)
        if has_voters and (voters := vote_columns(table, label)):
            votes = np.array([_decode(table, voter, _vote, np.nan, complain) for voter in voters])
            with np.errstate(invalid="ignore"):
                voted[:, index] = np.nansum(votes, axis=0) / (~np.isnan(votes)).sum(axis=0)
    soft = np.where(np.isnan(voted), stated, voted)
    gold = np.floor(np.where(np.isnan(stated), voted, stated) + 0.5)
    return gold, None if np.isnan(voted).all() and np.array_equal(gold, soft, equal_nan=True) else soft


def read_named(table: Table, column: str, task: Task, complain: Complaint) -> np.ndarray:
    """Gold from the one column that names a row's class or lists its labels."""
    index = {canonical(label): position for position, label in enumerate(task.labels)}
    unknown = np.full(len(index), np.nan, np.float32)

    def parse(cell: str) -> np.ndarray:
        names = _names(table, column, cell, task.label_type == "exclusive", index)
        if names is None:
            return unknown
        row = np.zeros_like(unknown)
        with contextlib.suppress(KeyError):
            row[[index[canonical(name)] for name in names]] = 1
            return row
        raise ValueError(f"is not among the labels, which are: {listing(task.labels)}. Correct it or leave it blank")

    return _decode(table, column, parse, unknown, complain)


def infer_task(names: Sequence[str], tables: Sequence[Table], label_format: str | None = None) -> Task:
    """The task that `--labels` describes. One column may hold a binary label, class names or label lists."""
    task = _described_task(names, tables, label_format)
    taken = {"id", *(canonical(f"prob_{label}") for label in task.labels)}
    if clashes := [label for label in task.labels if canonical(label) in taken]:
        raise UserError(
            f"{tables[0].file}, column {task.column or clashes[0]!r}: a label can't be named {clashes[0]!r}, "
            "since prediction tables have a column of that name already. Rename it."
        )
    return task


def _described_task(names: Sequence[str], tables: Sequence[Table], label_format: str | None) -> Task:
    _check_count(len(names), "--labels names")
    if len(names) > 1:
        if label_format:
            raise UserError("--label_format describes a single column. Give --labels one name, or drop the flag.")
        return custom_task(tuple(names))
    holders = [(table, column) for table in tables if (column := table.find(names[0]))]
    cells: Counter[str] = Counter()
    for table, column in holders:
        cells.update(table.cells(column))
    # The commonest cells show the format, and a column of free text is then refused without parsing all of it.
    cells = Counter({cell: count for cell, count in cells.most_common(10 * MAX_LABELS) if cell.strip()})
    if label_format is None:
        numbers = [cell for cell in cells if _number(cell) is not None]
        coded = any(column in table.class_names for table, column in holders)
        # A few words among numbers are slips to report, not classes.
        if not coded and (2 * len(numbers) > len(cells) or 2 * sum(cells[n] for n in numbers) >= cells.total()):
            return custom_task(tuple(names))
    exclusive, whole = _reading(cells, label_format, f"{tables[0].file}, column {names[0]!r}")

    spellings: Counter[str] = Counter()
    for table, column in holders:
        for cell, count in Counter(table.cells(column)).items():
            spellings.update(dict.fromkeys(_names(table, column, cell, exclusive, whole) or (), count))
        _check_count(len(set(map(canonical, spellings))), f"{table.file}, column {column!r} holds")
    # "Spam" and "spam" are one class, under the commoner spelling.
    labels = {canonical(name): name for name in sorted(spellings, key=lambda name: (spellings[name], name))}
    if len(labels) < (2 if exclusive else 1):
        raise UserError(
            f"{tables[0].file}, column {names[0]!r} has no two classes to tell apart "
            f"({listing(labels.values()) or 'it names none'}). Label the other rows too: a blank cell means unknown."
        )
    return custom_task(in_order(labels.values()), exclusive, names[0])


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Splits depend on the order of the labels, so it must stay as it is: all separators sort as one underscore."""
    return tuple(sorted(labels, key=lambda label: (re.sub(r"[\s_/-]+", "_", canonical(label)), canonical(label))))


def _reading(cells: Collection[str], label_format: str | None, place: str) -> tuple[bool, set[str]]:
    """Whether the cells name exclusive classes, and which names with a comma stay whole if they are lists instead.

    A comma may be part of a name, as in "Health, safety". What tells a list is that its pieces recur in other company.
    """
    if label_format:
        return label_format == "classes", set()
    listed = [_phrases(cell) or [] for cell in cells]
    pieces = {phrase: frozenset(map(canonical, _pieces(phrase))) for phrases in listed for phrase in phrases}
    company = Counter(piece for own in set(pieces.values()) for piece in own)
    recurs = {phrase: [company[piece] > 1 for piece in own] for phrase, own in pieces.items() if len(own) > 1}
    entries = {frozenset(map(canonical, phrases)) for phrases in listed}
    uses = Counter(entry for own in entries for entry in own)
    quoted = {canonical(phrase) for cell in cells for phrase in _quoted(cell.strip())}

    if any(cell.lstrip().startswith("[") for cell in cells):
        return False, quoted
    if any(len(own) > 1 and uses[entry] > 1 for own in entries for entry in own):
        # The column has another separator. Beside that in one cell, a comma is likelier to be part of a name.
        beside = {entry for own in entries if len(own) > 1 for entry in own}
        unsure = [phrase for phrase in recurs if not all(recurs[phrase])]
        if doubtful := [phrase for phrase in unsure if canonical(phrase) not in beside]:
            raise UserError(
                f"{place}: {doubtful[0][:60]!r} could be one label, or several. If a comma always separates labels, "
                'pass --label_format lists. Otherwise write the lists as JSON, such as ["a, b", "c"].'
            )
        return False, set(map(canonical, unsure))
    if any(map(all, recurs.values())):
        return False, set()
    if doubtful := [phrase for phrase in recurs if any(recurs[phrase])]:
        raise UserError(
            f"{place}: {doubtful[0][:60]!r} could be one class, or a list of labels. "
            "Pass --label_format classes or --label_format lists."
        )
    return True, set()


def _check_count(count: int, subject: str) -> None:
    if count > MAX_LABELS:
        raise UserError(f"{subject} more than the limit of {MAX_LABELS:,} labels. Check --labels, or merge rare ones.")
