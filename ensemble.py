"""Combine runs into one calibrated ensemble, from their probability datasets alone.

python ensemble.py runs/xlmr runs/tfidf --output_dir runs/ensemble
"""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from polarkit.arguments import number
from polarkit.combining.alignment import align
from polarkit.combining.ensembles import Ensemble
from polarkit.combining.members import Member, common_task, load_members, pin
from polarkit.combining.notes import caveats
from polarkit.combining.rules import Method, Settings
from polarkit.combining.screening import screen
from polarkit.combining.selection import Outcome, fit_ensemble
from polarkit.combining.thresholds import Floors
from polarkit.data.flags import Columns, add_column_flags
from polarkit.data.layouts import locate, split_files, subtask_folders
from polarkit.data.posts import Posts, concatenate
from polarkit.data.sources import Reader, file_tables, label_names
from polarkit.errors import UserError, without_traceback
from polarkit.folders import write_json
from polarkit.intervals import estimate_splits
from polarkit.metrics import score_split
from polarkit.outputs import ERRORS_PAGE, OutputFolder
from polarkit.probabilities import Probabilities, joined, write_probabilities
from polarkit.publishing import add_hub_flags, check_push, push
from polarkit.records import ENSEMBLE_RECORD, METHODS, read_record
from polarkit.reports.cards import write_ensemble_card
from polarkit.reports.mistakes import write_mistakes
from polarkit.reports.page import write_report
from polarkit.reports.terminal import comparison_table
from polarkit.tasks import TASKS, Task

FITTING_FLAGS = ("task", "method", "weights", "thresholds", "min_precision", "min_recall", "trust_all_labels")


