"""The whole of --model auto: an ensemble that holds its members, in one output folder."""

from dataclasses import replace
from pathlib import Path
from time import monotonic

from polarkit import distributed
from polarkit.auto.members import FinishRun, MemberTrainer
from polarkit.combining import comparisons, fit_members, write_draft
from polarkit.data.corpus import load_corpus
from polarkit.ensembling.selection import alone_name
from polarkit.errors import UserError
from polarkit.reports.mistakes import write_errors
from polarkit.reports.terminal import comparison_table
from polarkit.settings.config import AUTO, EnsembleConfig, TrainConfig
from polarkit.settings.recorded import left_at_default, recorded, require_same
from polarkit.storage.files import read_json
from polarkit.storage.output_folder import OutputFolder
from polarkit.storage.records import ENSEMBLE_RECORD, RUN_RECORD, read_record
from polarkit.training.learning_curve import advice
from polarkit.upload import check_push, push

USUAL_MINUTES = 10.0


def make_auto(config: TrainConfig, output_dir: Path, finish_run: FinishRun, started: float) -> None:
    """`started` is when the time limit began, on the clock of `time.monotonic`."""
    if config.teacher:
        raise UserError(f"--model {AUTO} can't take a --teacher, which has seen its held-out rows. Name one model.")
    if config.layers:
        raise UserError(f"--model {AUTO} can't take --layers. Train it whole, and give it to one model as --teacher.")
    if distributed.process_count() > 1:
        raise UserError(f"--model {AUTO} runs in one process. Start it with `python train.py`.")
    out = OutputFolder(output_dir, ENSEMBLE_RECORD, command=RUN_RECORD)
    only_push = config.push_to_hub and out.record.exists() and not config.overwrite_output_dir
    if not config.dry_run:
        out.check_free(config.overwrite_output_dir or only_push)
    corpus = load_corpus(config)
    corpus = corpus.within_train() if config.max_train_samples else corpus
    trainer = MemberTrainer(config, corpus, out, finish_run, started + 60 * (config.time_limit or USUAL_MINUTES))
    distributed.log_main(trainer.first.data_check())
    settings = {**recorded(config), "data": corpus.fingerprint}
    if only_push:
        record = read_record(out.record)
        before = {**record["flags"], "data": record.get("fingerprint")}
        require_same(before, settings, left_at_default(config), f"{out.path} holds a finished ensemble")
    else:
        # Before any training, so that a mistyped name or a missing connection leaves nothing to clear away.
        probe = trainer.plan(next(best for best, *_ in trainer.lineup if best.is_essential))
        probe.check_backbones()
        if config.backbone:
            settings["backbone"] += "".join(f" ({backbone.fingerprint()[:12]})" for backbone in probe.backbones)
    if config.dry_run:
        return

    check_push(config, out.path, corpus)
    if not only_push:
        with out.claimed(settings, config.overwrite_output_dir, left_at_default(config)):
            # A sealed draft is a whole ensemble that an interruption kept from being moved into place.
            summary = [] if out.sealed else _make_draft(trainer)
            out.publish()
        print("", *summary, sep="\n")
        took = f"{(monotonic() - started) / 60:.1f} minutes"
        print(f"Saved {out.path} after {took}. See report.html, and errors.html for its errors and doubtful labels.")
    push(config, out.path)


def _make_draft(trainer: MemberTrainer) -> list[str]:
    """Train, combine and seal. It returns what to tell the user."""
    config, corpus, out = trainer.config, trainer.corpus, trainer.out
    folders = trainer.train_all()
    members, result, _ = fit_members(
        EnsembleConfig(members=tuple(map(str, folders)), task=config.task, trust_all_labels=config.trust_all_labels)
    )
    result = replace(result, notes=[*result.notes, *trainer.notes, *_advice_on_labels(folders)])
    task = result.fitted.task
    write_errors(out.draft, task, corpus.labelled, result.splits, config.group_column)
    write_draft(out, members, result, config, {"flags": recorded(config), "fingerprint": corpus.fingerprint})
    alone = {member.name: result.candidates[alone_name(member.name)] for member in members}
    return [comparison_table(task, comparisons(replace(result, candidates=alone))), "", *result.notes]


def _advice_on_labels(folders: list[Path]) -> list[str]:
    """From the best member that has a learning curve. One that is fine-tuned would take too long to give one."""
    curves = {
        folder.name: curve
        for folder in folders
        if (folder / "history.json").exists()
        for history in read_json(folder / "history.json").values()
        if (curve := history.get("learning_curve"))
    }
    best = max(curves, key=lambda name: curves[name]["score"], default=None)
    return [advice(best, curves[best])] if best else []
