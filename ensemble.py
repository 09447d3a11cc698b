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

from polarkit.commands import command
from polarkit.data.probabilities import Probabilities, joined, write_probabilities
from polarkit.ensembling.alignment import align
from polarkit.ensembling.ensembles import Ensemble
from polarkit.ensembling.fitted import Candidate
from polarkit.ensembling.members import Member, common_task, load_members, pin
from polarkit.ensembling.method import FitOptions
from polarkit.ensembling.notes import caveats
from polarkit.ensembling.rates import calibrated
from polarkit.ensembling.reported import fit_reported
from polarkit.ensembling.screening import screen
from polarkit.ensembling.selection import EnsembleResult, fit_ensemble, offered_methods
from polarkit.ensembling.thresholds import OperatingPoint
from polarkit.errors import UserError, os_errors_as_user_errors
from polarkit.evaluation.intervals import estimate_splits
from polarkit.reports.cards import write_ensemble_card
from polarkit.reports.member_posts import group_column_of, member_posts
from polarkit.reports.mistakes import write_errors
from polarkit.reports.page import write_report
from polarkit.reports.terminal import comparison_table
from polarkit.settings.config import AUTO, CombiningOptions, EnsembleConfig, OutputOptions, ReadOptions
from polarkit.settings.fields import from_keywords, settings_of, takes_keywords_of
from polarkit.settings.flags import add_flags, given_settings, new_parser
from polarkit.settings.recorded import left_at_default, recorded, require_same
from polarkit.storage.files import write_json
from polarkit.storage.output_folder import OutputFolder
from polarkit.storage.records import ENSEMBLE_RECORD, read_record
from polarkit.tasks import TASKS
from polarkit.upload import check_push, push


def check_settings(config: EnsembleConfig, output_dir: Path) -> None:
    if not config.members:
        raise UserError("An ensemble needs members. Name the folders or Hub ids of one or more runs.")
    if config.weights and len(config.weights) != len(config.members):
        raise UserError(f"--weights has {len(config.weights)} values for {len(config.members)} members. Give one each.")
    reading = {getattr(config, name) for name in settings_of(ReadOptions)}
    if not config.data and reading - {None, False, "utf-8"}:
        raise UserError("Flags such as --languages only say how to read --data. The members decide the fit's rows.")
    for ref in filter(lambda ref: Path(ref).exists(), config.members):
        if Path(ref).resolve() in (output_dir.resolve(), output_dir.resolve() / "probabilities"):
            raise UserError(f"{ref} is a member, so it can't also be the --output_dir. Choose another.")
        if config.push_to_hub:
            raise UserError(
                f"{ref} is a folder on this machine, so nobody else could apply the pushed ensemble. Push that member "
                "first (repeat its own command with --push_to_hub), and name it here as USER/NAME."
            )


def asked_method(config: EnsembleConfig) -> str | None:
    """None leaves the choice to cross-validation."""
    if not config.weights:
        return None if config.method == AUTO else config.method
    able = [method.name for method in offered_methods() if method.takes_weights]
    if config.method not in (AUTO, *able):
        raise UserError(f"--method {config.method} takes no --weights. Leave them out, or use --method {able[0]}.")
    return able[0] if config.method == AUTO else config.method


def recorded_flags(config: EnsembleConfig) -> dict[str, Any]:
    return recorded(config, CombiningOptions, OutputOptions)


def fit(config: EnsembleConfig) -> tuple[list[Member], EnsembleResult]:
    method, members = asked_method(config), load_members(config.members)
    given = dict(zip((member.name for member in members), config.weights or [1.0] * len(members), strict=True))
    members = [member for member in members if given[member.name] > 0]
    task = TASKS[config.task] if config.task else common_task(members)
    task = task.trusting_all_labels() if config.trust_all_labels else task
    options = FitOptions(task, config.thresholds, OperatingPoint(config.min_precision, config.min_recall))
    if task.label_type == "exclusive" and (options.operating_point or config.thresholds == "per-label"):
        raise UserError(
            "These classes exclude each other, so the likeliest is chosen and there is no threshold to move. "
            "Leave out --min_precision, --min_recall and --thresholds per-label."
        )

    members, left_out = screen(task, members)
    aligned, unused = align(task, members)
    weights = [given[member.name] for member in members]
    shares = tuple(weight / sum(weights) for weight in weights) if config.weights else None
    asked = Candidate(method, shares) if method else None
    result = fit_ensemble(options, asked, [member.name for member in members], aligned)
    if reported := fit_reported(task, members, result.splits) if options.calibrated else None:
        splits = {name: calibrated(task, reported, split) for name, split in result.splits.items()}
        result = replace(result, fitted=replace(result.fitted, reported=reported), splits=splits)
    return members, replace(result, notes=[*left_out, *result.notes, *unused, *caveats(options, result.splits)])


def write_draft(config: EnsembleConfig, out: OutputFolder, members: list[Member], result: EnsembleResult) -> None:
    task = result.fitted.task
    if config.data:
        reading = replace(config, group_column=group_column_of(members))
        posts = member_posts(config.data, reading, task, result.splits)
        write_errors(out.draft, task, posts, result.splits, reading.group_column)
    pins = [{"name": member.name, "labels": member.labels, **pin(member, out.path)} for member in members]
    credits = dict.fromkeys(member.terms.credit for member in members if member.terms.credit)
    licences = dict.fromkeys(member.terms.license for member in members if member.terms.license)
    metrics = estimate_splits(task, result.splits)
    write_probabilities(out.draft / "probabilities", result.splits)
    record = Ensemble(result.fitted, pins).save(out.draft) | {
        "flags": recorded_flags(config),
        "credit": config.data_credit or " ".join(credits) or None,
        "license": config.license or " and ".join(licences) or None,
        "notes": result.notes,
    }
    write_json(out.draft / "metrics.json", metrics)
    title = f"Ensemble: {out.path.resolve().name}"
    write_report(out.draft / "report.html", task, title, result.splits, metrics, result.candidates, result.notes)
    write_ensemble_card(out.draft, task, record, metrics)
    out.seal(record)


def comparisons(result: EnsembleResult) -> dict[str, dict[str, Probabilities]]:
    """Every candidate on the rows that the fit and the choice were made on, and on test."""
    compared = {**result.candidates, "this ensemble": result.splits}
    fitted = [split for split in ("train", "validation") if split in result.splits]
    title = f"{' and '.join(fitted)}, cross-fitted, on which the ensemble was fitted and chosen"
    shown = {title: {name: joined([own[split] for split in fitted]) for name, own in compared.items()}}
    if "test" in result.splits:
        shown["test"] = {name: own["test"] for name, own in compared.items()}
    return shown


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
                used, result = fit(config)
                write_draft(config, out, used, result)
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
