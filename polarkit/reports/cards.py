"""The README.md of a run, an ensemble or a probability dataset. The prose is in `templates/*_card.md`."""

import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import DatasetCardData, EvalResult, ModelCardData

from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.data.preparation import NOISE
from polarkit.data.probabilities import POOLED, SPLITS
from polarkit.evaluation.metrics import Scores, metric_name
from polarkit.models.neural.older_transformers import oldest_version
from polarkit.models.runs import Run
from polarkit.registry import ENSEMBLE_METHODS, MODEL_KINDS
from polarkit.reports.rendering import render
from polarkit.reports.terminal import language_figure, overall_figure
from polarkit.storage.files import read_json
from polarkit.storage.records import Terms, terms_of
from polarkit.tasks import Task

# A card is shared, so it can't name its folder. A push puts the repo's id in this line.
MODEL_LINE = 'model = "."  # this folder'
# The usual ones among the Hub's ids. It refuses a card with an id that it does not know, so any other is "other".
HUB_LICENCES = {
    *("apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "gpl-3.0", "agpl-3.0", "lgpl-3.0", "mpl-2.0", "openrail"),
    *("cc0-1.0", "cc-by-3.0", "cc-by-4.0", "cc-by-sa-3.0", "cc-by-sa-4.0", "cc-by-nd-4.0", "odc-by", "odbl"),
    *("cc-by-nc-3.0", "cc-by-nc-4.0", "cc-by-nc-sa-3.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0", "unlicense"),
}
# The content of metrics.json.
Metrics = dict[str, Scores]


def write_run_card(draft: Path, run: Run, metrics: Metrics, root_metrics: Metrics | None = None) -> None:
    """`root_metrics` are the first fold's own, where there are folds."""
    kind, terms = MODEL_KINDS[run.kind], terms_of(run.data)
    # The Hub shows these scores beside the model that its own widget and snippets load.
    shown = (root_metrics if kind.opens_in_pipeline else None) or metrics
    header = _header(run.task, run.languages, terms, shown, run.base_model)
    header.library_name = "transformers" if kind.opens_in_pipeline else "polarkit"
    values = {"run": run, "kind": kind, "root_metrics": root_metrics, "noise": NOISE}
    if kind.opens_in_pipeline:
        values |= {"oldest": oldest_version(draft), "dtype": read_json(draft / "config.json")["dtype"]}
    _write(draft, "run_card.md", header, run.task, run.languages, terms, metrics, values)


def write_export_card(
    draft: Path, run: Run, metrics: Metrics, inputs: Sequence[str], tokenizers: Sequence[str], int8: bool
) -> None:
    """`tokenizers` has the ending of each tokenizer's file and inputs."""
    terms = terms_of(run.data)
    header = _header(run.task, run.languages, terms, metrics, run.base_model)
    header.library_name = "onnx"
    values = {"run": run, "kind": MODEL_KINDS[run.kind], "inputs": inputs, "tokenizers": tokenizers, "int8": int8}
    _write(draft, "export_card.md", header, run.task, run.languages, terms, metrics, values)


def write_ensemble_card(draft: Path, task: Task, record: dict[str, Any], metrics: Metrics) -> None:
    languages, terms = _languages(_columns(task, metrics)), terms_of(record)
    header = _header(task, languages, terms, metrics)
    header.library_name = "polarkit"
    used = [member for member, *own in zip(record["members"], *record["weights"].values(), strict=True) if any(own)]
    can_predict = not any(member.get("probabilities_only") for member in used)
    values = {"record": record, "can_predict": can_predict, "known_methods": ENSEMBLE_METHODS}
    _write(draft, "ensemble_card.md", header, task, languages, terms, metrics, values)


def card_for_hub(card: str, repo_id: str) -> str:
    return card.replace(f"\n{MODEL_LINE}\n", f"\nmodel = {json.dumps(repo_id)}\n")


def dataset_card(model_id: str, dataset_id: str, record: dict[str, Any], splits: Sequence[str]) -> str:
    task, terms = Task.from_json(record["task_definition"]), terms_of(record)
    ids = {"model_id": model_id, "dataset_id": dataset_id}
    return render("dataset_card.md", header=_dataset_header(terms, splits).to_yaml(), task=task, terms=terms, **ids)


def planned_cards(task: Task, languages: Sequence[str], terms: Terms, base_model: str | None) -> tuple[str, str]:
    """The metadata of the model's and the dataset's cards, as far as it is known before training."""
    metrics = {"validation": {subtask.name: {"score": 0.5} for subtask in task.subtasks}}
    model, dataset = _header(task, languages, terms, metrics, base_model), _dataset_header(terms, SPLITS)
    return f"---\n{model.to_yaml()}\n---\n", f"---\n{dataset.to_yaml()}\n---\n"


def _write(
    draft: Path,
    template: str,
    header: ModelCardData,
    task: Task,
    languages: Sequence[str],
    terms: Terms,
    metrics: Metrics,
    values: dict[str, Any],
) -> None:
    card = render(
        template,
        header=header.to_yaml(),
        title=header.model_name,
        task=task,
        languages=[lang for lang in languages if lang != UNKNOWN_LANGUAGE],
        terms=terms,
        metrics=metrics,
        metric=metric_name(task),
        model_line=MODEL_LINE,
        score_table=lambda own: _score_table(task, own),
        **values,
    )
    (draft / "README.md").write_text(card, encoding="utf-8")


def _header(
    task: Task, languages: Sequence[str], terms: Terms, metrics: Metrics, base_model: str | None = None
) -> ModelCardData:
    results = [
        EvalResult(
            task_type="text-classification",
            dataset_type=task.shared_task or "custom",
            dataset_name=task.rules.title,
            dataset_config=subtask.name,
            dataset_split=split,
            metric_type="icm" if subtask.metric == "icm" else "f1",
            metric_name=metric_name(subtask),
            metric_value=round(scores["score"], 4),
        )
        for (subtask, split), scores in _columns(task, metrics).items()
        if math.isfinite(scores["score"])
    ]
    # The Hub refuses a card with a language that is not an ISO 639 code, such as jp. The text still names it.
    codes = [lang for lang in languages if lang != UNKNOWN_LANGUAGE and lang in _iso_codes()]
    return ModelCardData(
        model_name=f"Text classifier: {task.name}" if task.shared_task else "Text classifier",
        pipeline_tag="text-classification",
        language=codes or None,
        license=_hub_licence(terms),
        tags=["polarkit", *([task.name] if task.shared_task else [])],
        eval_results=results or None,
        base_model=base_model and base_model.partition("@")[0],
    )


def _dataset_header(terms: Terms, splits: Sequence[str]) -> DatasetCardData:
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    return DatasetCardData(
        license=_hub_licence(terms),
        tags=["polarkit"],
        task_categories=["text-classification"],
        configs=[{"config_name": "default", "data_files": files}],
    )


@functools.cache
def _iso_codes() -> set[str]:
    """Those of ISO 639-1 and 639-3. A valid language tag may also be retired, private or a family's."""
    from langcodes import Language
    from langcodes.registry_parser import parse_registry

    codes = {
        entry["Subtag"]
        for entry in parse_registry()
        if entry["Type"] == "language"
        and "Deprecated" not in entry
        and entry.get("Scope") not in ("collection", "private-use")
    }
    # The registry has only the shorter of a language's two codes.
    return codes | {Language.get(code, normalize=False).to_alpha3() for code in codes if len(code) == 2}


def _hub_licence(terms: Terms) -> str | None:
    if not terms.license:
        return None
    name = "-".join(terms.license.lower().split())
    return name if name in HUB_LICENCES else "other"


def _columns(task: Task, metrics: Metrics) -> dict[tuple[Task, str], dict[str, Any]]:
    """The scores of each subtask on validation and test, where it has any."""
    return {
        (subtask, split): metrics[split][subtask.name]
        for subtask in task.subtasks
        for split in (POOLED if POOLED in metrics else "validation", "test")
        if subtask.name in metrics.get(split, {})
    }


def _languages(columns: dict[tuple[Task, str], dict[str, Any]]) -> list[str]:
    return sorted({lang for scores in columns.values() for lang in scores["by_language"]})


def _score_table(task: Task, metrics: Metrics) -> dict[str, Any]:
    columns = _columns(task, metrics)
    languages = _languages(columns)
    by_language = {lang: [language_figure(scores, lang) for scores in columns.values()] for lang in languages}
    return {
        "head": [f"{subtask.name}, {split}" if task.is_joint else split for subtask, split in columns],
        "overall": [overall_figure(scores) for scores in columns.values()],
        "by_language": by_language if len(languages) > 1 else {},
    }
