"""The file formats. Each is read in pieces of bounded size, and no cell's type is guessed."""

import codecs
import contextlib
import csv
import io
import json
import logging
import re
import sys
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import webencodings

from polarkit.data.archives import opened, uncompressed_name
from polarkit.data.headers import HEAD_ROWS, expected_names, header_row, known_names, refuse_headerless
from polarkit.data.json_records import json_tables
from polarkit.data.tables import Table, Votes, as_text, canonical, listing
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions

log = logging.getLogger(__name__)

STDIN = Path("-")
MAX_TEXT_LENGTH = 1_000_000
MAX_LINE_LENGTH = 100_000_000
ROWS_PER_CHUNK = 8192
CHARACTERS_PER_CHUNK = 2_000_000
BYTES_PER_BLOCK = 1 << 20
DELIMITERS = (",", "\t", ";", "|")
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
    ".parquet": "parquet",
    ".txt": "text",
}


def is_stdin(path: Path) -> bool:
    return path in (STDIN, Path("/dev/stdin"))


def format_of(file: Path) -> str | None:
    return FORMATS.get(Path(uncompressed_name(file)).suffix.lower())


def read_file(
    file: Path, options: ReadOptions, expected: Collection[str], rows_per_chunk: int = ROWS_PER_CHUNK
) -> Iterator[Table]:
    """Yield a file's rows in order. `expected` holds the plain names by which its header is recognised."""
    name = "standard input" if file == STDIN else str(file)
    kind = options.input_format or format_of(file) or (None if Path(uncompressed_name(file)).suffix else "text")
    if kind is None:
        raise UserError(f"{name} is not in a format that polarkit reads. Save it as one of: {listing(FORMATS)}.")
    if kind in ("parquet", "workbook") and uncompressed_name(file) != file.name:
        raise UserError(f"{name} can't be read while it is compressed. Unpack it first.")
    if kind == "parquet":
        return _parquet(file, rows_per_chunk)
    if kind == "workbook":
        return _workbook(file, options, expected, rows_per_chunk)

    lines = _lines(file, name, options.encoding or "utf-8")
    head = _head(lines)
    if not "".join(head).strip() and kind == "csv":
        raise UserError(f"{name} is empty. It needs a header row, then a row for each post.")
    if head and head[0].count("\0") > len(head[0]) / 4:
        raise UserError(
            f"{name} is full of NUL bytes. If it is UTF-16 without a byte-order mark, pass --encoding utf-16-le or "
            "utf-16-be. Otherwise save it as UTF-8."
        )
    if kind == "text":
        kind = _kind_of_text(head, options, expected)
    if kind == "csv":
        return _delimited(name, head, lines, options, expected, rows_per_chunk)
    if kind == "jsonl":
        return json_tables(name, chain(head, lines), options.text_column, rows_per_chunk, CHARACTERS_PER_CHUNK)
    if kind == "fasttext":
        return _fasttext(name, chain(head, lines), rows_per_chunk)
    texts = ((number, [line.rstrip("\r\n")]) for number, line in enumerate(chain(head, lines), 1))
    return _grid(name, "line", [options.text_column or "text"], texts, rows_per_chunk)


def whole_text(file: Path, options: ReadOptions) -> str:
    return "".join(_lines(file, str(file), options.encoding or "utf-8")).strip()


def _lines(file: Path, name: str, encoding: str) -> Iterator[str]:
    try:
        "".encode(encoding)
        codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
    except LookupError:
        raise UserError(f"--encoding {encoding} is not known. Examples are cp1252, cp1251 and gb18030.") from None
    count, rest = 0, ""
    with contextlib.nullcontext(sys.stdin.buffer) if file == STDIN else opened(file) as stream:
        try:
            for block in webencodings.iter_decode(_blocks(stream), codec, "strict")[0]:
                # The last line may go on in the next block, if only with the LF of a CRLF.
                *whole, rest = io.StringIO(rest + block, newline="").readlines()
                count += len(whole)
                if len(rest) > MAX_LINE_LENGTH:
                    raise UserError(f"{name}, line {count + 1} is over {MAX_LINE_LENGTH:,} characters. Split it.")
                yield from whole
        except UnicodeError as error:
            line = count + 1 + getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
            raise UserError(
                f"{name}, line {line} is not valid {encoding}. Save the file as UTF-8, or name its code page with "
                "--encoding, such as --encoding cp1252 for Western European Windows."
            ) from None
    if rest:
        yield rest


def _blocks(stream: Any) -> Iterator[bytes]:
    """One call of `read` would go on waiting for a pipe after a signal that came between two of the pipe's pieces."""
    block = b""
    while piece := stream.read1(BYTES_PER_BLOCK - len(block)):
        block += piece
        if len(block) == BYTES_PER_BLOCK:
            yield block
            block = b""
    yield block


