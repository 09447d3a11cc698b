"""A CSV file as a program writes it, read by Arrow: in UTF-8, with commas, and with its header on the first line."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from polarkit.data.formats import BYTES_PER_BLOCK
from polarkit.data.tables import Table
from polarkit.settings.config import ReadOptions
from polarkit.settings.values import Source


def is_plain_csv(source: Source, options: ReadOptions) -> bool:
    """Whether it could be one, going by its name and the flags."""
    is_csv = isinstance(source, str) and source.endswith(".csv") and Path(source).is_file()
    return is_csv and not (options.encoding or options.input_format or options.column_names or options.literal_quotes)


def plain_csv_tables(file: str) -> Iterator[Table]:
    """Every cell is a string. Anything odd raises Arrow's own error."""
    reading = pyarrow.csv.ReadOptions(block_size=BYTES_PER_BLOCK)
    parsing = pyarrow.csv.ParseOptions(newlines_in_values=True)
    with pyarrow.csv.open_csv(file, reading, parsing) as head:
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(head.schema.names, pa.string()))
    start, seen = 1, dict[tuple[str, str], bool]()
    with pyarrow.csv.open_csv(file, reading, parsing, converting) as batches:
        for batch in filter(len, batches):
            header = [name.strip() for name in batch.schema.names]
            yield Table(file, header, batch.columns, range(start, start + len(batch)), "row", seen=seen)
            start += len(batch)
