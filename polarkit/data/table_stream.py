"""One split's files as a stream of tables, each with its language and with a row for each post."""

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from polarkit.data.annotators import BY_FILE, one_row_a_post
from polarkit.data.exports import reshaped, with_texts_from_files
from polarkit.data.formats import ROWS_PER_CHUNK, is_stdin, read_file
from polarkit.data.frames import table_of
from polarkit.data.headers import LANGUAGE_NAMES, expected_names
from polarkit.data.languages import normalise, refuse_slip
from polarkit.data.layouts import (
    Location,
    is_one_file_a_language,
    named_language,
)
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.data.tables import Table
from polarkit.registry import SHARED_TASKS
from polarkit.settings.config import ReadOptions
from polarkit.settings.values import InMemory

log = logging.getLogger(__name__)


def file_tables(
    files: Sequence[Location],
    origin: Location,
    options: ReadOptions,
    labels: Sequence[str],
    others: Iterable[str] = (),
    rows_per_chunk: int = ROWS_PER_CHUNK,
) -> Iterator[Table]:
    """The files' rows in pieces, a row for each post. The names of `labels` and `others` help to find a header."""
    say = functools.cache(lambda message: log.warning("note: %s", message))
    tables = _stored_tables(files, origin, options, expected_names(options, (*labels, *others)), rows_per_chunk, say)
    return one_row_a_post((reshaped(table, labels, options, say) for table in tables), len(files), options, labels, say)


def _stored_tables(
    files: Sequence[Location],
    origin: Location,
    options: ReadOptions,
    expected: Collection[str],
    rows_per_chunk: int,
    say: Callable[[str], None],
) -> Iterator[Table]:
    for flag, given in (("--language", [options.language or ""]), ("--languages", options.languages or ())):
        for name in given:
            refuse_slip(name, flag)
    wanted = {normalise(code) for code in options.languages or ()}
    for file in files:
        if isinstance(file, InMemory):
            if len(table := table_of(file)):
                yield replace(table, language=normalise(options.language or UNKNOWN_LANGUAGE))
            continue
        named = UNKNOWN_LANGUAGE if options.language or options.annotator_column == BY_FILE else named_language(file)
        trusted = named == UNKNOWN_LANGUAGE or is_one_file_a_language(file, given_alone=file == origin)
        if trusted and wanted and named not in (*wanted, UNKNOWN_LANGUAGE) and file != origin:
            continue
        for table in read_file(file, options, expected, rows_per_chunk):
            if not (trusted or _ids_show_language(table, named)):
                named, trusted = UNKNOWN_LANGUAGE, True
                if not (options.language_column or any(map(table.find, LANGUAGE_NAMES))):
                    _note_name_passed_over(file)
            table = table if is_stdin(file) else with_texts_from_files(table, file, options, say)
            yield replace(table, language=normalise(options.language or named))


def _ids_show_language(table: Table, language: str) -> bool:
    """The ids of a shared task's file may bear its name out, wherever it has been copied to."""
    first = table.cells("id")[0] if "id" in table.header else ""
    return any(shared.language_of_id(first) == language for shared in SHARED_TASKS.values())


@functools.cache
def _note_name_passed_over(file: Path) -> None:
    log.warning("note: the name of %s is not taken for a language. If it is one, pass --language.", file)
