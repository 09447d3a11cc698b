"""Which task a user's label columns describe. Where their cells have two readings, the user is asked."""

import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from polarkit.data.annotators import column_votes, numbered_columns
from polarkit.data.corrections import with_stated_format
from polarkit.data.label_cells import (
    NO_CLASS,
    Answer,
    CellParser,
    class_name,
    joined_votes,
    joins_digits,
    listed_labels,
    number,
    pieces,
    unknown_flag,
)
from polarkit.data.labels import ROUNDING, positional_labels, read_columns, shown_cell
from polarkit.data.tables import LabelCell, Table, Votes, canonical, listing
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions
from polarkit.tasks import Task, custom_task

MAX_LABELS = 1000
# The commonest cells show a column's format, and a column of free text is then refused without parsing all of it.
TELLING_CELLS = 10 * MAX_LABELS
# A list of labels names none twice, but for a slip. Of lists of votes, most do.
SLIPS, AGREEMENTS = 0.05, 0.5
_NAMED_FOR_VOTES = re.compile("vote|annotations|annotators|ratings|judge?ments")
# Classes that may as well mean unknown, and marks that may as well join two labels.
DOUBTFUL_CLASSES = ("na", "n/a")
DOUBTFUL_SEPARATORS = "#_+/&"
# What one annotator said, and in how many rows.
Counted = list[tuple[Answer, int]]


def infer_task(names: Sequence[str], tables: Sequence[Table], options: ReadOptions) -> tuple[Task, ReadOptions]:
    """The task that --labels describes, and the options with what was found out about the cells."""
    _check_count(len(names), "--labels names")
    options = with_stated_format(options, tables[0], names)
    if len(names) > 1:
        task = custom_task(tuple(names), exclusive=_exclude_each_other(names, tables, options))
    else:
        column = LabelColumn(names[0], tables, options)
        task, options = column.task(), column.options
    taken = {"id", *(canonical(f"prob_{label}") for label in task.labels)}
    if clashes := [label for label in task.labels if canonical(label) in taken]:
        raise UserError(
            f"{tables[0].file}, column {task.column or clashes[0]!r}: a label can't be named {clashes[0]!r}, "
            "since prediction tables have a column of that name already. Rename it."
        )
    return task, options


def _exclude_each_other(names: Sequence[str], tables: Sequence[Table], options: ReadOptions) -> bool:
    """Counts that always add up to all the votes are those of a choice among classes."""
    if options.label_format in ("classes", "lists") or not options.votes_out_of:
        return options.label_format == "classes"
    # A prediction table, which score.py brings along, has no counts.
    counted = [table for table in tables if not table.find(f"prob_{names[0]}")]
    read = [read_columns(table, names, lambda _: None, options) for table in counted]
    sums = np.concatenate([(own.gold if own.soft is None else own.soft).sum(axis=1) for own in read])
    return bool((~np.isnan(sums)).any() and not (np.abs(sums - 1) > 1e-4).any())


