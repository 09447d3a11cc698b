"""What a run holds besides its weights: probabilities, scores, card, pages and run.json."""

import sys
from collections.abc import Sequence

import numpy as np

import polarkit
from polarkit.data.posts import Posts
from polarkit.data.probabilities import SPLITS, Probabilities, joined, with_pooled, write_probabilities
from polarkit.ensembling.calibration import Calibration
from polarkit.ensembling.rates import calibrated, fit_to_rates
from polarkit.evaluation.intervals import estimate_splits
from polarkit.evaluation.metrics import mean_of_known
from polarkit.models.runs import Run
from polarkit.reports.cards import write_run_card
from polarkit.reports.mistakes import write_errors
from polarkit.reports.page import write_report
from polarkit.storage.files import write_json
from polarkit.storage.records import terms_of, weights_hash
from polarkit.training.folds import CROSS_FITTED, FoldResult, average_folds
from polarkit.training.plan import TrainingPlan
from polarkit.training.workspace import Workspace

LIBRARIES = ("numpy", "scipy", "sklearn", "torch", "transformers", "tokenizers", "accelerate", "peft")


def write_records(
    plan: TrainingPlan, results: Sequence[FoldResult], precision: str | None, workspace: Workspace
) -> None:
    corpus, task, draft, config = plan.corpus, plan.task, workspace.draft, plan.config
    versions = {name: str(sys.modules[name].__version__) for name in LIBRARIES if name in sys.modules}
    plan.identifier.save(draft)
    scores = average_folds(corpus, plan.folds, results)
    calibration = _calibration(plan, scores, results)
    splits = {name: calibrated(task, calibration, split) for name, split in scores.items()}
    run = Run(
        kind=plan.kind.name,
        task=task,
        preparation=config.text_preparation,
        languages=sorted(set(corpus.train.langs)),
        flags={**plan.flags(), "precision": precision},
        base_model=plan.base_model,
        data={
            "fingerprint": plan.fingerprint,
            "rows": {name: len(getattr(corpus, name)) for name in SPLITS},
            "rates": np.nan_to_num(mean_of_known(corpus.train.gold, axis=0)).astype(float).round(6).tolist(),
            "credit": config.data_credit or corpus.credit,
            "license": config.license or terms_of({"credit": corpus.credit}).license,
            "cross_validated": bool(plan.folds[0].inner),
        },
        weights_hash=weights_hash(draft),
        versions={"polarkit": polarkit.__version__, **versions},
        folds=config.folds or 1,
        calibration=calibration,
    )
    judged = with_pooled(splits) if plan.folds[0].inner else splits
    metrics = estimate_splits(task, judged)
    root_metrics = estimate_splits(task, average_folds(corpus, plan.folds[:1], results[:1])) if config.folds else None
    write_probabilities(draft / "probabilities", splits)
    write_json(draft / "metrics.json", metrics)
    if results[0].history:
        write_json(
            draft / "history.json", {fold.name: own.history for fold, own in zip(plan.folds, results, strict=True)}
        )
    write_run_card(draft, run, metrics, root_metrics)
    write_report(draft / "report.html", task, f"Run: {workspace.path.resolve().name}", judged, metrics)
    write_errors(draft, task, corpus.labelled, splits, config.group_column)
    workspace.seal(run.to_json())


def _calibration(plan: TrainingPlan, scores: dict[str, Probabilities], results: Sequence[FoldResult]) -> Calibration:
    """Test rows play no part, and nor do extra rows, which are no random sample."""
    corpus = plan.corpus

    def with_targets(posts: Posts, prob: np.ndarray) -> Probabilities:
        return Probabilities(plan.task.labels, posts.ids, posts.langs, prob, plan.labels(posts))

    held_out = {name: scores[name].prob for name in ("train", "validation") if name in scores}
    if CROSS_FITTED in results[0].prob:
        held_out["train"] = results[0].prob[CROSS_FITTED][: len(corpus.train)]
    return fit_to_rates(
        plan.task,
        joined([with_targets(getattr(corpus, name), prob) for name, prob in held_out.items()]),
        joined([with_targets(posts, posts.gold) for posts in (corpus.train, corpus.validation)]),
        [result.tilt for result in results if result.tilt],
    )
