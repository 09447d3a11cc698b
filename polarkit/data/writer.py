"""Tables on their way out: whole or not at all, never over an input, and safe to open in a spreadsheet."""

import contextlib
import csv
import io
import json
import os
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from polarkit.data.formats import is_stdin
from polarkit.data.tables import FORMULA_START, as_text
from polarkit.data.workbook import write_workbook
from polarkit.errors import UserError
from polarkit.settings.values import InMemory, Source
from polarkit.storage.files import atomic_file

EXTENSIONS = (".csv", ".tsv", ".jsonl", ".parquet")
# A sheet is too small for a stream of predictions, so only a table that is written at once can be one.
WORKBOOK = ".xlsx"


def check_not_input(path: Path | None, inputs: Iterable[Source | Path]) -> None:
    """Refuse an output that is an input, under any name, or a file in an input folder. None is standard output."""
    if path and path.is_dir():
        raise UserError(f"{path} is a folder. Give --output the name of a file.")
    output = _file_behind(sys.stdout) if path is None else path.stat() if path.exists() else None
    stored = (Path(source).expanduser() for source in inputs if not isinstance(source, InMemory))
    for source in stored if output else ():
        if is_stdin(source):
            files = [_file_behind(sys.stdin)]
        else:
            # A shell makes the file for `> folder/out.csv` before the folder is read, and that loses nothing.
            inside = source.rglob("*") if source.is_dir() and path else [source]
            files = [file.stat() for file in inside if file.exists()]
        same = any(file and output and os.path.samestat(file, output) for file in files)
        if same or (is_stdin(source) and path and _is_piped_in(path)):
            raise UserError(
                f"Writing {path or 'standard output'} would replace the input {source}. Choose another --output."
            )


def _file_behind(stream: IO[Any]) -> os.stat_result | None:
    with contextlib.suppress(io.UnsupportedOperation):
        status = os.fstat(stream.fileno())
        return status if stat.S_ISREG(status.st_mode) else None
    return None


def _is_piped_in(path: Path) -> bool:
    """As by `cat posts.csv |`. A pipe does not say what fills it, so its first bytes must tell."""
    head = sys.stdin.buffer.peek() if isinstance(sys.stdin.buffer, io.BufferedReader) else b""
    with path.open("rb") as file:
        # Less than a line could also be how an earlier prediction table begins.
        return b"\n" in head and file.read(len(head)) == head


@contextlib.contextmanager
def table_writer(path: Path | None, inputs: Iterable[str | Path] = ()) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends a table. The format follows the extension, and None is CSV on standard output."""
    extension = _extension(path, EXTENSIONS) if path else ".csv"
    with contextlib.ExitStack() as stack:
        check_not_input(path, inputs)
        sink = stack.enter_context(stack.enter_context(atomic_file(path)).open("wb")) if path else sys.stdout.buffer
        sys.stdout.flush()
        parquet: pq.ParquetWriter | None = None
        started = False

        def write(table: pa.Table) -> None:
            nonlocal parquet, started
            if twice := [name for name in table.column_names if table.column_names.count(name) > 1]:
                raise UserError(f"The output would have two columns named {twice[0]!r}. Take it out of --keep_columns.")
            if extension == ".parquet":
                parquet = parquet or stack.enter_context(pq.ParquetWriter(sink, table.schema))
                parquet.write_table(_conformed(table, parquet.schema))
            elif extension == ".jsonl":
                sink.write(_json_lines(table))
            else:
                sink.write(_delimited(table, "\t" if extension == ".tsv" else ",", not started))
            sink.flush()
            started = True

        yield write


def check_whole_output(path: Path, inputs: Iterable[Source | Path]) -> None:
    """Refuse, before any work is done, what `write_whole` should not write."""
    _extension(path, (*EXTENSIONS, WORKBOOK))
    check_not_input(path, inputs)


def write_whole(path: Path, table: pa.Table, answers: Collection[str] = ()) -> None:
    """`answers` names the columns that a person is to fill in with 0 or 1."""
    if path.suffix.lower() == WORKBOOK:
        write_workbook(path, table, answers)
    else:
        with table_writer(path) as write:
            write(table)


def _extension(path: Path, known: Collection[str]) -> str:
    if path.suffix.lower() not in known:
        raise UserError(f"{path} has no extension that polarkit writes. End --output in one of: {', '.join(known)}.")
    return path.suffix.lower()


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    try:
        return table.cast(schema)
    except pa.ArrowException as error:
        raise UserError(f"A kept column changes its type midway ({error}). Write .jsonl or .csv instead.") from None


def _json_lines(table: pa.Table) -> bytes:
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_floating(column.type):
            # Going through text turns 0.30000001192 back into 0.3. JSON has no NaN.
            column = column.cast(pa.string()).cast(pa.float64())
            column = pc.if_else(pc.is_finite(column), column, None)
        columns[name] = column
    encode = json.JSONEncoder(ensure_ascii=False, default=as_text).encode
    lines = "".join([encode(row) + "\n" for row in pa.table(columns).to_pylist()])
    # Some readers take these for line ends.
    return lines.replace("\u2028", r"\u2028").replace("\u2029", r"\u2029").replace("\x85", r"\u0085").encode()


def _inert(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Put an apostrophe before whatever a spreadsheet would run. A negative number is not a formula."""
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_boolean(column.type):
        return column
    if not pa.types.is_string(column.type):
        column = pa.array([as_text(value) for value in column.to_pylist()], pa.string())
    runs = pc.and_not(
        pc.match_substring_regex(column, rf"^([\t\r]|\s*{FORMULA_START})"),
        pc.match_substring_regex(column, r"^-\d+([.,]\d+)?([eE][+-]?\d+)?$"),
    )
    return pc.if_else(runs, pc.binary_join_element_wise("'", column, ""), column)


def _delimited(table: pa.Table, delimiter: str, with_header: bool) -> bytes:
    header, body = io.StringIO(), io.BytesIO()
    if with_header:
        # Arrow would quote every name, which trips the shell tools that people check a header with.
        names = _inert(pa.array(table.column_names)).to_pylist()
        csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(names)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)
    pyarrow.csv.write_csv(pa.table([_inert(column) for column in table.columns], table.column_names), body, options)
    return header.getvalue().encode() + body.getvalue()