def _head(lines: Iterator[str]) -> list[str]:
    """The lines in which to look for a header. They stay in memory, so very long ones end the search."""
    head: list[str] = []
    for line in islice(lines, HEAD_ROWS):
        head.append(line)
        if sum(map(len, head)) > CHARACTERS_PER_CHUNK:
            break
    return head


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _kind_of_text(head: Sequence[str], options: ReadOptions, expected: Collection[str]) -> str:
    """Standard input and .txt files hold a text a line, unless their first lines show another form."""
    filled = [line.strip() for line in head if line.strip()]
    first = filled[0] if filled else ""
    if options.column_names:
        return "csv"
    if 2 * sum(bool(FASTTEXT_LABEL.search(line)) for line in filled) > len(filled):
        return "fasttext"
    if first in ("{", "[") or first.startswith('[{"'):
        return "jsonl"
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(first), dict):
            return "jsonl"
    for delimiter in DELIMITERS:
        cells = _cells(first, delimiter)
        names_text = canonical(options.text_column or "text") in map(canonical, cells)
        # Prose puts a space after its commas.
        if len(cells) > 1 and ((names_text and f"{delimiter} " not in first) or known_names(cells, expected) > 1):
            return "csv"
    # A post may hold a tab, but nearly all of them don't.
    tabbed = sum("\t" in line for line in filled)
    return "csv" if tabbed > max(1, 0.8 * len(filled)) else "lines"


def _fasttext(name: str, lines: Iterable[str], rows_per_chunk: int) -> Iterator[Table]:
    def cells(line: str) -> list[str]:
        return [FASTTEXT_LABEL.sub("", line).strip(), json.dumps(FASTTEXT_LABEL.findall(line), ensure_ascii=False)]

    records = ((number, cells(line)) for number, line in enumerate(lines, 1) if line.strip())
    for table in _grid(name, "line", ["text", "label"], records, rows_per_chunk):
        yield table.with_columns({"label": [None if own == "[]" else Votes([own]) for own in table.cells("label")]})


def _dialect(name: str, head: Sequence[str], options: ReadOptions, expected: Collection[str]) -> tuple[str, int, int]:
    """The delimiter, the cells in a row, and how many lines lie above the header."""
    readings = {delimiter: [_cells(line, delimiter) for line in head] for delimiter in DELIMITERS}

    def evidence(delimiter: str) -> tuple[int, ...]:
        rows = readings[delimiter]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if options.column_names:
            return widths[len(options.column_names)], max(widths.values(), default=0), delimiter == "\t"
        header = rows[header_row(rows, expected)]
        known = known_names(header, expected)
        # Without a name to go by, the delimiter is the one that cuts the most lines alike.
        return known, 0 if known else max(widths.values(), default=0), len(header)

    delimiter = max(DELIMITERS, key=evidence)
    rows = readings[delimiter]
    if options.column_names:
        return delimiter, len(options.column_names), 0
    start = header_row(rows, expected)
    refuse_headerless(name, rows[start:], options)
    return delimiter, len(rows[start]), start


def _delimited(
    name: str,
    head: list[str],
    lines: Iterator[str],
    options: ReadOptions,
    expected: Collection[str],
    rows_per_chunk: int,
) -> Iterator[Table]:
    delimiter, width, start = _dialect(name, head, options, expected)
    _announce_title(name, "line", start, "".join(head[:start]))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_LENGTH))
    reader = csv.reader(
        chain(head[start:], lines),
        # With one column, a comma can only be part of the text.
        delimiter=delimiter if width > 1 else "\x1f",
        quoting=csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL,
        skipinitialspace=head[start].count(f"{delimiter} ") == width - 1 > 0,
        strict=True,
    )

    def records() -> Iterator[tuple[int, list[str]]]:
        line = start + 1
        try:
            for row in reader:
                following = start + reader.line_num + 1
                # Two stray quotes can swallow whole rows and still parse. The rows' tabs give that away.
                if delimiter == "\t" and "".join(row).count("\t") == (following - line - 1) * (width - 1) > 0:
                    raise csv.Error
                yield line, row
                line = following
        except csv.Error as error:
            if "limit" in str(error):
                raise UserError(
                    f"{name}, line {line} has an unclosed quote, or a cell over the limit of {MAX_TEXT_LENGTH:,} "
                    "characters. Close the quote, or shorten the text."
                ) from None
            raise UserError(
                f'{name}, line {line} has an unclosed quote. Close it, and write a quote inside a quoted cell as "". '
                "If this file never quotes its cells, pass --literal_quotes."
            ) from None

    rows = records()
    if options.column_names:
        return _under_names(name, "line", options.column_names, rows, rows_per_chunk)
    return _grid(name, "line", next(rows)[1], rows, rows_per_chunk)


