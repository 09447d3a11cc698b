"""Scores as plain-text tables."""

from polarkit.data.tables import aligned
from polarkit.metrics import Scores, score_split
from polarkit.probabilities import Probabilities
from polarkit.tasks import Task

NO_GOLD = "No rows have gold labels, so there are no scores."


def score_table(metrics: dict[str, Scores]) -> str:
    """A row for each language, and a column for each split and part of a metrics.json."""
    columns = _columns(metrics)
    if not columns:
        return NO_GOLD
    scores = list(columns.values())
    langs = sorted({lang for score in scores for lang in score["by_language"]})
    rows = [[lang, *(_figure(score["by_language"].get(lang)) for score in scores)] for lang in langs]
    rows.append(["overall", *(_figure(score["score"]) for score in scores)])
    if any("gated_score" in score for score in scores):
        rows.append(["if gated", *(_figure(score.get("gated_score")) for score in scores)])
    return aligned([*_header("language", list(columns)), *rows])


def comparison_table(task: Task, candidates: dict[str, dict[str, Probabilities]]) -> str:
    """A row for each member or method, given as {name: {split: rows}}."""
    scored = {
        name: _columns({split_name: score_split(task, split) for split_name, split in splits.items()})
        for name, splits in candidates.items()
    }
    # The fullest row sets the order, so that a member that covers one part does not.
    keys = list(dict.fromkeys(key for columns in sorted(scored.values(), key=len, reverse=True) for key in columns))
    if not keys:
        return NO_GOLD
    rows = [[name, *(_figure(columns.get(key, {}).get("score")) for key in keys)] for name, columns in scored.items()]
    return aligned([*_header("", keys), *rows])


def _columns(metrics: dict[str, Scores]) -> dict[tuple[str, str, str], dict]:
    return {
        (split, part, track["metric"]): track
        for split, parts in metrics.items()
        for part, score in parts.items()
        for track in (score, score.get("soft"))
        if track
    }


def _header(corner: str, keys: list[tuple[str, str, str]]) -> list[list[str]]:
    splits, parts, metrics = zip(*keys, strict=True)
    lines = [["", *splits]] if any(splits) else []
    if len(set(parts)) > 1:
        lines.append(["", *(part.removeprefix("polar") for part in parts)])
    return [*lines, [corner, *metrics]]


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
