"""shares.html: a study's shares, plotted. It holds no post and no id, so it can be shared."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import polarkit
from polarkit.data.grouping import Groups
from polarkit.errors import UserError
from polarkit.reports.rendering import write_page
from polarkit.study.answers import Answers
from polarkit.study.estimator import Z, wilson
from polarkit.study.findings import LabelFinding, find_shares
from polarkit.study.plots import Plot, plot
from polarkit.study.scored import ScoredTable
from polarkit.study.summary import caveats, percent

# Past this many labels, only the commonest are plotted.
PLOTTED_LABELS = 24


def write_shares_page(path: Path, scored: ScoredTable, answers: Answers, findings: list[LabelFinding]) -> None:
    views = list(_views(scored, answers, findings))
    plotted = np.sort(np.argsort([-own.overall.share[0] for own in findings], kind="stable")[:PLOTTED_LABELS])
    counts = [int(own.overall.labelled[0]) for own in findings]
    write_page(
        path,
        "shares.html",
        title="Shares of posts",
        subject=f"{len(scored):,} posts",
        posts=len(scored),
        findings=findings,
        halving=[labels_to_halve(own, len(scored)) for own in findings],
        plots={findings[column].label: [view[column] for view in views] for column in plotted} if views else {},
        notes=list(caveats(answers, findings)),
        answers=answers,
        fewest=min(filter(None, counts), default=0),
        most=max(counts),
        is_grouped=bool(views),
        version=polarkit.__version__,
        percent=percent,
    )


def _views(scored: ScoredTable, answers: Answers, findings: Sequence[LabelFinding]) -> Iterator[list[Plot]]:
    """A plot for each label: by each column alone, where groups have more labels each, and then by all together."""
    columns, groups = scored.grouping.columns, scored.groups
    # A column's own groups would blend the groups that were passed over with the others.
    if len(columns) > 1 and not any(own.passed_over for own in findings):
        for place, column in enumerate(columns):
            values = {value: code for code, value in enumerate(dict.fromkeys(key[place] for key in groups.keys))}
            codes = np.array([values[key[place]] for key in groups.keys])[groups.codes]
            alone = Groups([(value,) for value in values], codes)
            try:
                found = find_shares(scored, answers, alone)
            except UserError:
                # The sample is a random one only within the groups of another column.
                continue
            yield [plot([column.name], [column.period], alone, own.by_group) for own in found]
    if columns:
        yield [plot(scored.grouping.names, [own.period for own in columns], groups, own.by_group) for own in findings]


def labels_to_halve(finding: LabelFinding, posts: int) -> int | None:
    """About how many labels in all would halve the interval for all posts, if the share stayed as it is."""
    share, low, high, labelled, _ = (float(value[0]) for value in finding.overall)
    if not high > low or finding.passed_over:
        return None
    # The interval is as wide as Wilson's on some number of random labels, which grows in step with ours.
    rows = Z**2 * np.geomspace(1e-3, 1e9, 4000)
    lows, highs = wilson(np.array(share), rows)
    now, then = np.interp([low - high, (low - high) / 2], lows - highs, rows)
    # Each further label also leaves fewer posts to guess about.
    needed = 1 / (now / then * (1 / labelled - 1 / posts) + 1 / posts)
    return min(int(float(f"{needed:.2g}")), posts)
