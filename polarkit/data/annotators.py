"""Votes that are spread over a table: a column, a row or a file for each annotator."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

import numpy as np

from polarkit.data.exports import QUESTION, is_doccano, is_label_studio_table
from polarkit.data.headers import find_roles
from polarkit.data.languages import normalise
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.data.tables import LabelCell, Table, Votes, canonical
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions

_PERSON = "annotator|rater|coder|worker|labell?er|judge"
# One annotator among several, as in a column's name.
VOTER = rf"(?:{_PERSON}|ann|a)_?\d+"
# The name of a column or a key that says who gave a label.
ANNOTATOR = re.compile(rf"_?(?:{_PERSON})_?(?:id|name)?|completed_by")
# The value of --annotator_column for a file for each annotator.
BY_FILE = "file"


def voter_columns(table: Table, label: str) -> list[str]:
    """Columns such as toxic_a1 or Annotator2_toxic."""
    name = re.escape(canonical(label))
    pattern = re.compile(f"{VOTER}[_.]{name}|{name}[_.]{VOTER}")
    return [column for column in _with_digits(table) if pattern.fullmatch(canonical(column))]


def numbered_columns(table: Table, label: str) -> list[str]:
    """Columns such as toxic_1 and toxic_2, where there is no column toxic."""
    pattern = re.compile(rf"{re.escape(canonical(label))}_?\d+")
    columns = [column for column in _with_digits(table) if pattern.fullmatch(canonical(column))]
    # In a prediction table they are classes, such as LABEL_0.
    return columns if len(columns) > 1 and not table.find(label) and not table.find(f"prob_{columns[0]}") else []


def _with_digits(table: Table) -> list[str]:
    return [column for column in table.header if re.search(r"\d", column)]


def column_votes(table: Table, label: str) -> tuple[str, list[LabelCell]] | None:
    """The first of a label's annotators' columns, and each row's votes."""
    columns = voter_columns(table, label) or numbered_columns(table, label)
    if not columns:
        return None
    # A blank among these is an annotator who did not see the post, whatever --blank_is_zero says.
    rows = zip(*map(table.label_cells, columns), strict=True)
    return columns[0], [Votes(filter(None, row)) or "" for row in rows]


def has_label(table: Table, label: str) -> bool:
    return bool(table.find(label) or voter_columns(table, label) or numbered_columns(table, label))


def voted_labels(table: Table) -> list[str]:
    """The labels that have a column for each annotator."""
    pattern = re.compile(rf"^{VOTER}[_.]|[_.]{VOTER}$|_?\d+$", re.IGNORECASE)
    stems = dict.fromkeys(pattern.sub("", column) for column in table.header if pattern.search(column))
    return [stem for stem in stems if stem and not table.find(stem) and has_label(table, stem)]


def annotator_advice(table: Table) -> str | None:
    """For a table in which posts recur."""
    column = next((column for column in table.header if ANNOTATOR.fullmatch(canonical(column))), None)
    if column is None:
        return None
    return f"If each row is one annotator's vote, pass --annotator_column {shlex.quote(column)}."


def refuse_unmerged(tables: Sequence[Table], texts: np.ndarray, options: ReadOptions) -> None:
    """Without ids to clash, votes would pass for posts, and a score would be one for each vote."""
    advice = None if options.annotator_column or is_label_studio_table(tables[0]) else annotator_advice(tables[0])
    if advice and len(set(texts)) < 0.75 * len(texts):
        raise UserError(
            f"{tables[0].file} has {len(texts):,} rows, but only {len(set(texts)):,} different texts. {advice} "
            "If each is a post of its own, pass --annotator_column none."
        )


@dataclass(frozen=True)
class MergedTable(Table):
    """A row for each post. It has the cells of the post's first row, and all the annotators' votes."""

    first_rows: Sequence[tuple[Table, int]] = ()

    def place(self, row: int, column: str | None = None) -> str:
        table, own = self.first_rows[row]
        return table.place(own, column)