def weight_list(text: str) -> list[float]:
    try:
        weights = [float(weight) for weight in text.split(",")]
    except ValueError:
        weights = []
    if not (0 < sum(weights) < math.inf and min(weights) >= 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0.7,0.3, none negative and not all 0")
    return weights


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flag = parser.add_argument
    flag("members", nargs="+", metavar="MEMBER", help="a run, ensemble or probability dataset: a folder or USER/NAME")
    flag("--task", choices=TASKS, help="default: the task that the members' labels add up to")
    flag("--output_dir", type=Path, default=Path("runs/ensemble"), help="default: %(default)s")
    flag("--overwrite_output_dir", action="store_true", help="replace a finished ensemble there")

    flag = parser.add_argument_group("combining and deciding").add_argument
    flag("--method", choices=("auto", *METHODS), default="auto", help="auto keeps soft unless another clearly wins")
    flag("--weights", type=weight_list, metavar="0.7,0.3", help="one a member; without it, weighted searches for them")
    flag(
        "--thresholds",
        choices=("calibrated", "global", "per-label"),
        default="calibrated",
        help="calibrated (the default) sets one for each language and label; "
        "the others keep raw probabilities, and cut at 0.5 or at one tuned value a label",
    )
    floor = number(float, 0, 1, above=True)
    flag("--min_precision", type=floor, metavar="X", help="raise thresholds until this share of flagged rows is right")
    flag("--min_recall", type=floor, metavar="X", help="lower thresholds until this share of positives is found")
    flag("--trust_all_labels", action="store_true", help="also fit on POLAR's all-zero Italian cells, as YEZE did")
    add_hub_flags(parser)

    flag = parser.add_argument_group("the local page of errors").add_argument
    flag("--data", help=f"the members' data; {ERRORS_PAGE} then lists the most confident errors with their text")
    add_column_flags(parser)
    return parser.parse_intermixed_args(argv)


def check_flags(args: argparse.Namespace) -> None:
    if args.weights and args.method not in ("auto", "weighted"):
        raise UserError(f"--method {args.method} takes no --weights. Leave them out, or use --method weighted.")
    if args.weights and len(args.weights) != len(args.members):
        raise UserError(f"--weights has {len(args.weights)} values for {len(args.members)} members. Give one each.")
    if not args.data and Columns.from_args(args) != Columns():
        raise UserError("Flags such as --languages only say how to read --data. The members decide the fit's rows.")
    for ref in filter(lambda ref: Path(ref).exists(), args.members):
        if Path(ref).resolve() in (args.output_dir.resolve(), args.output_dir.resolve() / "probabilities"):
            raise UserError(f"{ref} is a member, so it can't also be the --output_dir. Choose another.")
        if args.push_to_hub:
            raise UserError(
                f"{ref} is a folder on this machine, so nobody else could apply the pushed ensemble. Push that member "
                "first (repeat its own command with --push_to_hub), and name it here as USER/NAME."
            )


def recorded_flags(args: argparse.Namespace) -> dict[str, Any]:
    """What decides the result. The record is shared, so a local path is cut to its last name."""
    members = [Path(ref).resolve().name if Path(ref).exists() else ref for ref in args.members]
    stated = {name: value for name in ("data_credit", "license") if (value := getattr(args, name))}
    return {"members": members, **{name: getattr(args, name) for name in FITTING_FLAGS}, **stated}


def fit(args: argparse.Namespace) -> tuple[list[Member], Outcome]:
    members = load_members(args.members)
    given = dict(zip((member.name for member in members), args.weights or [1.0] * len(members), strict=True))
    members = [member for member in members if given[member.name] > 0]
    task = TASKS[args.task] if args.task else common_task(members)
    task = replace(task, unreliable_cells=()) if args.trust_all_labels else task
    settings = Settings(task, args.thresholds, Floors(args.min_precision, args.min_recall))
    if task.kind == "exclusive" and (settings.floors or args.thresholds == "per-label"):
        raise UserError(
            "These classes exclude each other, so the likeliest is chosen and there is no threshold to move. "
            "Leave out --min_precision, --min_recall and --thresholds per-label."
        )

    members, left_out = screen(task, members)
    aligned, unused = align(task, members)
    method = Method(args.method)
    if args.weights:
        weights = [given[member.name] for member in members]
        method = Method("weighted", tuple(weight / sum(weights) for weight in weights))
    outcome = fit_ensemble(settings, method, [member.name for member in members], aligned)
    return members, replace(outcome, notes=[*left_out, *outcome.notes, *unused, *caveats(settings, outcome.splits)])


def rows_with_text(
    args: argparse.Namespace, task: Task, splits: dict[str, Probabilities]
) -> tuple[Probabilities, Posts]:
    """The rows for the page of errors, which are test rows if those have gold, and the posts that they came from."""
    name = "test" if "test" in splits and score_split(task, splits["test"]) else "validation"
    columns = Columns.from_args(args)
    path = locate(args.data, columns)
    path = next(iter(subtask_folders(path).values()), path)
    files = split_files(path, columns.dataset_config_name)
    wanted = set(splits[name].ids)
    # A split may have been cut from the training file, and an id may occur in more than one split.
    for split in sorted(files, key=lambda split: split != name):
        read = Reader(None, columns).whole(file_tables(files[split], path, columns, label_names(task)))
        if read and wanted.issubset((posts := concatenate(read)).ids):
            return splits[name], posts
    raise UserError(
        f"{args.data} does not hold all the members' {name} ids, which look like {splits[name].ids[0]!r}. "
        "Pass the --data and column flags that the members were trained with."
    )


def write_draft(args: argparse.Namespace, out: OutputFolder, members: list[Member], outcome: Outcome) -> None:
    task = outcome.rule.task
    if args.data:
        write_mistakes(out.draft / ERRORS_PAGE, task, *rows_with_text(args, task, outcome.splits))
    pins = [{"name": member.name, "labels": member.labels, **pin(member, out.path)} for member in members]
    credits = dict.fromkeys(member.terms.credit for member in members if member.terms.credit)
    licences = dict.fromkeys(member.terms.license for member in members if member.terms.license)
    metrics = estimate_splits(task, outcome.splits)
    write_probabilities(out.draft / "probabilities", outcome.splits)
    record = Ensemble(outcome.rule, pins).save(out.draft) | {
        "flags": recorded_flags(args),
        "credit": args.data_credit or " ".join(credits) or None,
        "license": args.license or " and ".join(licences) or None,
        "notes": outcome.notes,
    }
    write_json(out.draft / "metrics.json", metrics)
    title = f"Ensemble: {out.path.resolve().name}"
    write_report(out.draft / "report.html", task, title, outcome.splits, metrics, outcome.candidates, outcome.notes)
    write_ensemble_card(out.draft, task, record, metrics)
    out.seal(record)


def comparisons(outcome: Outcome) -> dict[str, dict[str, Probabilities]]:
    """Every candidate on the rows that the fit and the choice were made on, and on test."""
    compared = {**outcome.candidates, "this ensemble": outcome.splits}
    fitted = [split for split in ("train", "validation") if split in outcome.splits]
    title = f"{' and '.join(fitted)}, cross-fitted, on which the ensemble was fitted and chosen"
    shown = {title: {name: joined([own[split] for split in fitted]) for name, own in compared.items()}}
    if "test" in outcome.splits:
        shown["test"] = {name: own["test"] for name, own in compared.items()}
    return shown


@without_traceback
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    check_flags(args)
    out = OutputFolder(args.output_dir, ENSEMBLE_RECORD)
    if args.push_to_hub and out.record.exists() and not args.overwrite_output_dir:
        if read_record(out.record)["flags"] != recorded_flags(args):
            raise UserError(
                f"{out.path} holds an ensemble with other members or settings. Repeat its command to push it, "
                "or pass --overwrite_output_dir to replace it."
            )
        check_push(args, out.path)
        push(args, out.path)
        return
    out.check_free(args.overwrite_output_dir)
    check_push(args, out.path)

    # A fit takes seconds, so an interrupted one is made again, not continued.
    with out.claimed(recorded_flags(args), args.overwrite_output_dir, resume=False):
        members, outcome = fit(args)
        write_draft(args, out, members, outcome)
        out.publish()
    print(comparison_table(outcome.rule.task, comparisons(outcome)), "", *outcome.notes, sep="\n")
    print(f"Saved {out.path}. Open {out.path / 'report.html'} to see where it fails.")
    push(args, out.path)


if __name__ == "__main__":
    main()
