"""Score new text with a run or an ensemble.

    python predict.py --model RUN --text "..."
    python predict.py --model ENSEMBLE --input posts.csv --output scored.csv
    python predict.py --model ENSEMBLE --input polar/test --submission --output submissions

`accelerate launch predict.py` shares the input among its processes.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeGuard

from polarkit import distributed
from polarkit.commands import as_if_absent, command
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions
from polarkit.settings.flags import add_flags, argument_type, config_from, new_parser
from polarkit.settings.values import COUNT, names
from polarkit.storage.records import listed_files, record_path

# The rest is imported where it is used, so that --help and a mistake in the flags get a quick answer.
if TYPE_CHECKING:
    from polarkit.data.layouts import Location
    from polarkit.data.posts import Posts
    from polarkit.predictor import Predictor, Scored

    Write = Callable[[Any], None]
    # Each chunk's posts, its --keep_columns, and its scores.
    Chunks = Iterator[tuple[Posts, Any, Scored]]

PRECISIONS = {
    "int8": "faster on a CPU, for slightly different probabilities",
    "bf16": "likewise, on a CPU that has bf16",
    "fp32": "a CPU's default; on a GPU it matches pipeline() to 1e-4, several times slower",
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    flag = parser.add_argument
    flag("--model", required=True, metavar="RUN|ENSEMBLE", help="a folder, USER/NAME or USER/NAME@REVISION")
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--text", action="append", help="a text to score; may be repeated")
    source("--input", help="a table, a .txt file of lines, a split's folder, a Hub dataset, or - for standard input")
    flag("--output", type=Path, help=".csv, .tsv, .jsonl or .parquet (default: CSV on standard output)")
    flag(
        "--keep_columns",
        type=argument_type(names),
        default=(),
        metavar="A,B",
        help="carry these input columns into the table",
    )
    flag("--scores", action="store_true", help="add score_LABEL: the value before calibration, as pipeline() gives it")
    flag("--windows", action="store_true", help="read all of a long text, in overlapping windows; the strongest counts")
    flag("--submission", action="store_true", help="write the shared task's zip; --output is a .zip or a folder")
    flag("--soft", action="store_true", help="submit probabilities, for DETESTS-Dis's soft tracks")
    flag("--team", default="polarkit", help="for the name of a DETESTS-Dis submission")
    precisions = parser.add_mutually_exclusive_group().add_argument
    for precision, advice in PRECISIONS.items():
        precisions(f"--{precision}", dest="precision", action="store_const", const=precision, help=advice)
    flag("--max_tokens_per_batch", type=argument_type(COUNT), metavar="N", help="lower it to save memory")
    add_flags(parser, ReadOptions)
    return parser.parse_args(argv)


def check_flags(args: argparse.Namespace) -> None:
    if args.submission and not (args.input and args.output):
        raise UserError("--submission needs --input and --output.")
    if args.soft and not args.submission:
        raise UserError("--soft goes with --submission. A table always holds the probabilities.")
    if args.scores and args.submission:
        raise UserError("--scores adds columns to a table, so it can't go with --submission.")
    if args.keep_columns and (args.submission or args.text):
        raise UserError("--keep_columns carries columns from --input into a table, so not with --text or --submission.")
    if args.input == "-" and distributed.process_count() > 1:
        raise UserError("Several processes can't share standard input. Give --input a file.")


def model_files(folder: Path) -> list[Path]:
    record = record_path(folder)
    return [record, *(folder / name for name in listed_files(record))] if record else []


@contextlib.contextmanager
def checked_output(args: argparse.Namespace) -> Iterator[Write | None]:
    """Refuse a mistaken --output before the model loads. Yields the table's writer, where there is to be a table."""
    from polarkit.data.writer import check_not_input, table_writer
    from polarkit.evaluation.submissions import check_submission
    from polarkit.predictor import task_of

    inputs = [*([args.input] if args.input else []), *model_files(Path(args.model))]
    if args.submission:
        check_submission(args.output, task_of(args.model), soft=args.soft, team=args.team)
        if args.output.is_file():
            check_not_input(args.output, inputs)
        args.output.parent.mkdir(parents=True, exist_ok=True)
    if args.submission or not distributed.is_main():
        yield None
    else:
        with table_writer(args.output, inputs) as write:
            yield write


def reading_flags(args: argparse.Namespace, source: Location | None, predictor: Predictor) -> ReadOptions:
    from polarkit.data.layouts import name_stem
    from polarkit.data.sources import read_tables
    from polarkit.tasks import organisers_languages

    options = predictor.with_trained_label_options(config_from(args, ReadOptions))
    predictor.check_languages([args.language or ""], "--language")
    predictor.check_languages(args.languages or (), "--languages")
    # A pipe can be read only once, so its header can't be looked at first.
    if is_stored(source) and (named := [name for _, name in predictor.trained_columns()]):
        head = next(read_tables(args.input, options, others=named), None)
        options = predictor.with_trained_columns(options, head) if head else options
    if (
        args.submission
        and not args.language
        and isinstance(source, Path)
        and name_stem(source) in organisers_languages()
    ):
        # The organisers name each file for its language, and a submission must state one.
        options = replace(options, language=name_stem(source))
    return options


