"""Finding a sample's posts in the scored table again, after a spreadsheet may have rewritten their ids."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from polarkit.data.grouping import GroupColumn
from polarkit.data.tables import Table, canonical
from polarkit.errors import UserError
from polarkit.study.scored import ScoredTable

# If more of a sample's texts than this are not those of their ids, it is a sample of something else.
MOST_EDITED = 0.2


class Post(NamedTuple):
    """A scored post that shares its id or its text with a row of the sample."""

    row: int
    id: str
    text: str


def find_posts(scored: ScoredTable, tables: Sequence[Table], ids: pa.Array, texts: pa.Array) -> np.ndarray:
    """For each row of the tables, its place in `scored`.

    The id decides if the text agrees. A spreadsheet turns 007 into 7 and rounds a long id, so where it does not, the
    text decides, and among its copies what is left of the id, then the --by columns.
    """
    ids, texts = pc.utf8_trim_whitespace(ids), _comparable(texts)
    by_id = _posts_with(scored, "id", ids)
    rows = np.full(len(ids), -1)
    sampled = list(zip(ids.to_pylist(), texts.to_pylist(), strict=True))
    for place, (id_, text) in enumerate(sampled):
        same = [post.row for post in by_id[id_] if post.text == text or not (text and post.text)]
        if len(same) == 1:
            rows[place] = same[0]

    if not len(unsure := np.flatnonzero(rows < 0)):
        return rows
    by_text = _posts_with(scored, "text", texts.take(unsure))
    places = [(table, row) for table in tables for row in range(len(table))]
    groups = [key for table in tables for key in _stated_groups(scored, table)]
    chooser, strangers = Chooser(scored, rows[rows >= 0]), []
    for place in unsure.tolist():
        id_, text = sampled[place]
        if by_text[text]:
            rows[place] = chooser.choose(by_text[text], id_, groups[place])
        elif len(by_id[id_]) == 1:
            # Its text has been edited, or saved in another encoding.
            rows[place] = by_id[id_][0].row
            strangers += [place] if _outline(text) != _outline(by_id[id_][0].text) else []
        else:
            raise _unmatched(scored, *places[place], id_, len(by_id[id_]))
    if len(strangers) > MOST_EDITED * len(rows):
        raise UserError(
            f"{Table.place(*places[strangers[0]])}: this id has another text in {scored.name}, and so do "
            f"{len(strangers) - 1:,} more. Give the table that the sample was drawn from. If the texts were translated "
            "or edited on purpose, delete their column."
        )
    return rows


class Chooser:
    """Chooses among the copies of a text."""

    def __init__(self, scored: ScoredTable, taken: np.ndarray) -> None:
        self.groups = scored.groups
        self.keys = np.array([list(map(canonical, key)) for key in scored.groups.keys], object)
        self.is_free = np.ones(len(scored), bool)
        self.is_free[taken] = False
        self.random = np.random.default_rng(0)
        # By text: its copies' rows, ids, and ids as numbers. One text may have a great many.
        self.copies: dict[str, tuple[np.ndarray, ...]] = {}

    def choose(self, copies: list[Post], id_: str, group: tuple[str, ...]) -> int:
        if (text := copies[0].text) not in self.copies:
            rows, ids, _ = zip(*copies, strict=True)
            numbers = [float(own) if own.isascii() and own.isdecimal() else np.nan for own in ids]
            self.copies[text] = np.array(rows), np.array(ids, object), np.array(numbers)
        places, names, values = self.copies[text]
        value, step = _as_number(id_)
        agreeing = (self.keys == np.array(list(map(canonical, group)), object)).sum(axis=1)[self.groups.codes[places]]
        best = np.ones(len(places), bool)
        for sign in (names == id_, np.abs(values - value) < step, agreeing, self.is_free[places]):
            best &= sign == sign[best].max()
        # The first would favour the earliest dates.
        row = int(self.random.choice(places[best]))
        self.is_free[row] = False
        return row


def _outline(text: str) -> str:
    """What survives a wrong encoding, and a text being cut short."""
    return re.sub("[^a-z0-9]", "", text.lower())[:20]


def _comparable(texts: pa.Array) -> pa.Array:
    return pc.utf8_trim(pc.replace_substring(texts, "\r\n", "\n"), "' \t\r\n")


def _posts_with(scored: ScoredTable, column: str, wanted: pa.Array) -> dict[str, list[Post]]:
    found, wanted = defaultdict(list), wanted.filter(pc.not_equal(wanted, ""))
    for start, batch in scored.batches():
        values = _comparable(batch[column]) if column == "text" else batch[column]
        rows = pc.indices_nonzero(pc.is_in(values, wanted))
        ids, texts = batch["id"].take(rows).to_pylist(), _comparable(batch["text"].take(rows)).to_pylist()
        for post in map(Post, (rows.to_numpy() + start).tolist(), ids, texts):
            found[getattr(post, column)].append(post)
    return found


def _stated_groups(scored: ScoredTable, table: Table) -> list[tuple[str, ...]]:
    """What each row's own --by cells say, as far as it has them."""
    columns = []
    for own in scored.grouping.columns:
        cells = table.cells(name) if (name := table.find(own.name)) else [""] * len(table)
        # A sample holds the period's name, and a row that was copied from the export holds the date.
        with contextlib.suppress(UserError):
            (column := GroupColumn(own.name, own.period)).add(table, slice(None))
            values, indices = column.finish()
            cells = [values[index] for index in indices]
        columns.append(cells)
    return list(zip(*columns, strict=True)) or [()] * len(table)


def _as_number(id_: str) -> tuple[float, float]:
    """An id's value, and by how much rounding may have changed it. Spreadsheets keep 15 digits."""
    if not re.fullmatch(r"[0-9]{1,30}([.,][0-9]+)?([eE]\+?[0-9]{1,2})?", id_):
        return np.nan, 0
    value = Decimal(id_.replace(",", "."))
    return float(value), 10.0 ** max(int(value.as_tuple().exponent), value.adjusted() - 14, 0)


def _unmatched(scored: ScoredTable, table: Table, row: int, id_: str, count: int) -> UserError:
    if not scored.has & {"id", "text"}:
        return UserError(f"{scored.name} has no ids or texts to join on. Name them with --id_column or --text_column.")
    if count:
        return UserError(
            f"{table.place(row)}: {count:,} posts in {scored.name} have the id {id_[:40]!r}, and no text tells which "
            "is meant. Keep the text in both tables, or give each post its own id."
        )
    return UserError(
        f"{table.place(row)}: no post in {scored.name} has this row's id, {id_[:40]!r}, or its text. "
        "Give the table that the sample was drawn from, or delete the row."
    )
