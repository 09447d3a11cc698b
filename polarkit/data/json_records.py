"""The rows of a JSON file: one a line, in an array, keyed by id, or in a list inside each page of an export."""

import json
import logging
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from polarkit.data.headers import HEAD_ROWS, has_text_name
from polarkit.data.tables import Table, canonical
from polarkit.errors import UserError

log = logging.getLogger(__name__)

# Each key is a column of every row.
MAX_KEYS = 5000
# A record's place in its file, the record, and its size in characters where that is known.
Record = tuple[int, Any, int]


def json_tables(
    name: str, lines: Iterator[str], text_column: str | None, most_rows: int, most_characters: int
) -> Iterator[Table]:
    unit, records, keys = _records(name, lines, text_column)
    head = list(islice(records, 1))
    # The first pages of a search may be empty.
    if head and not _has_text(head[0][1]):
        head += islice(records, HEAD_ROWS)
    records = chain(head, records)
    if route := _route_to_posts(name, [record for _, record, _ in head], text_column):
        posts = (post for _, record, _ in records for post in _posts_along(record, route))
        keys, unit, records = [], "post", ((number, post, 0) for number, post in enumerate(posts, 1))

    # Records may leave keys out, so the header is every key seen so far.
    header: dict[str, Any] = dict.fromkeys(keys)
    seen: dict[tuple[str, str], bool] = {}
    while True:
        rows, positions, size = [], [], 0
        for position, record, length in records:
            if not isinstance(record, dict):
                raise UserError(f'{name}, {unit} {position} is not a JSON object. Write it as {{"text": "..."}}.')
            header.update(record)
            rows.append(record)
            positions.append(position)
            size += length
            if len(rows) == most_rows or size > most_characters:
                break
        if not rows:
            return
        if len(header) > MAX_KEYS:
            raise UserError(
                f"{name} has over {MAX_KEYS:,} different keys. Give every record the same few, such as text."
            )
        values = [np.fromiter((row.get(key) for row in rows), object, len(rows)) for key in header]
        yield Table(name, list(header), values, array("q", positions), unit, seen=seen)


def _records(name: str, lines: Iterator[str], text_column: str | None) -> tuple[str, Iterator[Record], list[str]]:
    """What the records' places count, the records, and their keys where all are at hand."""

    def parse(text: str, line: int) -> Any:
        try:
            return json.loads(text.rstrip())
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{name}, line {line + getattr(error, 'lineno', 1) - 1} is not valid JSON "
                f'({getattr(error, "msg", error)}). Write one object a line, such as {{"text": "..."}}.'
            ) from None

    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    start, first = next(numbered, (0, ""))
    if not first:
        return "line", iter(()), []
    if first.lstrip().startswith("[") or first.rstrip().endswith(("{", "[", ",")):
        document = parse(first + "".join(lines), start)
    elif second := next(numbered, None):
        rest = chain([(start, first), second], numbered)
        return "line", ((number, parse(line, number), len(line)) for number, line in rest), []
    else:
        document = parse(first, start)
    rows = document if isinstance(document, list) else _rows_of_object(document, text_column)
    if rows is None:
        return "line", iter([(start, document, 0)]), []
    keys = dict.fromkeys(key for row in rows if isinstance(row, dict) for key in row)
    return "record", ((number, row, 0) for number, row in enumerate(rows, 1)), list(keys)


def _rows_of_object(document: Any, text_column: str | None) -> list[dict[str, Any]] | None:
    """The rows of a file that is one object, if it has an entry for each column or for each row."""
    if not isinstance(document, dict) or len(document) < 2:
        return None
    entries = list(document.values())
    has_text = _has_text(document) or text_column in document
    if all(isinstance(entry, list) and len(entry) == len(entries[0]) for entry in entries) and has_text:
        return [dict(zip(document, row, strict=True)) for row in zip(*entries, strict=True)]
    if not all(isinstance(entry, dict) for entry in entries) or not entries[0].keys() & entries[1].keys():
        return None
    if has_text:
        # As pandas writes a table by default.
        return [{column: cells.get(row) for column, cells in document.items()} for row in entries[0]]
    return [{"id": key, **entry} for key, entry in document.items()]


def _has_text(record: Any) -> bool:
    return isinstance(record, dict) and has_text_name(record)


def _route_to_posts(name: str, records: Sequence[Any], text_column: str | None) -> list[str]:
    """The keys that lead to a list of posts inside each record. There are none where each record is a post."""
    records = [record for record in records if isinstance(record, dict)]
    if text_column and "." in text_column:
        route = text_column.split(".")[:-1]
        return route if any(_passes_a_list(record, text_column.split(".")) for record in records) else []

    def is_post(value: Any) -> bool:
        return (
            isinstance(value, dict) and canonical(text_column) in map(canonical, value)
            if text_column
            else _has_text(value)
        )

    # A text one level down, as in a Label Studio task, also shows that the record is itself a post.
    if any(is_post(own) for record in records for own in (record, *record.values())):
        return []
    lists = {
        key for record in records for key, own in record.items() if isinstance(own, list) and any(map(is_post, own))
    }
    if len(lists) != 1:
        return []
    log.warning("note: taking the posts of %s from its list %r.", name, *lists)
    return list(lists)


def _passes_a_list(value: Any, keys: Sequence[str]) -> bool:
    if not keys:
        return False
    if isinstance(value, list):
        return not keys[0].isdecimal()
    return isinstance(value, dict) and _passes_a_list(value.get(keys[0]), keys[1:])


def _posts_along(record: Any, route: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Each post has its own fields, by their names and by their paths, and inherits those of the records around it."""
    for whole, post in _narrowed(record, route):
        # A post without an id must not take that of its page or its chat.
        yield {**whole, **({"id": None} if "id" in whole else {}), **post}


def _narrowed(value: Any, route: Sequence[str]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """For each post: `value` with every list on the route replaced by the item that leads to it, and the post."""
    if isinstance(value, list):
        for item in value:
            yield from _narrowed(item, route)
    elif isinstance(value, dict) and not route:
        yield value, value
    elif isinstance(value, dict):
        for inner, post in _narrowed(value.get(route[0]), route[1:]):
            yield {**value, route[0]: inner}, post
