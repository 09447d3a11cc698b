"""Estimate what share of the posts has each label, with 95% intervals, and plot it.

    python scripts/shares.py scored.csv --labelled to_label.xlsx --by source,date:month --output shares.csv

The page of plots is saved beside the table, as shares.html. Without --labelled, the shares are the model's own,
unchecked, and have no intervals. The flags for reading files describe --labelled.
In Python, `from polarkit.shares import shares` takes the same settings as keywords.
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
from polarkit.settings.config import ReadOptions, SharesConfig
from polarkit.settings.fields import from_keywords, takes_keywords_of
from polarkit.settings.flags import add_flags, config_from, new_parser

# The rest is imported where it is used, so that --help and a mistake in the flags get a quick answer.
if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

log = logging.getLogger("polarkit.shares")


def make_shares(config: SharesConfig) -> pa.Table:
    from polarkit.data.writer import check_not_input, check_whole_output, write_whole
    from polarkit.study.answers import no_answers, read_answers
    from polarkit.study.findings import COLUMNS, find_shares, shares_table
    from polarkit.study.scored import open_scored
    from polarkit.study.sheet import check_replaceable
    from polarkit.study.summary import caveats

    if config.scored is None:
        raise UserError("Shares need a scored table. Give the one that predict.py wrote.")
    if config.scored in config.labelled:
        raise UserError("--labelled is the scored table itself. Give it a sample that a person has filled in.")
    if config.output:
        inputs = [config.scored, *config.labelled]
        check_whole_output(config.output, inputs)
        check_not_input(config.output.with_suffix(".html"), inputs)
        check_replaceable(config.output, lambda table: tuple(table.header[-len(COLUMNS) :]) == COLUMNS)
    # A spreadsheet may have saved the sample in its own way, but the scored table is as predict.py wrote it.
    as_scored = ReadOptions(text_column=config.text_column, id_column=config.id_column)
    with open_scored(config.scored, config.labels, config.by, as_scored) as scored:
        answers = read_answers(config.labelled, scored, config) if config.labelled else no_answers(scored)
    findings = find_shares(scored, answers, scored.groups)
    table = shares_table(scored, findings)
    for caveat in caveats(answers, findings):
        log.warning("note: %s", caveat)
    if config.output:
        from polarkit.study.page import write_shares_page

        write_whole(config.output, table)
        write_shares_page(config.output.with_suffix(".html"), scored, answers, findings)
    return table


@takes_keywords_of(SharesConfig)
def shares(scored: Any, labelled: Any = None, **settings: Any) -> pd.DataFrame:
    """Each label's share, by group and over all posts. Tables are paths, DataFrames or Datasets.

    `labelled` is a filled-in sample, or a list of them. The other keywords are the names of shares.py's flags. With
    `output`, the table and its page of plots are also saved.
    """
    config = from_keywords(SharesConfig, {"scored": scored, "labelled": labelled, **settings})
    with os_errors_as_user_errors():
        return make_shares(config).to_pandas()


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add_flags(parser, SharesConfig, positional=["scored"], required=["output"])
    return parser.parse_args(argv)


@command
def main(argv: Sequence[str] | None = None) -> None:
    config = config_from(parse_args(argv), SharesConfig)
    from polarkit.study.summary import terminal_table

    assert config.output
    print(terminal_table(make_shares(config)))
    print(f"Saved {config.output}. Open {config.output.with_suffix('.html')} for the plots.")


if __name__ == "__main__":
    main()