class LabelColumn:
    """A single --labels column, or its annotators' columns. Finding its task may settle some of `options`."""

    def __init__(self, name: str, tables: Sequence[Table], options: ReadOptions) -> None:
        self.name, self.options, self.given = name, options, options.label_format
        self.place = f"{tables[0].file}, column {name!r}"
        self.is_named_for_votes = bool(_NAMED_FOR_VOTES.search(name.casefold()))
        self.is_numbered = any(numbered_columns(table, name) for table in tables)
        # Each distinct cell, with the names of a ClassLabel column, and where it was first seen.
        self.cells: Counter[tuple[LabelCell, tuple[str, ...]]] = Counter()
        self.sources: list[tuple[Table, str, Sequence[LabelCell]]] = []
        for table in tables:
            stated = (column, table.label_cells(column)) if (column := table.find(name)) else None
            for column, cells in filter(None, (stated, column_votes(table, name))):
                coded = tuple(table.class_names.get(column, ()))
                self.cells.update({(cell, coded): count for cell, count in Counter(cells).items()})
                self.sources.append((table, column, cells))
        self.is_coded = any(coded for _, coded in self.cells)

    def task(self) -> Task:
        whole_cells = list(self._answers(TELLING_CELLS, split_votes=False))
        if self.given == "lists" and (width := self._flags_in_each(whole_cells)):
            return custom_task(positional_labels(self.name, width), column=self.name)
        if self.given in (None, "classes") and self._holds_votes(whole_cells):
            self.options = replace(self.options, label_format="votes")
        has_votes = self.options.label_format == "votes" or any(isinstance(own, Votes) for own, _ in whole_cells)
        answers = list(self._answers(TELLING_CELLS))
        if any(isinstance(answer, dict) for answer, _ in answers):
            return self._task_of_objects(answers)

        lists = [answer for answer, _ in answers if isinstance(answer, list)]
        names = {name for answer, _ in answers for name in _names_in(answer)}
        # Annotation tools write a single choice as a list too.
        choices = self.given == "classes" or (has_votes and self.given != "lists" and len(names) > 1)
        if choices and all(len(own) <= 1 for own in lists):
            self._refuse_empty_choices(answers)
            answers = [(name, count) for answer, count in answers for name in _names_in(answer)]
        elif self.given == "classes":
            raise UserError(f"{self.place} has lists of several labels. Pass --label_format lists, or votes.")
        if self._is_binary(answers):
            self._refuse_numbered_lists(answers)
            return custom_task((self.name,))
        if self.is_numbered and self.given is None:
            self._refuse_slots(whole_cells)
        exclusive, whole = self._reading(answers, are_single=bool(lists) or self.options.label_format == "votes")
        return self._named_task(exclusive, whole)

    def _answers(self, most: int | None, split_votes: bool = True) -> Iterator[tuple[Answer, int]]:
        """The commonest known cells or, with `split_votes`, the single votes in them."""
        parsers = {coded: CellParser(self.name, self.options, coded) for coded in {coded for _, coded in self.cells}}

        def single(parser: CellParser, answer: Answer) -> Iterator[Answer]:
            if isinstance(answer, Votes) and split_votes:
                for vote in answer:
                    yield from single(parser, parser.parse_vote(vote))
            elif isinstance(answer, list):
                yield ["" if parser.is_unknown(item) else item for item in answer]
            elif answer is not None and not (isinstance(answer, str) and self._is_missing(answer)):
                yield answer

        for (cell, coded), count in self.cells.most_common(most):
            try:
                yield from ((answer, count) for answer in single(parsers[coded], parsers[coded].parse(cell)))
            except ValueError as fault:
                table, column, cells = next(source for source in self.sources if cell in source[2])
                raise UserError(f"{table.place(cells.index(cell), column)}: {shown_cell(cell)} {fault}.") from None

    def _is_missing(self, word: str) -> bool:
        return not word or (word.casefold() in NO_CLASS and not self.is_coded)

    def _entries(self, cells: Counted) -> list[tuple[list[str], int]]:
        """Each cell as a list, whether it is written as one or joined."""
        words = {answer for answer, _ in cells if isinstance(answer, str)}
        digits = joins_digits(words) or (self.is_named_for_votes and words <= {"0,0", "0,1", "1,0"})

        def split(cell: str) -> list[str]:
            return (
                [cell]
                if self.options.label_separator or (number(cell) is not None and not digits)
                else joined_votes(cell)
            )

        return [(own if isinstance(own, list) else split(own), n) for own, n in cells if isinstance(own, list | str)]

    def _flags_in_each(self, cells: Counted) -> int:
        """How many 0/1 flags or shares a cell has, if that is several, and the same but for a few slips."""
        entries, widths = self._entries(cells), Counter[int]()
        for own, count in entries:
            widths[len(own)] += count
        if not entries or self.is_coded or not _are_shares(item for own, _ in entries for item in own):
            return 0
        width, rows = widths.most_common(1)[0]
        return width if width > 1 and rows >= (1 - SLIPS) * widths.total() else 0

    def _holds_votes(self, cells: Counted) -> bool:
        entries = [([canonical(item) for item in own if item], count) for own, count in self._entries(cells)]
        several = [(own, count) for own, count in entries if len(own) > 1]
        values = {item for own, _ in entries for item in own}
        if not several:
            return False
        repeats = sum(count for own, count in several if len(set(own)) < len(own)) / sum(n for _, n in several)
        if _are_shares(values) and not self.is_coded:
            # Nobody writes a multi-hot list with yes and no.
            is_one_hot = all(len(own) > 2 and sum(number(item) or 0 for item in own) == 1 for own, _ in entries)
            if (self.is_named_for_votes and not is_one_hot) or "yes" in values or "no" in values:
                return True
            if width := self._flags_in_each(cells):
                raise UserError(
                    f"{self.place} has {width} numbers in each cell. If they are annotators' votes on one label, pass "
                    f"--label_format votes. If they are flags for {width} labels, pass --label_format lists."
                )
            return repeats > 0
        are_enough = sum(count for _, count in several) >= min(10, sum(count for _, count in entries) / 2)
        if (repeats > AGREEMENTS and are_enough) or (repeats and (self.is_named_for_votes or self.given)):
            return True
        if repeats > SLIPS:
            raise UserError(
                f"{self.place} has lists that name a label twice. If each entry is one annotator's vote, pass "
                "--label_format votes. If they are the labels that hold, pass --label_format lists."
            )
        return False

    def _is_binary(self, answers: Counted) -> bool:
        if self.options.votes_out_of:
            return True
        if self.given in ("classes", "lists") or self.is_coded or any(isinstance(own, list) for own, _ in answers):
            return False
        cells: Counter[str] = Counter()
        for answer, count in answers:
            cells[str(answer)] += count
        if self.given == "votes":
            return _are_shares(cells)
        # NA among numbers is unknown, but it must not make a column of names pass for one of numbers.
        values = {cell: number(cell) for cell in cells if cell.casefold() not in DOUBTFUL_CLASSES}
        numbers = [cell for cell, value in values.items() if value is not None]
        # A few words among numbers are slips to report, not classes.
        return 2 * len(numbers) > len(values) or 2 * sum(cells[own] for own in numbers) >= sum(
            map(cells.__getitem__, values)
        )

    def _task_of_objects(self, answers: Counted) -> Task:
        objects = [answer for answer, _ in answers if isinstance(answer, dict)]
        keys = {key for own in objects for key in own}
        if self.given not in ("classes", "lists") and {number(key) for key in keys} <= {0, 1}:
            return custom_task((self.name,))
        if self.given:
            return self._named_task(self.given != "lists")
        totals = np.array([sum(own.values()) for own in objects])
        if all(value <= 1 for own in objects for value in own.values()):
            exclusive = len(keys) > 1 and bool((np.abs(totals - 1) <= ROUNDING).all())
            if (
                self.is_named_for_votes
                and not exclusive
                and all(value % 1 == 0 for own in objects for value in own.values())
            ):
                raise UserError(
                    f"{self.place} has a 0 or 1 for each of: {listing(sorted(keys))}. If those are annotators, pass "
                    "--label_format votes. If they are labels, pass --label_format lists."
                )
            return self._named_task(exclusive)
        if self.options.votes_out_of:
            return self._named_task(set(map("{:g}".format, totals)) == {self.options.votes_out_of})
        if np.ptp(totals) and not self.is_named_for_votes:
            raise UserError(
                f"{self.place} has a count for each label. If each annotator chose one class, pass --label_format "
                "classes. If they could choose several, give --votes_out_of the number of annotators, or its column."
            )
        return self._named_task(exclusive=True)

    def _refuse_empty_choices(self, answers: Counted) -> None:
        empty = sum(count for answer, count in answers if answer == [])
        if self.given is None and empty > SLIPS * sum(count for _, count in answers):
            raise UserError(
                f"{self.place}: {empty:,} annotations choose nothing. If they were skipped, and the others choose one "
                "class, pass --label_format classes. If no label holds in them, pass --label_format lists."
            )

    def _refuse_numbered_lists(self, answers: Counted) -> None:
        """Among labels that are numbered from 0 up, `8,20` is two of them."""
        cells = [str(answer) for answer, _ in answers]
        joined = next((cell for cell in cells if re.fullmatch(r"\d+(,[1-9]\d*)+", cell)), None)
        has_large_numbers = any(cell.isdecimal() and int(cell) > 1 for cell in cells)
        if joined and has_large_numbers and not self.options.votes_out_of and self.options.label_format is None:
            raise UserError(
                f"{self.place}: {joined[:40]!r} looks like several numbered labels. Pass --label_format lists."
            )

    def _refuse_slots(self, cells: Counted) -> None:
        """Numbered columns of names could also be a post's first, second and third label."""
        rows = [[canonical(str(vote)) for vote in own] for own, _ in cells if isinstance(own, Votes)]
        rows = [[vote for vote in row if vote not in ("none", "-", *NO_CLASS, *DOUBTFUL_CLASSES)] for row in rows]
        if any(len(row) > 1 for row in rows) and all(len(set(row)) == len(row) for row in rows):
            raise UserError(
                f"{self.place}: its numbered columns never agree. If they are annotators' votes all the same, pass "
                "--label_format votes. If they list a post's labels, join them into one column, with ; between them."
            )

    def _reading(self, answers: Counted, are_single: bool) -> tuple[bool, set[str]]:
        """Whether the cells name exclusive classes, and which names stay whole if they list labels instead."""
        plain = {answer for answer, _ in answers if isinstance(answer, str)}
        lists = [answer for answer, _ in answers if isinstance(answer, list)]
        if self.options.label_separator and not (self.given == "classes" or self.options.label_format == "votes"):
            return False, set(map(canonical, plain)) - {"none"}
        if lists or self.given == "lists":
            return False, {canonical(name) for own in lists for name in own}
        if are_single or self.given:
            return True, set()
        if _joined_by("#", plain, all):
            self.options = replace(self.options, label_separator="#")
            return False, set(map(canonical, plain)) - {"none"}
        exclusive, whole = _comma_reading(plain, self.place)
        for mark in DOUBTFUL_SEPARATORS if exclusive else ():
            if cell := _joined_by(mark, plain, any if mark == "#" else all):
                raise UserError(
                    f"{self.place}: {cell[:60]!r} could be one class, or labels joined by {mark}. "
                    f"Pass --label_format classes or --label_separator {shlex.quote(mark)}."
                )
        return exclusive, whole

    def _named_task(self, exclusive: bool, whole: Collection[str] = ()) -> Task:
        spellings: Counter[str] = Counter()
        for answer, count in self._answers(None):
            if isinstance(answer, str) and not exclusive:
                answer = listed_labels(answer, whole)
            names = [name for name in _names_in(answer) if not self._is_missing(name)]
            spellings.update(dict.fromkeys(map(class_name, names) if exclusive else names, count))
            if len(spellings) > TELLING_CELLS:
                break
        # "Spam" and "spam" are one class, under the commoner spelling.
        labels = {canonical(name): name for name in sorted(spellings, key=lambda name: (spellings[name], name))}
        _check_count(len(labels), f"{self.place} holds")
        doubtful = [name for name in labels.values() if name.casefold() in DOUBTFUL_CLASSES]
        if doubtful and not (self.given or self.options.unknown_values or self.is_coded):
            raise UserError(
                f"{self.place}: {doubtful[0]!r} could be a label, or mean unknown. "
                f"Pass --label_format {'classes' if exclusive else 'lists'} or {unknown_flag(doubtful[0])}."
            )
        loose = {unicodedata.normalize("NFKC", key).rstrip("."): name for key, name in labels.items()}
        if not self.given and (twins := [name for name in labels.values() if name not in loose.values()]):
            raise UserError(
                f"{self.place}: {twins[0][:40]!r} is also spelt with or without a full stop, or in other forms of its "
                f"letters. Correct that, or pass --label_format {'classes' if exclusive else 'lists'} to keep both."
            )
        if len(labels) < (2 if exclusive else 1):
            raise UserError(
                f"{self.place} has no two classes to tell apart ({listing(labels.values()) or 'it names none'}). "
                "Label the other rows too: a blank cell means unknown."
            )
        return custom_task(in_order(labels.values()), exclusive, self.name)


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Splits depend on the order of the labels, so it must stay as it is: all separators sort as one underscore."""
    return tuple(sorted(labels, key=lambda label: (re.sub(r"[\s_/-]+", "_", canonical(label)), canonical(label))))


def _names_in(answer: Answer) -> list[str]:
    return [name for name in ([answer] if isinstance(answer, str) else answer or ()) if name]


def _are_shares(cells: Iterable[str]) -> bool:
    return all((value := number(cell)) is not None and not (value < 0 or value > 1) for cell in cells)


def _joined_by(mark: str, cells: Collection[str], quantifier: Callable[[Iterable[bool]], bool]) -> str | None:
    """A cell of several pieces, of which `any` or `all` are also cells by themselves."""
    alone = set(map(canonical, cells))
    for cell in sorted(cells):
        own = cell.split(mark)
        is_joined = len(own) > 1 and all(piece and piece == piece.strip() for piece in own)
        if is_joined and quantifier(canonical(piece) in alone and number(piece) is None for piece in own):
            return cell
    return None


def _comma_reading(cells: Collection[str], place: str) -> tuple[bool, set[str]]:
    """Whether the cells name exclusive classes, and which names with a comma stay whole if they are lists instead.

    A comma may be part of a name, as in "Health, safety". What tells a list is that its pieces recur in other company.
    """
    listed = [pieces(cell, "[;|]") for cell in sorted(cells)]
    parts = {phrase: frozenset(map(canonical, pieces(phrase))) for phrases in listed for phrase in phrases}
    company = Counter(piece for own in set(parts.values()) for piece in own)
    recurs = {phrase: [company[piece] > 1 for piece in own] for phrase, own in parts.items() if len(own) > 1}
    entries = {frozenset(map(canonical, phrases)) for phrases in listed}
    uses = Counter(entry for own in entries for entry in own)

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