def is_stored(source: Location | None) -> TypeGuard[Path]:
    from polarkit.data.formats import is_stdin

    return isinstance(source, Path) and not is_stdin(source) and (source.is_file() or source.is_dir())


def read(args: argparse.Namespace, options: ReadOptions, predictor: Predictor) -> Iterator[tuple[Posts, Any]]:
    from polarkit.data.in_memory import posts_from_texts, with_languages
    from polarkit.data.sources import stream_posts

    if args.text:
        return iter([(with_languages(posts_from_texts(args.text), args.language, "--language"), None)])
    return stream_posts(
        args.input,
        predictor.task,
        options,
        args.keep_columns,
        context=predictor.uses_context,
        unique_ids=args.submission,
    )


def score(args: argparse.Namespace, options: ReadOptions, predictor: Predictor, source: Location | None) -> Chunks:
    """Each process scores its share of every chunk, and all get the whole."""
    from polarkit.data.row_count import expected_rows
    from polarkit.predictor import Scored
    from polarkit.reports.progress import Progress, faster_ways

    chunks, stored = read(args, options, predictor), source if is_stored(source) else None
    header = (*predictor.task.rules.label_columns(predictor.task), *args.keep_columns)
    shares = ((posts.take(distributed.shard_indices(len(posts))), (posts, kept)) for posts, kept in chunks)
    advise = functools.partial(faster_ways, predictor, args.input if stored else "TEXTS")
    with Progress(lambda: expected_rows(stored, options, header) if stored else None, advise) as progress:

        def show(own_rows: float) -> None:
            progress.show(own_rows * distributed.process_count())

        for (posts, kept), own in predictor.stream(shares, bool(stored), show):
            yield posts, kept, Scored(*map(distributed.gather_rows, own))


def watched(chunks: Chunks, predictor: Predictor, screen: TextIO) -> Chunks:
    """End with notes on the rows, and with the scores if the input has gold labels."""
    from polarkit.evaluation.intervals import Tally
    from polarkit.reports.coverage import Coverage
    from polarkit.reports.terminal import score_table

    tally, coverage = Tally(predictor.task), Coverage(predictor)
    for posts, kept, scored in chunks:
        yield posts, kept, scored
        # By the stated languages, as score.py would. A few misidentified rows must not count as a language.
        tally.add(posts.langs, posts.gold, predictor.decide(scored))
        coverage.add(posts.langs, scored)
    if scores := tally.scores():
        print(score_table({"input": scores}), file=screen)
    for note in [*coverage.remarks(), *coverage.warnings()]:
        distributed.log_main(f"note: {note}")


def write_table(
    options: ReadOptions, args: argparse.Namespace, predictor: Predictor, chunks: Chunks, write: Write
) -> None:
    import pyarrow as pa

    from polarkit.data.tables import canonical

    # The input's `id` is the first column already, unless the ids come from elsewhere.
    keep = [name for name in args.keep_columns if not canonical(name) == canonical(options.id_column or "id") == "id"]
    for posts, kept, scored in chunks:
        table = pa.table({"id": pa.array(posts.ids, pa.string()), **predictor.columns(scored, args.scores)})
        # Spreadsheets, databases and score.py would take `Toxic` for `toxic`.
        taken = set(map(canonical, table.column_names))
        for name in keep:
            table = table.append_column(f"input_{name}" if canonical(name) in taken else name, kept[name])
        write(table)


def submit(args: argparse.Namespace, predictor: Predictor, chunks: Chunks) -> list[Path]:
    import numpy as np

    from polarkit.data.posts import concatenate
    from polarkit.data.probabilities import Probabilities
    from polarkit.evaluation.submissions import write_submission

    posts, _, scored = zip(*chunks, strict=True)
    split = Probabilities.of(concatenate(posts), predictor.task.labels, np.concatenate([own.prob for own in scored]))
    split = replace(split, pred=np.concatenate([predictor.decide(own) for own in scored]))
    return write_submission(args.output, predictor.task, split, soft=args.soft, team=args.team)


@command
@distributed.noting_failure()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    check_flags(args)
    distributed.use_all_cores()
    # torch and oneDNN would each keep a thousand kernels, one for each size of batch: half a gigabyte on a long input.
    for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")

    from polarkit.data.layouts import locate
    from polarkit.predictor import Predictor

    source = locate(args.input, config_from(args, ReadOptions)) if args.input else None
    with checked_output(args) as write:
        if distributed.process_count() > 1:
            # This also puts each process on its own device.
            distributed.log_main(f"Sharing the input among {distributed.init_distributed().num_processes} processes.")
        predictor = Predictor(args.model, args.precision, args.max_tokens_per_batch, args.windows)
        options = reading_flags(args, source, predictor)
        chunks = score(args, options, predictor, source)
        if not distributed.is_main():
            # The main process writes.
            for _ in chunks:
                pass
            return
        # Standard output may be carrying the table.
        chunks = watched(chunks, predictor, sys.stdout if args.output else sys.stderr)
        if write:
            # pyarrow would spend a quarter of the time for one text on importing pandas. A file's cells may need it.
            with as_if_absent("pandas") if args.text else contextlib.nullcontext():
                write_table(options, args, predictor, chunks, write)
        saved = submit(args, predictor, chunks) if args.submission else [args.output]
    if args.output:
        print("Saved", ", ".join(map(str, saved)))


if __name__ == "__main__":
    main()
