"""Combine runs into one calibrated ensemble, from their probability datasets alone.

    python ensemble.py runs/xlmr runs/tfidf --output_dir runs/ensemble

In Python, `from polarkit.ensemble import ensemble` takes the same settings as keywords.
"""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from polarkit.combining import comparisons, fit_members, write_draft
from polarkit.commands import command
from polarkit.data.posts import Posts
from polarkit.ensembling.members import MEMBERS_FOLDER, Member
from polarkit.ensembling.selection import EnsembleResult
from polarkit.errors import UserError, os_errors_as_user_errors
from polarkit.reports.member_posts import group_column_of, member_posts
from polarkit.reports.mistakes import write_errors
from polarkit.reports.terminal import comparison_table
from polarkit.settings.config import CombiningOptions, EnsembleConfig, OutputOptions, ReadOptions
from polarkit.settings.fields import from_keywords, settings_of, takes_keywords_of
from polarkit.settings.flags import add_flags, given_settings, new_parser
from polarkit.settings.recorded import left_at_default, recorded, require_same
from polarkit.storage.output_folder import OutputFolder
from polarkit.storage.records import ENSEMBLE_RECORD, read_record, record_path
from polarkit.upload import check_push, push


def check_settings(config: EnsembleConfig, output_dir: Path) -> None:
    if not config.members:
        raise UserError("An ensemble needs members. Name the folders or Hub ids of one or more runs.")
    if config.weights and len(config.weights) != len(config.members):
        raise UserError(f"--weights has {len(config.weights)} values for {len(config.members)} members. Give one each.")
    reading = {getattr(config, name) for name in settings_of(ReadOptions)}
    if config.data and config.fit_on:
        raise UserError("--fit_on has its own texts for the page of errors. Leave out --data.")
    if not (config.data or config.fit_on) and reading - {None, False, "utf-8"}:
        raise UserError("Flags such as --languages only say how to read --data. The members decide the fit's rows.")
    for ref in filter(lambda ref: Path(ref).exists(), config.members):
        if Path(ref).resolve() in (output_dir.resolve(), output_dir.resolve() / "probabilities"):
            raise UserError(f"{ref} is a member, so it can't also be the --output_dir. Choose another.")
        if Path(ref).resolve().is_relative_to(output_dir.resolve() / MEMBERS_FOLDER) and record_path(output_dir):
            raise UserError(f"{ref} belongs to the ensemble in {output_dir}, which it can't replace. Choose another.")
        if config.push_to_hub:
            raise UserError(
                f"{ref} is a folder on this machine, so nobody else could apply the pushed ensemble. Push that member "
                "first (repeat its own command with --push_to_hub), and name it here as USER/NAME."
            )


def recorded_flags(config: EnsembleConfig) -> dict[str, Any]:
    return recorded(config, CombiningOptions, OutputOptions)


def write_error_pages(
    config: EnsembleConfig, draft: Path, members: list[Member], result: EnsembleResult, posts: dict[str, Posts]
) -> None:
    task, reading = result.fitted.task, replace(config, group_column=group_column_of(members))
    if config.data:
        posts = member_posts(config.data, reading, task, result.splits)
    if posts:
        write_errors(draft, task, posts, result.splits, reading.group_column)


@takes_keywords_of(EnsembleConfig)
def ensemble(members: Sequence[str | os.PathLike[str]], **settings: Any) -> Path:
    """Fit an ensemble of runs, given as folders or Hub ids, and return its folder.

    The keywords are the names of ensemble.py's flags. A mistake in them or in the members raises `UserError`.
    """
    config = from_keywords(EnsembleConfig, {"members": members, **settings})
    out = OutputFolder(config.output_dir or Path("runs/ensemble"), ENSEMBLE_RECORD)
    with os_errors_as_user_errors():
        check_settings(config, out.path)
        if config.push_to_hub and out.record.exists() and not config.overwrite_output_dir:
            before, what = read_record(out.record)["flags"], f"{out.path} holds a finished ensemble"
            require_same(before, recorded_flags(config), left_at_default(config), what)
            check_push(config, out.path)
        else:
            out.check_free(config.overwrite_output_dir)
            check_push(config, out.path)
            # A fit takes seconds, so an interrupted one is made again, not continued.
            with out.claimed(recorded_flags(config), config.overwrite_output_dir, resume=False):
                used, result, posts = fit_members(config)
                write_error_pages(config, out.draft, used, result, posts)
                write_draft(out, used, result, config, {"flags": recorded_flags(config)})
                out.publish()
            print(comparison_table(result.fitted.task, comparisons(result)), "", *result.notes, sep="\n")
            print(f"Saved {out.path}. Open {out.path / 'report.html'} to see where it fails.")
        push(config, out.path)
    return out.path


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add_flags(parser, EnsembleConfig, positional=["members"])
    return parser.parse_intermixed_args(argv)


@command
def main(argv: Sequence[str] | None = None) -> None:
    ensemble(**given_settings(parse_args(argv), EnsembleConfig))


if __name__ == "__main__":
    main()
