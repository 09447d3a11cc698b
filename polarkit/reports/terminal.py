"""Scores as plain-text tables, each with its interval."""

from typing import Any

from polarkit.data.probabilities import Probabilities
from polarkit.data.tables import aligned
from polarkit.evaluation.intervals import estimate_split, figure
from polarkit.evaluation.metrics import Scores
from polarkit.tasks import TASKS, Task

NO_GOLD = "No rows have gold labels, so there are no scores."
LEGEND = "Brackets hold 95% intervals, which cover the choice of rows and not of the training seed."


def overall_figure(score: dict[str, Any], decimals: int = 3) -> str:
    return figure(score.get("score"), score.get("interval"), decimals)


def language_figure(score: dict[str, Any], lang: str, decimals: int = 3) -> str:
    return figure(score["by_language"].get(lang), score.get("interval_by_language", {}).get(lang), decimals)


def score_table(metrics: dict[str, Scores], decimals: int = 3) -> str:
    """For each split of a metrics.json, a row for each language and a column for each subtask."""
    tables = []
    for split, subtasks in metrics.items():
        columns = _columns(subtasks)
        scores = list(columns.values())
        langs = sorted({lang for score in scores for lang in score["by_language"]})
        rows = [[lang, *(language_figure(score, lang, decimals) for score in scores)] for lang in langs]
        rows.append(["overall", *(overall_figure(score, decimals) for score in scores)])
        if any("gated_score" in score for score in scores):
            rows.append(
                ["if gated", *(figure(s.get("gated_score"), s.get("gated_interval"), decimals) for s in scores)]
            )
        if scores:
            tables.append(f"{_title(split, scores)}\n{aligned([*_header('language', list(columns)), *rows])}")
    return "\n\n".join([*tables, LEGEND]) if tables else NO_GOLD


def comparison_table(task: Task, splits: dict[str, dict[str, Probabilities]]) -> str:
    """For each split, a row for each member or method. They are given as {split's title: {name: rows}}."""
    tables = []
    for split, candidates in splits.items():
        scored = {name: _columns(estimate_split(task, own, gated=False)) for name, own in candidates.items()}
        # The fullest row sets the order, so that a member that covers one subtask does not.
        fullest_first = sorted(scored.values(), key=len, reverse=True)
        if keys := list(dict.fromkeys(key for columns in fullest_first for key in columns)):
            rows = [[name, *(overall_figure(own.get(key, {})) for key in keys)] for name, own in scored.items()]
            title = _title(split, list(fullest_first[0].values()))
            tables.append(f"{title}\n{aligned([*_header('', keys), *rows])}")
    return "\n\n".join([*tables, LEGEND]) if tables else NO_GOLD


def _columns(subtasks: Scores) -> dict[tuple[str, str], dict[str, Any]]:
    return {
        (subtask, track["metric"]): track
        for subtask, score in subtasks.items()
        for track in (score, score.get("soft"))
        if track
    }


def _title(split: str, scores: list[dict[str, Any]]) -> str:
    return f"{split}: {max(score['rows'] for score in scores):,} rows"


def _header(corner: str, keys: list[tuple[str, str]]) -> list[list[str]]:
    subtasks, metrics = zip(*keys, strict=True)
    lines = [["", *map(_short_name, subtasks)]] if len(set(subtasks)) > 1 else []
    return [*lines, [corner, *metrics]]


def _short_name(subtask: str) -> str:
    """Without the shared task's name, with which all the columns would begin."""
    return subtask.removeprefix(TASKS[subtask].rules.name) if subtask in TASKS else subtask