def one_row_a_post(
    tables: Iterator[Table], files: int, options: ReadOptions, labels: Sequence[str], say: Callable[[str], None]
) -> Iterator[Table]:
    """Where there is nothing to merge, the tables pass through and are not held."""
    first = next(tables, None)
    if first is None:
        return
    annotator, tables = options.annotator_column, chain([first], tables)
    if QUESTION in first.header:
        annotator = QUESTION
    elif annotator is None and is_label_studio_table(first):
        annotator = "annotator"
    elif annotator is None and is_doccano(first) and files > 1:
        held = list(tables)
        annotator, tables = BY_FILE if _share_posts(held) else None, iter(held)
    if annotator is None or canonical(annotator) == "none":
        yield from tables
        return
    if annotator == BY_FILE:
        # The files are named for people, and Ben or Bo is no language here.
        tables = (replace(table, language=normalise(options.language or UNKNOWN_LANGUAGE)) for table in tables)
    for _, same_language in groupby(tables, lambda table: table.language):
        yield _merged(list(same_language), annotator, options, labels, say)


def _share_posts(tables: Sequence[Table]) -> bool:
    """Whether another file has some of the first one's posts."""
    first, *others = ((table.file, set(zip(table.cells("id"), table.cells("text"), strict=True))) for table in tables)
    return any(file != first[0] and posts & first[1] for file, posts in others)


def _merged(
    tables: Sequence[Table], annotator: str, options: ReadOptions, labels: Sequence[str], say: Callable[[str], None]
) -> Table:
    rows = [(table, row) for table in tables for row in range(len(table))]
    by_file = annotator == BY_FILE and not tables[0].find(BY_FILE)
    remedy = "Check --annotator_column."
    voters = [
        voter
        for table in tables
        for voter in ([table.file] * len(table) if by_file else table.cells(table.require(annotator, remedy)))
    ]
    # For each post, each annotator's row. A row that names nobody counts by itself.
    posts: dict[str, dict[str | int, int]] = {}
    for row, (key, voter) in enumerate(zip(_post_keys(tables, rows, options, labels), voters, strict=True)):
        posts.setdefault(key, {})[voter.strip() or row] = row
    if repeats := len(rows) - sum(map(len, posts.values())):
        say(f"{repeats:,} rows of {tables[0].file} repeat an annotator's vote on a post. The last one counts.")

    firsts = [next(iter(own.values())) for own in posts.values()]
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.header):
        values = [value for table in tables for value in table.objects(name)]
        columns[name] = [values[row] for row in firsts]
    for name in filter(None, {table.find(label) for table in tables for label in labels}):
        cells = [cell for table in tables for cell in table.label_cells(table.find(name) or name)]
        # A file of one annotator's labels lists the posts that they did not see too.
        cells = ["" if by_file and cell == "[]" else cell for cell in cells]
        columns[name] = [Votes(cells[row] for row in own.values()) for own in posts.values()]
    merged = MergedTable(
        tables[0].file,
        header=(),
        values=(),
        positions=firsts,
        language=tables[0].language,
        class_names=tables[0].class_names,
        first_rows=[rows[row] for row in firsts],
    )
    return merged.with_columns(columns)


def _post_keys(
    tables: Sequence[Table], rows: Sequence[tuple[Table, int]], options: ReadOptions, labels: Sequence[str]
) -> list[str]:
    """What tells which rows are about one post: their id or, where ids number the votes, their text."""
    ids: list[str] = []
    texts: list[str] = []
    for table in tables:
        roles = find_roles(table, options, labels, need_text=False, say=lambda _: None)
        if not (roles.id or roles.text):
            table.require("text", "Name the column of texts with --text_column, or that of ids with --id_column.")
        ids += [cell.strip() for cell in table.cells(roles.id)] if roles.id else [""] * len(table)
        texts += table.texts(roles.text) if roles.text else [""] * len(table)
    if (options.annotator_column or QUESTION in tables[0].header) and len(set(ids)) == len(ids) and any(texts):
        return texts
    first_texts: dict[str, str] = {}
    for (table, row), post_id, text in zip(rows, ids, texts, strict=True):
        if post_id and first_texts.setdefault(post_id, text).split() != text.split():
            raise UserError(
                f"{table.place(row)}: the id {post_id[:60]!r} has another text in an earlier row. Name the posts' ids "
                "with --id_column, or pass --id_column none to join the votes by text."
            )
    return [post_id or f"\0{text}" for post_id, text in zip(ids, texts, strict=True)]
