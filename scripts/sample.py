"""Draw the posts that a person should label, from a table that predict.py wrote with --keep_columns text.

    python scripts/sample.py scored.csv --rows 300 --by source,date:month --output to_label.xlsx
    python scripts/sample.py scored.csv --rows 300 --for training --output to_train.xlsx

In Python, `from polarkit.sample import sample` takes the same settings as keywords.
"""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from polarkit.commands import command
from polarkit.errors import UserError, os_errors_as_user_errors
from polarkit.settings.config import FOR_TRAINING, SampleConfig
from polarkit.settings.fields import from_keywords, takes_keywords_of
from polarkit.settings.flags import add_flags, config_from, new_parser

# The rest is imported where it is used, so that --help and a mistake in the flags get a quick answer.
if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

log = logging.getLogger("polarkit.sample")
# With fewer labels than this, a group's interval spans most of the scale.
FEW_IN_A_GROUP = 10


def make_sample(config: SampleConfig) -> pa.Table:
    import numpy as np

    from polarkit.data.writer import check_whole_output, write_whole
    from polarkit.study.design import chances, draw
    from polarkit.study.scored import open_scored
    from polarkit.study.sheet import check_replaceable, is_untouched, make_sheet

    if config.scored is None:
        raise UserError("A sample needs a scored table. Give the one that predict.py wrote.")
    if config.output:
        check_whole_output(config.output, [config.scored])
        check_replaceable(config.output, lambda table: is_untouched(table, config.by))
    with open_scored(config.scored, config.labels, config.by, config) as scored:
        if "text" not in scored.has:
            raise UserError(
                f"{scored.name} has no texts for a person to label. Run predict.py with --keep_columns text, and any "
                "columns to group by. If the texts are there under another name, pass --text_column."
            )
        rows, groups = min(config.rows, len(scored)), scored.groups.codes
        # A larger sample with the same seed is another round, so it must not repeat the smaller one's draws.
        random = np.random.default_rng([config.seed, rows])
        if config.for_ == FOR_TRAINING:
            from polarkit.study.picking import pick

            sheet = make_sheet(scored, pick(scored, rows, random), None)
        else:
            chance = chances(scored.prob, groups, rows)
            drawn = random.permutation(draw(scored.prob, groups, chance, random))
            sheet = make_sheet(scored, drawn, chance[drawn])
            if (count := len(scored.groups.keys)) > 1 and rows < min(FEW_IN_A_GROUP * count, len(scored)):
                log.warning("note: %s rows are few for %s groups, so their own intervals will be wide.", rows, count)
        if len(sheet) < config.rows:
            log.warning("note: %s has only %s posts to choose from, so all are taken.", scored.name, len(sheet))
        if config.output:
            write_whole(config.output, sheet, answers=scored.labels)
    return sheet


@takes_keywords_of(SampleConfig)
def sample(scored: Any, rows: int | None = None, **settings: Any) -> pd.DataFrame:
    """Draw posts to label from a scored table, which is a path, a DataFrame or a Dataset.

    The keywords are the names of sample.py's flags, with `for_` for --for. With `output`, the sample is also saved.
    """
    with os_errors_as_user_errors():
        return make_sample(from_keywords(SampleConfig, {"scored": scored, "rows": rows, **settings})).to_pandas()


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add_flags(parser, SampleConfig, positional=["scored"], required=["output"])
    return parser.parse_args(argv)


@command
def main(argv: Sequence[str] | None = None) -> None:
    config = config_from(parse_args(argv), SampleConfig)
    print(f"Saved {len(make_sample(config)):,} posts in {config.output}. Put 1 or 0 in each empty label column.")
    if config.for_ == FOR_TRAINING:
        print("Then add the rows to your training data, with their drawn_for column. They can't give shares.")
    else:
        print(f"Then give it to shares.py as --labelled. For another round of posts, pass --seed {config.seed + 1}.")


if __name__ == "__main__":
    main()
