"""Score new text with a run or an ensemble.

    python predict.py --model RUN --text "..."
    python predict.py --model ENSEMBLE --input posts.csv --output scored.csv
    python predict.py --model ENSEMBLE --input polar/test --submission --output submissions

`accelerate launch predict.py` shares the input among its processes.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from polarkit import processes
from polarkit.arguments import COUNT
from polarkit.data.flags import Columns, add_column_flags, names
from polarkit.errors import UserError, without_traceback

# The rest is imported where it is used, so that --help and a mistake in the flags get a quick answer.
if TYPE_CHECKING:
    import numpy as np

    from polarkit.data.posts import Posts
    from polarkit.predictor import Predictor

    Write = Callable[[Any], None]
    Scored = Iterator[tuple[Posts, Any, np.ndarray]]

ROLES = ("text_column", "id_column", "language_column")
PRECISIONS = {
    "int8": "faster on a CPU, for slightly different probabilities",
    "bf16": "likewise, on a CPU that has bf16",
    "fp32": "a CPU's default; on a GPU it matches pipeline() to 1e-4, several times slower",
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flag = parser.add_argument
    flag("--model", required=True, metavar="RUN|ENSEMBLE", help="a folder, USER/NAME or USER/NAME@REVISION")
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--text", action="append", help="a text to score; may be repeated")
    source("--input", help="a table, a .txt file of lines, a split's folder, a Hub dataset, or - for standard input")
    flag("--output", type=Path, help=".csv, .tsv, .jsonl or .parquet (default: CSV on standard output)")
    flag("--language", help="of the rows that name none; ensembles, probes and TF-IDF do better with it")
    flag("--keep_columns", type=names, default=(), metavar="A,B", help="carry these input columns into the table")
    flag("--submission", action="store_true", help="write the shared task's zip; --output is a .zip or a folder")
    flag("--soft", action="store_true", help="submit probabilities, for DETESTS-Dis's soft tracks")
    flag("--team", default="polarkit", help="for the name of a DETESTS-Dis submission")
    precisions = parser.add_mutually_exclusive_group().add_argument
    for precision, advice in PRECISIONS.items():
        precisions(f"--{precision}", dest="precision", action="store_const", const=precision, help=advice)
    flag("--max_tokens_per_batch", type=COUNT, metavar="N", help="lower it to save memory")
    add_column_flags(parser)
    return parser.parse_args(argv)


def check_flags(args: argparse.Namespace) -> None:
    if args.submission and not (args.input and args.output):
        raise UserError("--submission needs --input and --output.")
    if args.soft and not args.submission:
        raise UserError("--soft goes with --submission. A table always holds the probabilities.")
    if args.keep_columns and (args.submission or args.text):
        raise UserError("--keep_columns carries columns from --input into a table, so not with --text or --submission.")
    if args.input == "-" and processes.process_count() > 1:
        raise UserError("Several processes can't share standard input. Give --input a file.")


@contextlib.contextmanager
def checked_output(args: argparse.Namespace) -> Iterator[Write | None]:
    """Refuse a mistaken --output before the model loads. Yields the table's writer, where there is to be a table."""
    from polarkit.data.writer import check_not_input, table_writer
    from polarkit.predictor import task_of
    from polarkit.submissions import check_submission

    if args.submission:
        check_submission(args.output, task_of(args.model), soft=args.soft, team=args.team)
        if args.output.is_file():
            check_not_input(args.output, [args.input])
        args.output.parent.mkdir(parents=True, exist_ok=True)
    if args.submission or not processes.is_main():
        yield None
    else:
        with table_writer(args.output, [args.input] if args.input else []) as write:
            yield write


def inherit_columns(args: argparse.Namespace, source: Path, predictor: Predictor) -> None:
    """Where the user names no column, take the one that training named, if the input has it."""
    from polarkit.data.sources import read_tables

    named = [(role, name) for run in predictor.runs for role in ROLES if (name := run.flags.get(role))]
    # A pipe can be read only once, so its header can't be looked at first.
    if named and (source.is_file() or source.is_dir()):
        head = next(read_tables(args.input, Columns.from_args(args), [name for _, name in named]), None)
        for role, name in named:
            if getattr(args, role) is None and head and head.find(name):
                setattr(args, role, name)


