"""Which row is the header, and which columns hold the text, the id and the language."""

import functools
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from polarkit.data.tables import Table, canonical, listing
from polarkit.errors import UserError
from polarkit.settings.config import FOR_TRAINING, ReadOptions

_POSTS = ("text", "tweet", "comment", "message", "post", "sentence", "review", "utterance")
TEXT_NAMES = (*_POSTS, *(f"{post}_text" for post in _POSTS[1:]), "content", "body", "full_text", "texto", "texte")
ID_NAMES = ("id", *(f"{post}_id" for post in _POSTS), "example_id", "row_id")
LANGUAGE_NAMES = ("lang", "language", "lang_code", "language_code", "locale")
# A header is looked for in this many rows.
HEAD_ROWS = 30
# The column by which sample.py marks the posts that it picked for training.
DRAWN_FOR = "drawn_for"


def expected_names(options: ReadOptions, others: Iterable[str]) -> frozenset[str]:
    flags = (options.text_column, options.id_column, options.language_column, options.group_column)
    return frozenset(map(canonical, (*TEXT_NAMES, *ID_NAMES, *LANGUAGE_NAMES, *others, *filter(None, flags))))


def known_names(row: Sequence[str], expected: Collection[str]) -> int:
    return len({name for cell in row if len(cell) < 200 and (name := canonical(cell)) in expected})


def has_text_name(names: Iterable[str]) -> bool:
    return any(canonical(name) in TEXT_NAMES for name in names)


def header_row(rows: Sequence[Sequence[str]], expected: Collection[str]) -> int:
    """The first row with the most expected names. Whatever lies above it is a title."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]

    def evidence(row: int) -> int:
        known = known_names(rows[row], expected)
        # One name alone may be a value, such as the text "comment", so the rows above must look like a title.
        under_title = max(filled[:row], default=0) < filled[row] or not filled[row - 1]
        return known if known > 1 or under_title else 0

    best = max(range(len(rows)), key=evidence)
    return best if evidence(best) else filled.index(max(filled))


def refuse_headerless(file: str, rows: Sequence[Sequence[str]], options: ReadOptions) -> None:
    """`rows` begin with what would be taken for the header. A name is no number, and does not recur in its column."""
    first, *rest = rows
    if len(first) < 2 or known_names(first, expected_names(options, ())):
        return
    for column, cell in enumerate(first):
        below = {row[column] for row in rest if len(row) > column}
        if cell.strip() and (cell in below or cell.lstrip("-").isdecimal() or len(cell.split()) > 8):
            raise UserError(
                f"{file} has rows of {len(first)} cells, and no header row. Name the columns in their order, as in "
                f"--column_names {','.join(_likely_names(rows))}. "
                "If each whole line is a text, pass --input_format lines."
            )


def _likely_names(rows: Sequence[Sequence[str]]) -> list[str]:
    """For an example that needs little correcting: the wordiest column is the text, and a distinct one the id."""
    columns = list(zip(*(row for row in rows if len(row) == len(rows[0])), strict=True))
    words = [sum(len(cell.split()) for cell in column) / len(column) for column in columns]
    names: list[str] = []
    for column, own in zip(columns, words, strict=True):
        role = "text" if own == max(words) > 1.5 else "id" if len(set(column)) == len(column) > 2 else "label"
        names.append(f"column{len(names) + 1}" if role in names else role)
    return names


@dataclass(frozen=True)
class Roles:
    """The columns of a table that have a meaning besides the labels."""

    text: str | None
    id: str | None
    language: str | None
    group: str | None


def find_roles(table: Table, options: ReadOptions, labels: Collection[str], need_text: bool, say: Callable) -> Roles:
    """A flag wins, then the role's plain name. Any other choice is announced, and none is made between rivals."""
    flagged = (options.text_column, options.id_column, options.language_column, options.group_column)
    taken = {canonical(name) for name in (*labels, *filter(None, flagged))}

    beside_text = functools.cache(table.fields_of)

    def choose(role: str, given: str | None, usual: Sequence[str], required: bool = False) -> str | None:
        if given is not None:
            if canonical(given) in ("", "none") and not required:
                return None
            # A prediction table has no text and calls its ids `id`, whatever the flags say of the gold file.
            if need_text or role not in ("text", "id") or table.find(given):
                return table.require(given, f"Check --{role}_column.")
        found = [column for name in usual if (given or name not in taken) and (column := table.find(name))]
        if not found and role != "text" and (parent := (options.text_column or "").rpartition(".")[0]):
            # The post's other fields lie beside its text.
            found = [f"{parent}.{name}" for name in sorted(beside_text(parent).intersection(usual), key=usual.index)]
        if found and canonical(found[0]) in (role, usual[0]):
            return found[0]
        if len(found) == 1:
            say(f"taking the {role} from the column {found[0]!r}. Pass --{role}_column to choose another.")
            return found[0]
        if required:
            raise _no_text_column(table, found)
        if found:
            say(f"the {role} could be in any of {listing(found)}, so none is used. Pass --{role}_column to choose.")
        return None

    text = choose("text", options.text_column, TEXT_NAMES, need_text)
    return Roles(
        text,
        # Without texts no ids can be made, so the ones in a prediction table count even under `--id_column none`.
        choose("id", options.id_column, ID_NAMES) or (None if text else table.find("id")),
        choose("language", options.language_column, LANGUAGE_NAMES),
        choose("group", options.group_column, ()),
    )


def picked_rows(table: Table) -> np.ndarray | None:
    """Which rows a model chose because it was unsure of them, if the table says."""
    column = table.find(DRAWN_FOR)
    return np.array([canonical(cell) == FOR_TRAINING for cell in table.cells(column)], bool) if column else None


def _no_text_column(table: Table, rivals: Sequence[str]) -> UserError:
    paths = table.paths()
    rivals = rivals or [path for path in paths if canonical(path.rpartition(".")[2]) in TEXT_NAMES]
    if len(rivals) == 1:
        return UserError(
            f"{table.file} has its text inside another column. Pass --text_column {shlex.quote(rivals[0])}."
        )
    if rivals:
        return UserError(
            f"{table.file} could have its text in any of: {listing(rivals)}. Name the right one with --text_column."
        )
    return UserError(
        f"{table.file} has no column 'text'. Its columns are: {listing(paths, 20)}. Name the right one with "
        "--text_column. If there is no header row, name the columns with --column_names."
    )
