"""A study's results in a few lines of text."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from polarkit.data.tables import aligned, listing
from polarkit.study.answers import Answers
from polarkit.study.findings import COLUMNS, LabelFinding

# A longer table is shown without its groups.
MOST_LINES = 40


def percent(share: float) -> str:
    """With two decimals where one would round a rare label away."""
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.1%}"


def terminal_table(table: pa.Table) -> str:
    by = table.column_names[: -len(COLUMNS)]
    lines = [["", "posts", "labelled", "share", "95% interval"]]
    for row in table.to_pylist():
        group = [row[name][:30] for name in by if row[name] is not None]
        if not group or len(table) <= MOST_LINES:
            name = f"{row['label']}: {', '.join(group) or 'all posts'}"
            interval = f"{percent(row['low'])} to {percent(row['high'])}" if row["labelled"] else "unchecked"
            lines.append([name, f"{row['posts']:,}", f"{row['labelled']:,}", percent(row["share"]), interval])
    return aligned(lines)


def caveats(answers: Answers, findings: Sequence[LabelFinding]) -> Iterator[str]:
    """What a reader must know before quoting these shares."""
    checked = [own for own in findings if own.overall.labelled[0]]
    if unchecked := [own.label for own in findings if not own.overall.labelled[0]]:
        yield (
            f"No post has been labelled for {listing(unchecked)}. Those shares are the model's mean probabilities, "
            "unchecked, and can be far off on posts unlike its training data. Label a sample from sample.py."
        )
    if not checked:
        return
    yield from answers.notes
    if answers.is_partial:
        yield (
            "The sample's chances do not add up to these posts. That is harmless if rows that nobody reached were "
            "deleted. But if it was drawn from another table, or lacks some sources or dates, the shares are wrong."
        )
    if not answers.has_chances:
        yield "The sample has no chance column, so it is taken to be a plain random sample of all these posts."
    if (fewest := min(own.overall.labelled[0] for own in checked)) < len(answers.rows):
        yield (
            f"Up to {len(answers.rows) - fewest:,} of the {len(answers.rows):,} sampled posts have a blank answer. "
            "The intervals assume that skipping a post had nothing to do with its answer."
        )
    if empty := max(np.count_nonzero(own.by_group.labelled == 0) for own in checked):
        yield (
            f"{empty:,} of the {len(checked[0].by_group.labelled):,} groups have no labelled post. "
            "Their shares are the model's mean probabilities, unchecked."
        )
    if gap := max(own.passed_over for own in checked):
        yield (
            f"The groups without labels hold {percent(gap)} of the posts, too many to have been missed by chance. "
            "The interval for all posts therefore allows them any share. Label some of their posts to narrow it."
        )