def _under_names(
    name: str, unit: str, names: Sequence[str], records: Iterator[tuple[int, list[str]]], rows_per_chunk: int
) -> Iterator[Table]:
    """The rows of a file whose header --column_names gives."""
    first = list(islice((record for record in records if "".join(record[1]).strip()), 1))
    position, row = first[0] if first else (0, list(names))
    if len(row) < len(names) or "".join(row[len(names) :]).strip():
        raise UserError(
            f"{name}, {unit} {position} has {len(row)} cells, but --column_names has {len(names)}. Name each column."
        )
    is_header = list(map(canonical, row)) == list(map(canonical, names))
    if not is_header and known_names(row, expected_names(ReadOptions(), ())):
        raise UserError(
            f"{name}, {unit} {position} looks like a header: {listing(row)}. "
            "Leave out --column_names, and use those names."
        )
    return _grid(name, unit, list(names), chain([] if is_header else first, records), rows_per_chunk)


def _announce_title(name: str, unit: str, start: int, above: str) -> None:
    if any(map(str.isalnum, above)):
        log.warning("note: the header of %s is in %s %d. What is above it is skipped.", name, unit, start + 1)


def _grid(
    name: str, unit: str, header: list[str], records: Iterable[tuple[int, list[str]]], rows_per_chunk: int
) -> Iterator[Table]:
    header = [cell.strip() for cell in header]
    while len(header) > 1 and not header[-1] and unit == "line":
        header.pop()
    width = len(header)
    seen: dict[tuple[str, str], bool] = {}

    def table(cells: list[str], positions: array) -> Table:
        columns = [tuple(cells[column::width]) for column in range(width)]
        return Table(name, header, columns, positions, unit, seen=seen)

    # Row after row in one list, since the garbage collector would walk a list for each row again and again.
    cells: list[str] = []
    positions, size = array("q"), 0
    for position, row in records:
        content = "".join(row)
        if not content or content.isspace():
            continue
        if len(row) != width:
            # A short row is refused too: it is what an unquoted line break or a cut-off file leaves behind.
            if len(row) < width or "".join(row[width:]).strip():
                raise UserError(
                    f"{name}, {unit} {position} has {len(row)} cells, but the header has {width}. Give the row a cell "
                    "for each column, and put quotes round any text that holds the separator or a line break."
                )
            row = row[:width]
        if row == header and width > 1:
            raise UserError(f"{name}, {unit} {position} repeats the header. Delete that {unit}.")
        cells += row
        positions.append(position)
        size += len(content)
        if len(positions) == rows_per_chunk or size > CHARACTERS_PER_CHUNK:
            yield table(cells, positions)
            cells, positions, size = [], array("q"), 0
    if positions:
        yield table(cells, positions)


def _parquet(file: Path, rows_per_chunk: int) -> Iterator[Table]:
    import pyarrow.parquet as pq

    try:
        # Without a buffer size, a whole row group is read at once.
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as source:
            described = json.loads((source.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            class_names = {}
            for column, feature in described.get("info", {}).get("features", {}).items():
                if isinstance(feature, dict) and isinstance(
                    names := feature.get("feature", feature).get("names"), list
                ):
                    class_names[column] = names
            start, seen = 1, dict[tuple[str, str], bool]()
            for batch in source.iter_batches(rows_per_chunk, use_threads=False):
                rows = range(start, start + len(batch))
                yield Table(
                    str(file),
                    batch.schema.names,
                    batch.columns,
                    rows,
                    "row",
                    class_names=class_names,
                    seen=seen,
                )
                start = rows.stop
    except pa.ArrowException as error:
        raise UserError(f"{file} is not a readable Parquet file ({error}). Export it again.") from None


def _workbook(file: Path, options: ReadOptions, expected: Collection[str], rows_per_chunk: int) -> Iterator[Table]:
    from python_calamine import CalamineError, CalamineWorkbook

    sheets = {}
    try:
        with CalamineWorkbook.from_path(file) as book:
            if options.sheet and options.sheet not in book.sheet_names:
                raise UserError(
                    f"{file} has no sheet {options.sheet!r}. Give --sheet one of: {listing(book.sheet_names)}."
                )
            for title in [options.sheet] if options.sheet else book.sheet_names:
                cells = book.get_sheet_by_name(title, load_merged_cells=False).to_python(skip_empty_area=False)
                if rows := [[as_text(cell) for cell in row] for row in cells]:
                    sheets[title] = rows, header_row(rows[:HEAD_ROWS], expected)
    except CalamineError as error:
        raise UserError(f"{file} is not a readable workbook ({error}). Save it again, without a password.") from None
    if not sheets:
        return iter(())
    fitting = [title for title, (rows, start) in sheets.items() if known_names(rows[start], expected)] or list(sheets)
    if len(fitting) > 1:
        raise UserError(f"{file} has several sheets that could hold the posts: {listing(fitting)}. Pass --sheet.")
    rows, start = sheets[fitting[0]]
    if options.column_names:
        return _under_names(str(file), "row", options.column_names, enumerate(rows, 1), rows_per_chunk)
    refuse_headerless(str(file), rows[start : start + HEAD_ROWS], options)
    _announce_title(str(file), "row", start, "".join(chain(*rows[:start])))
    return _grid(str(file), "row", rows[start], enumerate(rows[start + 1 :], start + 2), rows_per_chunk)
