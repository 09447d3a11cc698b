"""Score predictions as the organisers do.

python scripts/score.py --task polartype --gold data/test --pred submission.zip
python scripts/score.py --labels toxic,spam --gold posts.csv --pred scored.csv --json
python scripts/score.py --labels hate --rename sexist=hate --gold new.csv --pred scored.csv --by target --output r.html
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from polarkit.commands import command
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions
from polarkit.settings.flags import add_flags, argument_type, config_from, new_parser
from polarkit.settings.values import names
from polarkit.tasks import TASKS


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    labels = parser.add_mutually_exclusive_group(required=True)
    labels.add_argument("--task", choices=TASKS, help="a shared task; polar scores its three subtasks")
    labels.add_argument("--labels", type=argument_type(names), help="your own label columns, as given to train.py")
    add = parser.add_argument
    add("--gold", required=True, help="one split's folder or file, or the DETESTS-Dis organisers' JSON")
    add("--pred", required=True, type=Path, help="a submission's zip, folder or JSON file, or a prediction table")
    listed: dict[str, Any] = {"type": argument_type(names), "default": ()}
    add("--rename", **listed, metavar="LABEL=GOLD", help="score a model's label against gold of another name")
    add("--by", **listed, metavar="A,B", help="add error rates for each value of these columns, as in site,date:month")
    add("--output", type=Path, help="also write a run's report for these rows, to a file that ends in .html")
    add("--json", action="store_true", help='print {"score": x, "by_language": {...}} instead of a table')
    add_flags(parser, ReadOptions)
    return parser.parse_args(argv)


def check_output(args: argparse.Namespace) -> None:
    from polarkit.data.writer import check_not_input

    check_not_input(args.output, [args.gold, args.pred])
    if args.output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output writes a web page, so {args.output} must end in .html. For figures, use --json.")


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    from polarkit.data.grouping import Grouping
    from polarkit.data.sources import label_names
    from polarkit.evaluation.gold_files import GoldFiles
    from polarkit.evaluation.grading import grade, own_task
    from polarkit.evaluation.metrics import summary
    from polarkit.evaluation.predictions import PredictionFiles
    from polarkit.evaluation.renaming import parse_renames
    from polarkit.reports.page import write_graded_report
    from polarkit.reports.terminal import group_table, score_table

    if args.output:
        check_output(args)
    options = config_from(args, ReadOptions)
    pred = PredictionFiles(args.pred, options, parse_renames(args.rename))
    gold = GoldFiles(args.gold, options, args.labels or label_names(TASKS[args.task]), Grouping.parse(args.by).names)
    task, options = (TASKS[args.task], options) if args.task else own_task(gold, pred, options)
    grades = grade(task, gold, pred, options)
    groups = grades.by_group(args.by) if args.by else None
    if args.output:
        # The page is for sharing, so it names the files without their folders.
        title = f"Scores: {args.pred.absolute().name} against {Path(args.gold).absolute().name}"
        notes = [f"The model's label {old} is scored against the gold's {new}." for old, new in pred.renames.items()]
        write_graded_report(args.output, task, title, grades.split(), grades.scores, groups, notes)
        # Standard output may be carrying JSON.
        print(f"Saved {args.output}", file=sys.stderr)
    if args.json:
        print(json.dumps(summary(task, grades.scores) | ({"by_group": groups.to_json()} if groups else {})))
    else:
        # The organisers' leaderboards have four decimals.
        print(score_table({"gold": grades.scores}, decimals=4) + (f"\n\n{group_table(groups)}" if groups else ""))


if __name__ == "__main__":
    main()
