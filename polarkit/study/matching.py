"""Finding a sample's posts in the scored table again, after a spreadsheet may have rewritten their ids."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from polarkit.data.label_cells import number
from polarkit.data.tables import Table, canonical
from polarkit.errors import UserError
from polarkit.study.scored import ScoredTable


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

    if len(unsure := np.flatnonzero(rows < 0)):
        by_text = _posts_with(scored, "text", texts.take(unsure))
        places = [(table, row) for table in tables for row in range(len(table))]
        taken = set(rows.tolist())
        for place in unsure.tolist():
            id_, text = sampled[place]
            # A text that matches nothing has been edited, or saved in another encoding.
            candidates = by_text[text] or by_id[id_]
            if not candidates or (not by_text[text] and len(candidates) > 1):
                raise _unmatched(scored, *places[place], id_, len(candidates))
            rows[place] = _likeliest(scored, candidates, id_, _stated_group(scored, *places[place]), taken)
            taken.add(rows[place])
    return rows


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


def _stated_group(scored: ScoredTable, table: Table, row: int) -> list[str]:
    columns = map(table.find, scored.grouping.names)
    return [canonical(table.cells(column)[row]) if column else "" for column in columns]


def _likeliest(scored: ScoredTable, candidates: list[Post], id_: str, group: list[str], taken: set[int]) -> int:
    value, step = _as_number(id_)

    def likeness(post: Post) -> tuple[bool, bool, int, bool]:
        key = scored.groups.keys[scored.groups.codes[post.row]]
        is_near = value is not None and post.id.isdecimal() and abs(Decimal(post.id) - value) < step
        agreeing = sum(stated == canonical(own) for stated, own in zip(group, key, strict=True))
        return post.id == id_, is_near, agreeing, post.row not in taken

    return max(candidates, key=likeness).row


def _as_number(id_: str) -> tuple[Decimal | None, int]:
    """An id's value, and by how much rounding may have changed it. Spreadsheets keep 15 digits."""
    if not id_[:1].isdecimal() or len(id_) > 30 or number(id_) in (None, np.inf):
        return None, 0
    value = Decimal(id_.replace(",", "."))
    return value, 10 ** max(int(value.as_tuple().exponent), value.adjusted() - 14, 0)


def _unmatched(scored: ScoredTable, table: Table, row: int, id_: str, count: int) -> UserError:
    if count:
        return UserError(
            f"{table.place(row)}: {count:,} posts in {scored.name} have the id {id_[:40]!r}, and no text tells which "
            "is meant. Keep the text in both tables, or give each post its own id."
        )
    return UserError(
        f"{table.place(row)}: no post in {scored.name} has this row's id, {id_[:40]!r}, or its text. "
        "Give the table that the sample was drawn from, or delete the row."
    )
