"""What a run holds besides its weights: probabilities, scores, card, report and run.json."""

import sys
from collections.abc import Sequence

import polarkit
from polarkit.folders import content_hash, write_json
from polarkit.metrics import score_split, score_splits
from polarkit.probabilities import SPLITS, read_probabilities, write_probabilities
from polarkit.reports.cards import write_run_card
from polarkit.reports.mistakes import write_mistakes
from polarkit.reports.page import write_report
from polarkit.runs import Run
from polarkit.training.jobs import Result, merge
from polarkit.training.study import Study
from polarkit.training.workspace import ERRORS_PAGE, Workspace

LIBRARIES = ("numpy", "scipy", "sklearn", "torch", "transformers", "tokenizers", "accelerate", "peft")


def write_records(study: Study, results: Sequence[Result], workspace: Workspace) -> None:
    corpus, task, draft, args = study.corpus, study.task, workspace.draft, study.args
    versions = {name: str(sys.modules[name].__version__) for name in LIBRARIES if name in sys.modules}
    run = Run(
        kind=study.kind,
        task=task,
        preparation=args.text_preparation,
        languages=sorted(set(corpus.train.langs)),
        flags={**study.flags(), "precision": args.precision},
        base_model=study.backbone.hub_id if study.kind in ("transformer", "probe") else None,
        data={
            "fingerprint": study.fingerprint,
            "rows": {name: len(getattr(corpus, name)) for name in SPLITS},
            "credit": corpus.credit,
        },
        weights_hash=content_hash(draft, draft.rglob("*.safetensors")),
        versions={"polarkit": polarkit.__version__, **versions},
        folds=args.folds or 1,
    )
    splits = merge(corpus, study.jobs, results)
    metrics = score_splits(task, splits)
    root_metrics = score_splits(task, merge(corpus, study.jobs[:1], results[:1])) if args.folds else None
    write_probabilities(draft / "probabilities", splits)
    write_json(draft / "metrics.json", metrics)
    if results[0].history:
        write_json(
            draft / "history.json", {job.name: own.history for job, own in zip(study.jobs, results, strict=True)}
        )
    write_run_card(draft, run, metrics, root_metrics)
    write_report(draft / "report.html", task, f"Run: {workspace.path.resolve().name}", splits)
    workspace.seal(run.to_json())


def write_errors_page(study: Study, workspace: Workspace) -> None:
    """It holds text, so it is written after the record, whose list of files is all that a push uploads."""
    splits = read_probabilities(workspace.path / "probabilities")
    name = "test" if "test" in splits and score_split(study.task, splits["test"]) else "validation"
    write_mistakes(workspace.path / ERRORS_PAGE, study.task, splits[name], getattr(study.corpus, name))