def read(args: argparse.Namespace, predictor: Predictor) -> Iterator[tuple[Posts, Any]]:
    from polarkit.data.languages import normalise
    from polarkit.data.posts import UNKNOWN_LANGUAGE
    from polarkit.data.sources import posts_from_texts, stream_posts

    if args.text:
        yield posts_from_texts(args.text, predictor.task, args.language), None
        return
    context = any(run.preparation == "context" for run in predictor.runs)
    options: dict[str, Any] = {"context": context, "unique_ids": args.submission}
    for posts, kept in stream_posts(args.input, predictor.task, Columns.from_args(args), args.keep_columns, **options):
        if args.language:
            posts.langs[posts.langs == UNKNOWN_LANGUAGE] = normalise(args.language)
        yield posts, kept


def watched(scored: Scored, predictor: Predictor, screen: TextIO) -> Scored:
    """Show progress, and end with the scores if the input has gold labels."""
    from tqdm import tqdm

    from polarkit.reports.tally import Tally
    from polarkit.reports.terminal import score_table

    tally = Tally(predictor.task)
    with tqdm(unit=" rows", delay=2, disable=None) as bar:
        for posts, kept, prob in scored:
            yield posts, kept, prob
            tally.add(posts, predictor.decide(prob, posts.langs))
            bar.update(len(posts))
    if scores := tally.scores():
        print(score_table({"input": scores}), file=screen)


def write_table(args: argparse.Namespace, predictor: Predictor, scored: Scored, write: Write) -> None:
    import pyarrow as pa

    from polarkit.data.tables import plain

    # The input's `id` is the first column already, unless the ids come from elsewhere.
    keep = [name for name in args.keep_columns if not plain(name) == plain(args.id_column or "id") == "id"]
    for posts, kept, prob in scored:
        table = pa.table({"id": pa.array(posts.ids, pa.string()), **predictor.columns(prob, posts.langs)})
        # Spreadsheets, databases and score.py would take `Toxic` for `toxic`.
        taken = set(map(plain, table.column_names))
        for name in keep:
            table = table.append_column(f"input_{name}" if plain(name) in taken else name, kept[name])
        write(table)


def submit(args: argparse.Namespace, predictor: Predictor, scored: Scored) -> list[Path]:
    import numpy as np

    from polarkit.data.posts import concatenate
    from polarkit.probabilities import Probabilities
    from polarkit.submissions import write_submission

    chunks, _, probs = zip(*scored, strict=True)
    split = Probabilities.of(concatenate(chunks), predictor.task.labels, np.concatenate(probs))
    split = replace(split, pred=predictor.decide(split.prob, split.langs))
    return write_submission(args.output, predictor.task, split, soft=args.soft, team=args.team)


@without_traceback
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    check_flags(args)
    processes.use_all_cores()
    # torch and oneDNN would each keep a thousand kernels, one for each size of batch: half a gigabyte on a long input.
    for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")

    from polarkit.data.layouts import locate
    from polarkit.predictor import Predictor

    source = locate(args.input, Columns.from_args(args)) if args.input else None
    with checked_output(args) as write:
        predictor = Predictor(args.model, args.precision, args.max_tokens_per_batch)
        if source:
            inherit_columns(args, source, predictor)
        if processes.process_count() > 1:
            processes.say(f"Sharing the input among {processes.join().num_processes} processes.")
        scored = predictor.stream(read(args, predictor))
        if not processes.is_main():
            # The other processes score their share of each chunk, and the main one writes.
            for _ in scored:
                pass
            return
        # Standard output may be carrying the table.
        scored = watched(scored, predictor, sys.stdout if args.output else sys.stderr)
        if write:
            write_table(args, predictor, scored, write)
        saved = submit(args, predictor, scored) if args.submission else [args.output]
    if args.output:
        print("Saved", ", ".join(map(str, saved)))


if __name__ == "__main__":
    main()
