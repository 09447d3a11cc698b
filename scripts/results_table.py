"""Print the scores of runs and ensembles as a Markdown table.

python scripts/results_table.py runs --row XLM-R 'xlmr-*' --row Ensemble ensemble
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from polarkit.commands import command
from polarkit.errors import UserError
from polarkit.evaluation.intervals import Interval, figure, interval_of_mean
from polarkit.settings.flags import argument_type, new_parser
from polarkit.settings.values import names
from polarkit.storage.files import read_json
from polarkit.tasks import TASKS

Estimate = tuple[float, Interval | None]


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    flag = parser.add_argument
    flag("folder", type=Path, help="the folder that holds the runs and ensembles")
    flag(
        "--row",
        nargs="+",
        action="append",
        required=True,
        metavar=("LABEL PATTERN", "PUBLISHED"),
        help="folders that match fill one row, and those of one task give a mean and standard deviation",
    )
    flag("--splits", type=argument_type(names), default=("validation", "test"), help="default: validation,test")
    flag(
        "--languages",
        type=argument_type(names),
        help="a column for each of these and for their mean, in place of the whole score",
    )
    flag("--without", type=argument_type(names), help="languages to leave out of a mean over languages")
    flag("--published", default="Published", help="the heading of the last column")
    flag("--confusion", action="store_true", help="print confusion matrices of a binary or exclusive task instead")
    args = parser.parse_args(argv)
    if any(len(row) < 2 for row in args.row):
        parser.error("--row takes a label and a pattern")
    if args.languages and args.without:
        parser.error("give --languages or --without, not both")
    return args


def matching(folder: Path, pattern: str) -> list[Path]:
    found = sorted(file.parent for file in folder.glob(f"{pattern}/metrics.json"))
    if not found:
        raise UserError(f"{folder} holds no finished run or ensemble that matches {pattern!r}. Check --row.")
    return found


def figures(run: Path, args: argparse.Namespace) -> Iterator[tuple[tuple[str, ...], Estimate]]:
    """Each score and its interval, under its column: (split, task, metric, language)."""
    metrics = read_json(run / "metrics.json")
    scored = {lang for split in args.splits for own in metrics.get(split, {}).values() for lang in own["by_language"]}
    if scored and (missing := set(args.without or ()) - scored):
        raise UserError(f"--without names {min(missing)}, but {run} has scores for {', '.join(sorted(scored))}.")
    for split in args.splits:
        for task, hard in metrics.get(split, {}).items():
            for track in filter(None, (hard, hard.get("soft"))):
                for heading, estimate in estimates(task, track, args).items():
                    yield (split, task, track["metric"], heading), estimate


def estimates(task: str, track: dict[str, Any], args: argparse.Namespace) -> dict[str, Estimate]:
    """Of the languages that were asked for, by their heading. The whole score has none."""
    scores = track["by_language"]

    def mean(langs: list[str]) -> Estimate:
        return statistics.fmean(scores[lang] for lang in langs), interval_of_mean(track, langs)

    if named := [lang for lang in args.languages or () if lang in scores]:
        return {lang: mean([lang]) for lang in named} | {"mean": mean(named)}
    kept = [lang for lang in scores if lang not in (args.without or ())]
    if len(kept) == len(scores):
        return {"": (track["score"], track.get("interval"))}
    if task in TASKS and TASKS[task].rules.pools_languages:
        raise UserError(f"The score of {task} is no mean over languages. Leave out --without.")
    return {"": mean(kept)} if kept else {}


def score_rows(args: argparse.Namespace) -> list[list[str]]:
    scored = []
    for _, pattern, *_ in args.row:
        cells = defaultdict(list)
        for run in matching(args.folder, pattern):
            for column, value in figures(run, args):
                cells[column].append(value)
        scored.append(cells)
    tasks = [*TASKS, "custom"]
    columns = list(dict.fromkeys(column for cells in scored for column in cells))
    columns.sort(key=lambda column: (args.splits.index(column[0]), tasks.index(column[1])))
    several_tasks = len({column[1] for column in columns}) > 1
    headings = [f"{split} {lang or (task if several_tasks else metric)}" for split, task, metric, lang in columns]
    rows = [["", *headings, args.published]]
    for (label, _, *published), cells in zip(args.row, scored, strict=True):
        rows.append([label, *(summary(cells[column]) for column in columns), " / ".join(published)])
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def summary(of_runs: list[Estimate]) -> str:
    values = [value for value, _ in of_runs]
    if len(values) > 1:
        return f"{statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f}"
    return figure(*of_runs[0]) if of_runs else ""


def confusion_rows(args: argparse.Namespace) -> list[list[str]]:
    import numpy as np

    from polarkit.ensembling.members import load_member
    from polarkit.evaluation.metrics import class_shares, decisions_of

    rows: list[list[str]] = []
    for label, pattern, *_ in args.row:
        for run in matching(args.folder, pattern):
            member = load_member(str(run))
            if member.task is None or member.task.label_type == "independent":
                raise UserError(f"{run} has independent labels. Its report.html has a confusion matrix for each.")
            task = member.task
            rows = rows or [["", "split", "gold", *(f"predicted {name}" for name in task.classes)]]
            for name in filter(member.splits.__contains__, args.splits):
                split = member.splits[name].take(~np.isnan(member.splits[name].gold).any(axis=1))
                counts = class_shares(task, split.gold).T @ class_shares(task, decisions_of(task, split))
                for gold, line in zip(task.classes, counts, strict=True) if len(split) else ():
                    rows.append([label, name, gold, *(f"{count:.0f}" for count in line)])
    return rows


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    rows = confusion_rows(args) if args.confusion else score_rows(args)
    rows = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


if __name__ == "__main__":
    main()
