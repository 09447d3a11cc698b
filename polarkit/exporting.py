"""Writing a run as a folder that ONNX Runtime and `tokenizers` can run by themselves."""

import shlex
import tempfile
from pathlib import Path
from typing import Any

from polarkit.data.preparation import noise_for_re
from polarkit.ensembling.ensembles import Ensemble
from polarkit.errors import UserError
from polarkit.models.neural.tokens import Encoder
from polarkit.models.portable.sessions import MODEL_FILE, require_packages
from polarkit.models.runs import Run
from polarkit.registry import MODEL_KINDS
from polarkit.reports.cards import write_export_card
from polarkit.storage import hub
from polarkit.storage.files import read_json, write_json
from polarkit.storage.records import ENSEMBLE_RECORD, RUN_RECORD, check_model_files

STUDENT_ADVICE = "train a student of it, with train.py's --teacher and --layers, and export that."


def write_export(ref: str, output: Path, int8: bool) -> None:
    """The folder appears whole or not at all."""
    require_packages("An export")
    if output.is_symlink() or (output.exists() and (not output.is_dir() or any(output.iterdir()))):
        raise UserError(f"{output} exists already. Give --output a new or empty folder.")
    _check_kind(ref)
    folder = hub.model_source(ref).folder
    run = Run.read(folder)
    check_model_files(folder / RUN_RECORD)

    from polarkit.models.portable.exporter import Exporter

    output.parent.mkdir(parents=True, exist_ok=True)
    # An empty folder that is there already may be a mount point, or the working folder.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=output if output.exists() else output.parent) as scratch:
        draft, exporter = Path(scratch, "draft"), Exporter(run, int8, Path(scratch))
        exporter.finish(MODEL_KINDS[run.kind].export(run, folder, exporter))
        exporter.graph.save(draft / "onnx" / MODEL_FILE)
        for suffix, encoder in exporter.encoders.items():
            _save_tokenizer(encoder, draft / f"tokenizer{suffix}.json")
        inputs = [value.name for value in exporter.graph.nodes.inputs]
        write_json(draft / "config.json", _config(run, folder))
        write_export_card(draft, run, read_json(folder / "metrics.json"), inputs, list(exporter.encoders), int8)
        output.mkdir(exist_ok=True)
        for entry in sorted(draft.iterdir()):
            entry.rename(output / entry.name)


def _check_kind(ref: str) -> None:
    """Before any weights are downloaded."""
    source = hub.model_source(ref, weights=False)
    if (source.folder / ENSEMBLE_RECORD).exists():
        # Those of a Hub repo would have to be downloaded to be named.
        members = [] if source.repo_id else Ensemble.read(source.folder).members
        paths = (source.folder / member["path"] for member in members if "path" in member)
        fitting = [shlex.quote(str(path)) for path in paths if (path / RUN_RECORD).exists() and _can_export(path)]
        instead = f"Export one of its members ({', '.join(fitting)}), or" if fitting else "To hand it over,"
        raise UserError(f"{ref} is an ensemble, and only a single run can be exported. {instead} {STUDENT_ADVICE}")
    if not _can_export(source.folder):
        kinds = " or ".join(f"a {name}" for name, kind in MODEL_KINDS.items() if kind.can_export)
        raise UserError(f"Only {kinds} can be exported, and {ref} is neither. To hand it over, {STUDENT_ADVICE}")


def _can_export(folder: Path) -> bool:
    return MODEL_KINDS[Run.read(folder).kind].can_export


def _save_tokenizer(encoder: Encoder, path: Path) -> None:
    """With padding and truncation turned on, so that a program need set neither."""
    if not encoder.tokenizer.is_fast:
        raise UserError("This model's tokenizer is Python code, which an export can't hold. Use another backbone.")
    tokenizer = encoder.tokenizer.backend_tokenizer
    tokenizer.enable_truncation(encoder.limit, direction=encoder.tokenizer.truncation_side)
    tokenizer.enable_padding(pad_id=encoder.pad_id, pad_token=tokenizer.id_to_token(encoder.pad_id))
    tokenizer.save(str(path))


def _config(run: Run, folder: Path) -> dict[str, Any]:
    """A transformer keeps its stock configuration, which servers of ONNX models read."""
    task, is_stock = run.task, MODEL_KINDS[run.kind].opens_in_pipeline
    return {
        # The graph takes and gives fp32, whatever the run's weights are stored in.
        **(read_json(folder / "config.json") | {"dtype": "float32"} if is_stock else {}),
        "id2label": dict(enumerate(task.classes)),
        "label2id": {name: number for number, name in enumerate(task.classes)},
        "problem_type": task.problem_type,
        # Training has shifted the logits so that 0.5 decides best. Exclusive classes go to the highest score.
        "thresholds": {} if task.label_type == "exclusive" else dict.fromkeys(task.labels, 0.5),
        "parent_label": task.parent,
        "text_preparation": run.preparation,
        **({"noise_pattern": noise_for_re()} if run.preparation == "clean" else {}),
    }
