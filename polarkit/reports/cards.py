"""The README.md of a run, an ensemble or a probability dataset, in the Hub's card format."""

import html
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.data.preparation import NOISE
from polarkit.metrics import is_pooled, metric_name
from polarkit.records import Terms, terms_of
from polarkit.reports.terminal import language_figure, overall_figure
from polarkit.runs import Run
from polarkit.tasks import Task

# A card is shared, so it can't name its folder. A push puts the repo's id in this line.
MODEL_LINE = 'model = "."  # this folder'
KINDS = {
    "transformer": "A fine-tuned transformer",
    "probe": "Logistic regression over a frozen transformer",
    "tfidf": "Logistic regression over hashed character TF-IDF",
    "svm": "An SVM over hashed TF-IDF",
    "forest": "A random forest over hashed TF-IDF",
    "lstm": "An LSTM over word vectors",
}
# The usual ones among the Hub's ids. It refuses a card with an id that it does not know, so any other is "other".
HUB_LICENCES = {
    *("apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "gpl-3.0", "agpl-3.0", "lgpl-3.0", "mpl-2.0", "openrail"),
    *("cc0-1.0", "cc-by-3.0", "cc-by-4.0", "cc-by-sa-3.0", "cc-by-sa-4.0", "cc-by-nd-4.0", "odc-by", "odbl"),
    *("cc-by-nc-3.0", "cc-by-nc-4.0", "cc-by-nc-sa-3.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0", "unlicense"),
}
TEXTS = 'texts = ["The first post to score.", "La segunda publicación."]'
PREPARING = {
    "raw": [TEXTS],
    "clean": [
        TEXTS,
        "# The model was trained on text without links or emoji.",
        f'noise = r"{NOISE}"',
        'texts = [" ".join(regex.sub(noise, " ", text).split()) for text in texts]',
    ],
    "context": [
        "# The model was trained on each text between what came before it and the start of its thread.",
        'posts = [("The previous comment.", "The post to score.", "The first comment."), ("", "One alone.", "")]',
        'texts = [" ".join(filter(None, post)) for post in posts]',
    ],
}
ALSO_LEARNT_FROM = {
    "refit": "It also trained on the validation rows. Their scores come from models that had not seen them.",
    "teacher": "It also learnt from a teacher model, whose own data and licence count too.",
    "extra_train": "It also trained on extra rows, such as translations, which are not counted here.",
}
PREPARED = {"raw": "as written", "clean": "without links or emoji", "context": "with its conversation"}


def write_run_card(draft: Path, run: Run, metrics: dict[str, Any], root_metrics: dict[str, Any] | None = None) -> None:
    stock, terms = run.kind == "transformer", terms_of(run.data)
    header = {
        "library_name": "transformers" if stock else "polarkit",
        **_header(run.task, run.languages, terms),
        "base_model": run.base_model and run.base_model.partition("@")[0],
    }
    backbone = f" ({plain(run.base_model)})" if run.base_model else ""
    sections = [
        f"# {_title(run.task)}",
        f"{KINDS[run.kind]}{backbone}, trained with polarkit. {_labels(run.task)}",
        "## Use",
        *(_pipeline_snippet(run) if stock else ["`pipeline()` can't load this kind of model.", _polarkit_snippet()]),
        "## Scores",
    ]
    if root_metrics:
        sections += ["The model that `pipeline()` loads:" if stock else "The first fold alone:"]
        sections += _scores(run.task, root_metrics)
    if run.folds > 1:
        sections += [f"The mean of all {run.folds} folds, which is what polarkit predicts:"]
    rows = ", ".join(f"{count:,} {split}" for split, count in run.data["rows"].items() if count)
    sections += [
        *_scores(run.task, metrics),
        "Validation rows guided training, so only a test score is an unbiased estimate.",
        "## Data and licence",
        _credit(terms, run.task),
        *(sentence for flag, sentence in ALSO_LEARNT_FROM.items() if run.flags.get(flag)),
        f"Rows: {rows}. Text is given {PREPARED[run.preparation]}. `run.json` has every setting.",
        "## Limits",
        _limits(run.task, run.languages, all_labels=bool(run.flags.get("trust_all_labels"))),
    ]
    (draft / "README.md").write_text(_card(header, sections), encoding="utf-8")


def write_ensemble_card(draft: Path, task: Task, record: dict[str, Any], metrics: dict[str, Any]) -> None:
    scored = (metrics.get(split, {}).get(part.name, {}) for split in metrics for part in task.parts)
    languages = sorted({lang for scores in scored for lang in scores.get("by_language", {})})
    methods, weights = record["methods"], record["weights"]
    rows, lacks_a_model = [], False
    for number, member in enumerate(record["members"]):
        own = {name: weights[name][number] for name in methods}
        rows.append([plain(member["name"]), *(_say(methods[name], weight) for name, weight in own.items())])
        lacks_a_model |= any(own.values()) and member.get("probabilities_only", False)
    use = ["`pipeline()` can't load an ensemble. polarkit loads its members and its thresholds:", _polarkit_snippet()]
    if lacks_a_model:
        use = ["It can't score new text, since it has a member without a model. It can join other ensembles."]
    sections = [
        f"# {_title(task)}",
        f"An ensemble made with polarkit. {_labels(task)}",
        _table(["Member", *(f"{name}: {method}" for name, method in methods.items())], rows),
        "## Use",
        *use,
        "## Scores",
        *_scores(task, metrics),
        "Rows that the ensemble was fitted on are scored by cross-fitting. `report.html` compares members and methods.",
        "## Data and licence",
        _credit(terms_of(record), task),
        "## Limits",
        _limits(task, languages),
    ]
    header = {"library_name": "polarkit", **_header(task, languages, terms_of(record))}
    (draft / "README.md").write_text(_card(header, sections), encoding="utf-8")


def card_for_hub(card: str, repo_id: str) -> str:
    return card.replace(f"\n{MODEL_LINE}\n", f"\nmodel = {json.dumps(repo_id)}\n")


def dataset_card(model_id: str, dataset_id: str, record: dict[str, Any], splits: Sequence[str]) -> str:
    terms = terms_of(record)
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    header = {
        "license": _hub_licence(terms),
        "tags": ["polarkit"],
        "task_categories": ["text-classification"],
        "configs": [{"config_name": "default", "data_files": files}],
    }
    columns = [
        ["`id`, `lang`", "The row's id and language"],
        ["`prob_<label>`", "The model's probability"],
        ["`gold_<label>`", "The true label, or null where it is unknown"],
        ["`soft_<label>`", "The annotators' mean vote, where there are votes"],
        ["`pred_<label>`", "An ensemble's 0/1 decision"],
    ]
    sections = [
        f"# Probabilities of {plain(model_id)}",
        "What the model said about rows that it never trained on. It holds no text. "
        f"Combine it with others through `polarkit-ensemble {model_id} ...`, or read it:",
        _code(["from datasets import load_dataset", "", f"print(load_dataset({json.dumps(dataset_id)}))"]),
        _table(["Column", "Holds"], columns),
        "## Data and licence",
        _credit(terms, Task.from_json(record["task_definition"])),
    ]
    return _card(header, sections)


def plain(text: str) -> str:
    """Users' text as Markdown that shows it as it is. An underscore within a word means nothing, and is left."""
    text = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[\\`*\[\]|~$#{}]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _card(header: dict[str, Any], sections: Iterable[str]) -> str:
    # JSON is also YAML, and leaves no doubt about a language called "no".
    fields = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items() if value)
    return f"---\n{fields}---\n\n" + "\n\n".join(filter(None, sections)) + "\n"


def _header(task: Task, languages: Sequence[str], terms: Terms) -> dict[str, Any]:
    return {
        "pipeline_tag": "text-classification",
        # The Hub refuses a card with a language that is not an ISO 639 code.
        "language": [lang for lang in languages if re.fullmatch("[a-z]{2,3}", lang) and lang != UNKNOWN_LANGUAGE],
        "license": _hub_licence(terms),
        "tags": ["polarkit", *([task.name] if task.campaign else [])],
    }


def _hub_licence(terms: Terms) -> str | None:
    if not terms.license:
        return None
    name = "-".join(terms.license.lower().split())
    return name if name in HUB_LICENCES else "other"


def _credit(terms: Terms, task: Task) -> str:
    licence = f" Licence: {plain(terms.license)}." if terms.license else ""
    if not terms.credit:
        polar = " If it is POLAR's, credit its organisers and annotators and follow CC BY-NC-SA 4.0."
        lacking = "source of the labelled data was" if licence else "source and licence of the labelled data were"
        return f"The {lacking} not recorded.{licence}" + polar * (task.campaign == "polar")
    return f"{plain(terms.credit)}{licence} The terms of any pretrained model that was used also apply."


def _title(task: Task) -> str:
    return f"Text classifier: {task.name}" if task.campaign else "Text classifier"


def _labels(task: Task) -> str:
    lead = {"binary": "It detects", "independent": "Any of these may apply:", "exclusive": "It chooses one of:"}
    return f"{lead[task.kind]} {', '.join(map(plain, task.labels))}."


def _say(method: str, weight: float) -> str:
    """A member's part in a method. Stackers and hard votes have no weight to show."""
    if not weight:
        return "unused"
    return f"weight {weight:.2f}" if method in ("soft", "weighted") else "used"


def _pipeline_snippet(run: Run) -> list[str]:
    lines = [
        *(["import regex"] if run.preparation == "clean" else []),
        "from transformers import pipeline",
        "",
        MODEL_LINE,
        *PREPARING[run.preparation],
        'classify = pipeline("text-classification", model=model)',
        "print(classify(texts, top_k=None, truncation=True))",
    ]
    advice = "Take the likeliest class." if run.task.kind == "exclusive" else "A label applies from a score of 0.5."
    if run.preparation == "context":
        advice += " `pipeline()` cuts a long input at its end, whereas polarkit cuts the context and keeps the text."
    return [_code(lines), advice]


def _polarkit_snippet() -> str:
    return _code(["import polarkit", "", MODEL_LINE, TEXTS, "print(polarkit.load(model).predict(texts))"])


def _code(lines: Sequence[str]) -> str:
    return "\n".join(["```python", *lines, "```"])


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _scores(task: Task, metrics: dict[str, Any]) -> list[str]:
    """A table with a column for each split and part, and a row for each language."""
    columns = {
        f"{part.name}, {split}" if task.subtasks else split: metrics[split][part.name]
        for part in task.parts
        for split in ("validation", "test")
        if part.name in metrics.get(split, {})
    }
    if not columns:
        return ["No labelled rows were scored."]
    languages = sorted({lang for scores in columns.values() for lang in scores["by_language"]})
    rows = [["**All**", *(f"**{overall_figure(scores)}**" for scores in columns.values())]]
    for lang in languages if len(languages) > 1 else []:
        rows.append([plain(lang), *(language_figure(scores, lang) for scores in columns.values())])
    averaged = len(languages) > 1 and not is_pooled(task)
    caption = f"The metric is {metric_name(task)}{', averaged over languages' * averaged}. Brackets hold 95% intervals."
    return [_table(["Language", *columns], rows), caption]


def _limits(task: Task, languages: Sequence[str], all_labels: bool = False) -> str:
    known = ", ".join(plain(lang) for lang in languages if lang != UNKNOWN_LANGUAGE)
    limits = [
        f"Its data is in {known}. Quality in other languages is unmeasured." if known else "",
        "It repeats the judgements and biases of its labels, and does worse on other topics, platforms and periods.",
        "It may take a post that quotes or discusses an attitude for one that holds it.",
        "Use it to study or sort texts. Do not act against a person on its word alone.",
    ]
    cells = ", ".join(f"{lang} {label}" for lang, label in task.unreliable_cells if lang in languages)
    if cells and not all_labels:
        limits.append(
            f"These training labels are all 0 in the source, and were treated as unknown: {cells}. "
            "The gap was confirmed by looking at test labels. The scores still count them."
        )
    return "\n".join(f"- {limit}" for limit in limits if limit)
