"""From members to a sealed ensemble, for ensemble.py and for --model auto."""

from dataclasses import replace
from typing import Any

from polarkit.data.posts import Posts
from polarkit.data.probabilities import Probabilities, joined, with_pooled, write_probabilities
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
from polarkit.errors import UserError
from polarkit.evaluation.intervals import estimate_splits
from polarkit.new_domain import labelled_splits, rescored
from polarkit.reports.cards import write_ensemble_card
from polarkit.reports.page import write_report
from polarkit.settings.config import AUTO, CombiningOptions, EnsembleConfig, OutputOptions
from polarkit.storage.files import write_json
from polarkit.storage.output_folder import OutputFolder
from polarkit.tasks import TASKS


def asked_method(config: CombiningOptions) -> str | None:
    """None leaves the choice to cross-validation."""
    if not config.weights:
        return None if config.method == AUTO else config.method
    able = [method.name for method in offered_methods() if method.takes_weights]
    if config.method not in (AUTO, *able):
        raise UserError(f"--method {config.method} takes no --weights. Leave them out, or use --method {able[0]}.")
    return able[0] if config.method == AUTO else config.method


def fit_members(config: EnsembleConfig) -> tuple[list[Member], EnsembleResult, dict[str, Posts]]:
    """The members that were used, the fit, and the posts of --fit_on by split."""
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

    posts = labelled_splits(config.fit_on, config, task) if config.fit_on else {}
    members = [rescored(member, task, posts) if posts else member for member in members]
    members, left_out = screen(task, members)
    aligned, unused = align(task, members)
    task = task.doubting_parent(aligned["validation"].split.gold, aligned["validation"].split.langs)
    options = replace(options, task=task, priors=tuple(member.prior for member in members))
    weights = [given[member.name] for member in members]
    shares = tuple(weight / sum(weights) for weight in weights) if config.weights else None
    asked = Candidate(method, shares) if method else None
    result = fit_ensemble(options, asked, [member.name for member in members], aligned)
    if reported := fit_reported(task, members, result.splits) if options.calibrated else None:
        splits = {name: calibrated(task, reported, split) for name, split in result.splits.items()}
        result = replace(result, fitted=replace(result.fitted, reported=reported), splits=splits)
    notes = [*left_out, *result.notes, *unused, *caveats(options, result.splits)]
    return members, replace(result, notes=notes), posts


def write_draft(
    out: OutputFolder, members: list[Member], result: EnsembleResult, options: OutputOptions, origin: dict[str, Any]
) -> None:
    """`origin` has the record's "flags", and whatever else tells which command made it."""
    task, pins = result.fitted.task, []
    for member in members:
        # A member inside the draft moves into place with it.
        home = out.draft if member.folder.is_relative_to(out.draft) else out.path
        pins.append({"name": member.name, "labels": member.labels, **pin(member, home)})
    credits = dict.fromkeys(member.terms.credit for member in members if member.terms.credit)
    licences = dict.fromkeys(member.terms.license for member in members if member.terms.license)
    judged, candidates = result.splits, result.candidates
    if "train" in judged and any(member.is_cross_validated for member in members):
        judged, candidates = with_pooled(judged), {name: with_pooled(own) for name, own in candidates.items()}
    metrics = estimate_splits(task, judged)
    write_probabilities(out.draft / "probabilities", result.splits)
    record = Ensemble(result.fitted, pins).save(out.draft) | {
        **origin,
        "credit": options.data_credit or " ".join(credits) or None,
        "license": options.license or " and ".join(licences) or None,
        "notes": result.notes,
    }
    write_json(out.draft / "metrics.json", metrics)
    title = f"Ensemble: {out.path.resolve().name}"
    write_report(out.draft / "report.html", task, title, judged, metrics, candidates, result.notes)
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
