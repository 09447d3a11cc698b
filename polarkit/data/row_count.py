"""How many rows an input has, found quickly enough to show the progress of scoring it."""

from itertools import islice
from pathlib import Path

from polarkit.data.archives import decompressed
from polarkit.data.formats import BYTES_PER_BLOCK, format_of, read_file
from polarkit.data.headers import expected_names
from polarkit.data.sources import stored_files
from polarkit.settings.config import ReadOptions

# Lines are counted in this many blocks of a file, and the rest is taken to be like them.
MOST_BLOCKS = 256
# Each file's header and first rows are read, so beyond this many, the other files are taken to be like those.
MOST_FILES = 32


def expected_rows(source: str, options: ReadOptions) -> int | None:
    """Exact for a small input, and close for a large one. None where the flags drop or join rows."""
    if options.languages or options.annotator_column:
        return None
    files = stored_files(source, options)
    read = files[:: -(-len(files) // MOST_FILES)]
    sizes = [sum(file.stat().st_size for file in own) for own in (files, read)]
    return round(sum(_rows_in(file, options) for file in read) * sizes[0] / max(sizes[1], 1))


def _rows_in(file: Path, options: ReadOptions) -> float:
    if format_of(file) == "parquet":
        import pyarrow.parquet as pq

        return pq.read_metadata(file).num_rows
    tables = read_file(file, options, expected_names(options, ()))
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
