"""report.html: how a run or an ensemble scores, and where it fails. It holds no text and no id, so it can be shared."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polarkit.data.probabilities import Probabilities, shown_splits
from polarkit.evaluation.group_rates import GroupRates
from polarkit.evaluation.intervals import ROUNDS
from polarkit.evaluation.metrics import Scores, decisions_of
from polarkit.reports.comparisons import beside_published, standings
from polarkit.reports.diagnoses import FEW_POSITIVES, cell_grid, class_confusion, reliability, widest_gaps
from polarkit.reports.rendering import write_page
from polarkit.tasks import Task

# Past this many labels, only the commonest get a plot. The heat map always has all of them.
PLOTTED_LABELS = 36
LISTED_GAPS = 12


def write_report(
    path: Path,
    task: Task,
    title: str,
    result: Mapping[str, Probabilities],
    metrics: Mapping[str, Scores],
    candidates: Mapping[str, Mapping[str, Probabilities]] | None = None,
    notes: Sequence[str] = (),
) -> None:
    """`candidates` are members and methods, {name: {split: rows}}, with the rows and labels of `result`."""
    # The page opens on its first split, which should be the one furthest from training that has gold.
    names = sorted(shown_splits(result), key=lambda name: (name not in metrics, name != "test", name != "validation"))
    splits = []
    for name in names:
        if len(result[name]):
            rivals = {rival: own[name] for rival, own in (candidates or {}).items() if name in own}
            splits.append({"name": name, **_describe(task, result[name], metrics.get(name, {}), rivals)})
    _write(path, task, title, splits, notes=notes, groups=None, graded=False)


def write_graded_report(
    path: Path,
    task: Task,
    title: str,
    split: Probabilities,
    scores: Scores,
    groups: GroupRates | None,
    notes: Sequence[str],
) -> None:
    """The same page for predictions that were handed in. They have decisions, and may have no probabilities."""
    splits = [{"name": "gold", **_describe(task, split, scores, {})}]
    _write(path, task, title, splits, notes=notes, groups=groups, graded=True)


def _write(path: Path, task: Task, title: str, splits: list[dict[str, Any]], **values: Any) -> None:
    settings = {"rounds": ROUNDS, "few": FEW_POSITIVES, "pooled": task.rules.pools_languages}
    write_page(path, "report.html", title=title, task=task, splits=splits, **settings, **values)


def _describe(task: Task, split: Probabilities, scores: Scores, rivals: dict[str, Probabilities]) -> dict[str, Any]:
    *languages, totals = cell_grid(task, split)
    grid = [*languages, totals] if len(languages) > 1 else languages
    overview = {"rows": len(split), "languages": len(languages), "scores": scores, "grid": grid}
    if not scores:
        return overview
    cells = [cell for language in languages for cell in language]
    with_gold = [column for column, cell in enumerate(totals) if cell.known]
    plotted = sorted(sorted(with_gold, key=lambda column: -totals[column].positives)[:PLOTTED_LABELS])
    decisions = decisions_of(task, split)
    return {
        **overview,
        # Its resampling takes time for every row, and is of use only to compare.
        "standings": standings(task, split, rivals) if rivals else {},
        "published": beside_published(task, scores),
        "contradictory_share": (task.gate(decisions) != decisions).any(axis=1).mean(),
        "labels": [totals[column] for column in plotted],
        "unplotted": len(with_gold) - len(plotted),
        "gaps": widest_gaps(cells, LISTED_GAPS) if len(languages) > 1 else [],
        "collapsed": sorted((cell for cell in cells if cell.collapse), key=lambda cell: -cell.positives),
        "classes": class_confusion(task, split)[np.ix_(plotted, plotted)].tolist()
        if task.label_type == "exclusive"
        else None,
        "reliability": [plot for column in plotted if (plot := reliability(split, split.labels[column])).bins],
        "unreliable": [cell for cell in cells if (cell.lang, cell.label) in task.unreliable_cells],
    }
