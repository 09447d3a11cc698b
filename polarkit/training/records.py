"""What a run holds besides its weights: probabilities, scores, card, pages and run.json."""

import sys
from collections.abc import Sequence

import polarkit
from polarkit.folders import write_json
from polarkit.intervals import estimate_splits
from polarkit.outputs import ERRORS_PAGE
from polarkit.probabilities import SPLITS, write_probabilities
from polarkit.records import terms_of, weights_hash
from polarkit.reports.cards import write_run_card
from polarkit.reports.mistakes import write_mistakes
from polarkit.reports.page import write_report
from polarkit.runs import Run
from polarkit.training.jobs import Result, merge
from polarkit.training.study import Study
from polarkit.training.workspace import Workspace

LIBRARIES = ("numpy", "scipy", "sklearn", "torch", "transformers", "tokenizers", "accelerate", "peft")


def write_records(study: Study, results: Sequence[Result], workspace: Workspace) -> None:
    corpus, task, draft, args = study.corpus, study.task, workspace.draft, study.args
    versions = {name: str(sys.modules[name].__version__) for name in LIBRARIES if name in sys.modules}
    study.identifier.save(draft)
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
            "credit": args.data_credit or corpus.credit,
            "license": args.license or terms_of({"credit": corpus.credit}).license,
        },
        weights_hash=weights_hash(draft),
        versions={"polarkit": polarkit.__version__, **versions},
        folds=args.folds or 1,
    )
    splits = merge(corpus, study.jobs, results)
    metrics = estimate_splits(task, splits)
    root_metrics = estimate_splits(task, merge(corpus, study.jobs[:1], results[:1])) if args.folds else None
    write_probabilities(draft / "probabilities", splits)
    write_json(draft / "metrics.json", metrics)
    if results[0].history:
        write_json(
            draft / "history.json", {job.name: own.history for job, own in zip(study.jobs, results, strict=True)}
        )
    write_run_card(draft, run, metrics, root_metrics)
    write_report(draft / "report.html", task, f"Run: {workspace.path.resolve().name}", splits, metrics)
    shown = "test" if "test" in metrics else "validation"
    write_mistakes(draft / ERRORS_PAGE, task, splits[shown], getattr(corpus, shown))
    workspace.seal(run.to_json())
