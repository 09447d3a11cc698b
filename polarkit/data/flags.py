"""The flags that say where data is and how to read it. Imports stay light, because `--help` loads this."""

import argparse
from dataclasses import dataclass, fields

from polarkit.arguments import COUNT, number
from polarkit.tasks import TASKS


@dataclass(frozen=True)
class Columns:
    """How to read a source. None leaves the choice to the usual names."""

    text_column: str | None = None
    id_column: str | None = None
    language_column: str | None = None
    group_column: str | None = None
    language: str | None = None
    languages: tuple[str, ...] | None = None
    encoding: str = "utf-8"
    input_format: str | None = None
    literal_quotes: bool = False
    blank_is_zero: bool = False
    sheet: str | None = None
    dataset_config_name: str | None = None

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "Columns":
        given = {field.name: getattr(args, field.name, None) for field in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})


def names(value: str) -> tuple[str, ...]:
    listed = tuple(name.strip() for name in value.split(",") if name.strip())
    if not listed or len({name.casefold() for name in listed}) < len(listed):
        raise argparse.ArgumentTypeError("give one or more different names, with commas between them")
    return listed


def add_column_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading files").add_argument
    add("--text_column", help="needed only if it has no usual name, such as text, tweet, comment or message")
    add("--id_column", help="default: id. With none, or without such a column, ids are hashes of the texts")
    add("--language_column", help="default: lang or language; none ignores it")
    add("--language", help="of the rows that name none, as in eng, en or English")
    add("--languages", type=names, help="read only these, as in eng,spa or en,es")
    add("--encoding", help="for a file in a legacy code page, such as cp1252; UTF-8 and UTF-16 need no flag")
    add("--input_format", choices=("csv", "jsonl", "lines"), help="for standard input, or a misleading extension")
    add("--literal_quotes", action="store_true", help="quotes are part of the text, as in many TSV files")
    add("--blank_is_zero", action="store_true", help="a blank label cell means 0 or an empty list, not unknown")
    add("--sheet", help="the worksheet, where a workbook has several that fit")
    add("--dataset_config_name", help="the configuration or subfolder, where a data set has several")


def add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--task", choices=TASKS, help="a shared task; for your own labels use --labels instead")
    add("--data", help="a file, a folder of splits or a Hub dataset; POLAR tasks download theirs by default")
    add("--labels", type=names, help="columns of 0/1 or soft labels, or one column of class names or label lists")
    add("--label_format", choices=("classes", "lists"), help="for one label column that is ambiguous, such as 0/1/2")
    add("--group_column", help="rows that share a value, such as a thread or an author, stay on one side of a split")
    add("--test_share", type=number(float, 0, 0.5), default=0.0, help="of train, held out as test if there is none")
    add("--max_train_samples", type=COUNT, help="from all languages; the same rows for every model and seed")
    add("--max_eval_samples", type=COUNT, help="likewise, for each of validation and test")
    add("--extra_train", help="more rows, such as translations, which never reach validation")
    add_column_flags(parser)
