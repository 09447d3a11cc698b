"""How many rows an input has, found quickly enough to show the progress of scoring it."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa

from polarkit.data import formats, json_records, layouts
from polarkit.data.archives import decompressed
from polarkit.data.formats import BYTES_PER_BLOCK, format_of, read_file
from polarkit.data.headers import expected_names
from polarkit.data.sources import stored_files
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions

# Lines are counted in this many blocks of a file, and the rest is taken to be like them.
MOST_BLOCKS = 256
# Each file's header and first rows are read, so beyond this many, the other files are taken to be like those.
MOST_FILES = 32


def expected_rows(source: Path, options: ReadOptions, labels: Sequence[str] = ()) -> int | None:
    """Exact for a small input, and close for a large one. None where the flags drop or join rows.

    The names of `labels` help to find a header.
    """
    if options.languages or options.annotator_column:
        return None
    # A fault is for the real reader to explain, when it gets there.
    with _without_notes(), contextlib.suppress(UserError, OSError, pa.ArrowException):
        files = stored_files(str(source), options)
        read = files[:: -(-len(files) // MOST_FILES)]
        sizes = [sum(file.stat().st_size for file in own) for own in (files, read)]
        return round(sum(_rows_in(file, options, labels) for file in read) * sizes[0] / max(sizes[1], 1))
    return None


@contextlib.contextmanager
def _without_notes() -> Iterator[None]:
    """The real reader gives them too, and may be doing so from another thread."""
    counter, loggers = threading.get_ident(), (formats.log, json_records.log, layouts.log)

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != counter

    with contextlib.ExitStack() as filters:
        for logger in loggers:
            logger.addFilter(is_anothers)
            filters.callback(logger.removeFilter, is_anothers)
        yield


def _rows_in(file: Path, options: ReadOptions, labels: Sequence[str]) -> float:
    if (options.input_format or format_of(file)) == "parquet":
        import pyarrow.parquet as pq

        return pq.read_metadata(file).num_rows
    tables = read_file(file, options, expected_names(options, labels))
    head = list(islice(tables, 2))
    rows = sum(map(len, head))
    if len(head) < 2 or head[-1].unit != "line":
        return rows + sum(map(len, tables))
    # A row may take several lines.
    first, last = head[0].positions[0], head[-1].positions[-1]
    return (_lines_in(file) - first + 1) * rows / (last - first + 1)


def _lines_in(file: Path) -> float:
    with file.open("rb") as raw, decompressed(raw, file) as stream:
        blocks = islice(iter(lambda: stream.read(BYTES_PER_BLOCK), b""), MOST_BLOCKS)
        lines = sum(block.count(b"\n") or block.count(b"\r") for block in blocks)
        return lines * file.stat().st_size / raw.tell()
