"""What annotation tools and platforms export, reshaped into plain columns. Each shape is known by its own columns."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from polarkit.data.corrections import unescaped
from polarkit.data.formats import whole_text
from polarkit.data.headers import ID_NAMES, has_text_name
from polarkit.data.nested import structure
from polarkit.data.tables import Table, Votes, as_text
from polarkit.settings.config import ReadOptions

# Where Twitter's two APIs put a post that `text` holds only the beginning of.
WHOLE_TEXTS = (
    *("extended_tweet.full_text", "note_tweet.text"),
    *("retweeted_status.extended_tweet.full_text", "retweeted_status.full_text", "retweeted_status.text"),
)
# A column that is added where each row answers one question about a post. Such rows are joined as annotators' are.
QUESTION = "annotator and question"
Say = Callable[[str], None]


def reshaped(table: Table, labels: Sequence[str], options: ReadOptions, say: Say) -> Table:
    table = unescaped(table)
    header = set(table.header)
    if "data" in header and "text" not in header and (annotations := header & {"annotations", "completions"}):
        table = _label_studio_tasks(table, min(annotations))
    if is_label_studio_table(table):
        table = _label_studio_rows(table, labels)
    if is_doccano(table):
        table = _doccano(table)
    if "answer" in header:
        table = _prodigy(table, labels, say)
    return _with_whole_tweets(table, options.text_column or ("text" if "text" in header else "full_text"))


def _with_whole_tweets(table: Table, asked: str) -> Table:
    # Most tweets lack those paths, so whoever names one means each tweet's whole text.
    column = "text" if asked in WHOLE_TEXTS else asked
    parent, dot, name = column.rpartition(".")
    fields = table.fields_of(parent) if name in ("text", "full_text") else set()
    paths = [f"{parent}{dot}{path}" for path in WHOLE_TEXTS if path.partition(".")[0] in fields]
    if not (paths or asked != column) or not table.find(column):
        return table
    texts, given = list(table.objects(column)), table.cells(column)
    for path in reversed(paths):
        for row, (whole, own) in enumerate(zip(table.objects(path), given, strict=True)):
            if whole and ("retweeted_status" not in path or own.endswith("…")):
                texts[row] = whole
    return table.with_columns({asked: texts})


def is_label_studio_table(table: Table) -> bool:
    """Its CSV and JSON-MIN exports have a row for each annotation."""
    return {"annotator", "annotation_id", "id"} <= set(table.header)


def is_doccano(table: Table) -> bool:
    return {"id", "label", "Comments"} <= set(table.header)


def _label_studio_tasks(table: Table, annotations: str) -> Table:
    """Each field of a task's data becomes a column, and so does each question that the annotators answered."""
    data, tasks = table.objects("data"), table.objects(annotations)
    if not all(isinstance(own, dict) for own in data) or not all(isinstance(own, list | None) for own in tasks):
        return table
    answers = [
        [_answers(own) for own in task or () if isinstance(own, dict) and not own.get("was_cancelled")]
        for task in tasks
    ]
    columns = {key: [own.get(key) for own in data] for key in dict.fromkeys(key for own in data for key in own)}
    # A later piece of the file may hold only tasks that nobody has done yet.
    table.seen.update({("question", name): True for task in answers for own in task for name in own})
    for question in [name for fact, name in table.seen if fact == "question"]:
        # An annotation that was submitted without a choice says that no label applies.
        columns[question] = [Votes(own.get(question, "[]") for own in task) for task in answers]
    return table.with_columns(columns)


def _answers(annotation: dict[str, Any]) -> dict[str, str]:
    """By question, the chosen labels as a JSON list. What marks only a span of the text is no label of the post."""
    answers = {}
    for result in _listed(annotation.get("result")):
        value = result.get("value") if isinstance(result, dict) else None
        if (chosen := _chosen(value)) is not None:
            answers[str(result.get("from_name"))] = chosen
    return answers


def _chosen(value: Any) -> str | None:
    """From such as {"choices": [...]} or {"rating": 3}. A taxonomy gives each choice with its ancestors."""
    if not isinstance(value, dict) or len(value) != 1:
        return None
    listed = _listed(*value.values())
    return as_text([" > ".join(map(str, own)) if isinstance(own, list) else own for own in listed])


def _label_studio_rows(table: Table, labels: Sequence[str]) -> Table:
    """One choice stands bare, even with a comma in its name, and several are JSON."""
    annotated = table.cells("annotation_id")

    def as_list(cell: str, annotation: str) -> str:
        if (value := structure(cell)) is not None:
            return (len(listed := _listed(value)) == 1 and _chosen(*listed)) or cell
        return json.dumps([cell] if cell else []) if annotation else cell

    columns = filter(None, map(table.find, labels))
    return table.with_columns({column: list(map(as_list, table.cells(column), annotated)) for column in columns})


def _doccano(table: Table) -> Table:
    """It exports every post for every annotator, so an empty list is a post that was not labelled."""
    cells = table.objects("label")
    if not all(isinstance(cell, list) for cell in cells):
        return table
    return table.with_columns({"label": [Votes([as_text(cell)]) if cell else None for cell in cells]})


def _prodigy(table: Table, labels: Sequence[str], say: Say) -> Table:
    """A row's label is only a suggestion, until its `answer` accepts it."""
    answers = table.cells("answer")
    columns = [name for name in ("label", "accept") if name in map(table.find, labels)]
    if not columns or not set(answers) <= {"accept", "reject", "ignore"}:
        return table
    if columns == ["label"] and table.has_shown("several questions", "label", lambda: _asks_several_questions(table)):
        asked = table.cells("label")
        flags = [
            {label: own == "accept"} if own != "ignore" else Votes() for label, own in zip(asked, answers, strict=True)
        ]
        questions = map(json.dumps, zip(table.cells("_annotator_id"), asked, strict=True))
        return table.with_columns({"label": flags, QUESTION: list(questions)})
    if set(answers) == {"accept"}:
        return table
    say(
        f"the labels of {table.file} count as unknown where `answer` is not accept. If every row suggests the same "
        "label, pass --labels answer --unknown_values ignore, so that the rejected rows are its negatives."
    )
    accepted = {
        column: [cell if own == "accept" else Votes() for cell, own in zip(table.objects(column), answers, strict=True)]
        for column in columns
    }
    return table.with_columns(accepted)


def _asks_several_questions(table: Table) -> bool:
    """Whether a text is shown once for each label, to be accepted or rejected."""
    texts = table.cells("text")
    return len(set(zip(texts, table.cells("label"), strict=True))) > 1.1 * len(set(texts)) and any(texts)


def with_texts_from_files(table: Table, file: Path, options: ReadOptions, say: Say) -> Table:
    """A table without texts may name, in one column, the .txt files in a folder beside it."""
    if options.text_column or has_text_name(table.header):
        return table
    for folder in sorted(file.parent.glob("[!.]*/")):
        for column in table.header:
            names = table.cells(column)
            # A cell is someone else's text, and must not be able to name a file in another folder.
            if all(path.parent == folder and os.path.isfile(path) for path in _text_files(folder, names)):
                say(f"taking the texts of {file} from the files in {folder} that its column {column!r} names.")
                texts = [whole_text(path, options) for path in _text_files(folder, names)]
                has_ids = options.id_column or any(map(table.find, ID_NAMES))
                return table.with_columns({"text": texts} if has_ids else {"text": texts, "id": names})
    return table


def _text_files(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    return (folder / f"{name.removesuffix('.txt')}.txt" for name in names)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
