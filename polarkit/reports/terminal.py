"""Scores as plain-text tables, each with its interval."""

from typing import Any

from polarkit.data.probabilities import Probabilities, shown_splits
from polarkit.data.tables import aligned
from polarkit.evaluation.group_rates import GroupLine, GroupRates
from polarkit.evaluation.intervals import estimate_split, figure
from polarkit.evaluation.metrics import Scores
from polarkit.tasks import TASKS, Task

NO_GOLD = "No rows have gold labels, so there are no scores."
LEGEND = "Brackets hold 95% intervals, which cover the choice of rows and not of the training seed."
GROUP_LEGEND = (
    "The false-positive rate is the share of a group's gold negatives that got the label. "
    "A rate out of no rows is undefined."
)


def overall_figure(score: dict[str, Any], decimals: int = 3) -> str:
    return figure(score.get("score"), score.get("interval"), decimals)


def language_figure(score: dict[str, Any], lang: str, decimals: int = 3) -> str:
    return figure(score["by_language"].get(lang), score.get("interval_by_language", {}).get(lang), decimals)


def score_table(metrics: dict[str, Scores], decimals: int = 3) -> str:
    """For each split of a metrics.json, a row for each language and a column for each subtask."""
    tables = []
    for split in shown_splits(metrics):
        columns = _columns(metrics[split])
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


def group_table(rates: GroupRates) -> str:
    """For each label, a row for each group and one for all rows."""
    tables = []
    for label, lines in rates.by_label.items():
        names = [list(map(_one_line, line.key)) for line in lines if line.key]
        names = [list(map(_one_line, rates.columns)), *names, ["all rows", *[""] * (len(rates.columns) - 1)]]
        widths = [max(map(len, column)) for column in zip(*names, strict=True)]
        figures = [["rows", "positives", "precision", "recall", "false-positive rate"], *map(_group_figures, lines)]
        rows = [["  ".join(map(str.ljust, own, widths)), *rest] for own, rest in zip(names, figures, strict=True)]
        tables.append(f"{_one_line(label)}, by group\n{aligned(rows)}")
    return "\n\n".join([*tables, GROUP_LEGEND])


def _group_figures(line: GroupLine) -> list[str]:
    rates = (figure(rate.value, rate.interval) if rate.total else "undefined" for rate in line.rates.values())
    return [f"{line.rows:,}", f"{line.positives:,}", *rates]


def _one_line(name: str) -> str:
    """Users' text, with control characters spelt out, and short enough that one name can't widen every row."""
    shown = name if name.isprintable() else repr(name)
    return shown if len(shown) <= 60 else f"{shown[:37]}...{shown[-20:]}"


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
