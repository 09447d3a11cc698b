"""Score predictions as the organisers do.

python scripts/score.py --task polartype --gold data/test --pred submission.zip
python scripts/score.py --labels toxic,spam --gold posts.csv --pred scored.csv --json
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from polarkit.commands import command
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
    add("--json", action="store_true", help='print {"score": x, "by_language": {...}} instead of a table')
    add_flags(parser, ReadOptions)
    return parser.parse_args(argv)


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    from polarkit.evaluation.grading import grade, own_task
    from polarkit.evaluation.metrics import summary
    from polarkit.reports.terminal import score_table

    options = config_from(args, ReadOptions)
    task, options = (TASKS[args.task], options) if args.task else own_task(args.labels, args.gold, args.pred, options)
    scores = grade(task, args.gold, args.pred, options)
    # The organisers' leaderboards have four decimals.
    print(json.dumps(summary(task, scores)) if args.json else score_table({"gold": scores}, decimals=4))


if __name__ == "__main__":
    main()
