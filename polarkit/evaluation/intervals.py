"""Scores as they are shown and stored: each with a 95% interval, which says how much it owes to the choice of rows.

The intervals of hard scores come from a Bayesian bootstrap, which gives every row a random weight in each round. Half a
row of each outcome is added, as in Jeffreys' interval for a share. Without that, 30 right answers would be 1 to 1.
"""

import functools
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from polarkit.data.posts import language_rows
from polarkit.data.probabilities import Probabilities
from polarkit.evaluation.metrics import (
    Counts,
    Scores,
    class_shares,
    decisions_of,
    mean_of_known,
    score_counts,
    score_split,
    score_subtasks,
    soft_by_row,
)
from polarkit.tasks import Task

ROUNDS = 1000
PRIOR_ROWS = 0.5
# Resampling weighs this many distinct outcomes at a time, so that its memory does not grow with them.
BLOCK = 1024
# What one label came to in one row, as bits.
DECIDED, KNOWN, POSITIVE = 1, 2, 4

Interval = list[float]


class Tally:
    """How often each outcome has occurred in each language. Alike rows are counted together, so a stream fits in it."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.outcomes: dict[str, Counter[bytes]] = defaultdict(Counter)

    def add(self, langs: np.ndarray, gold: np.ndarray, decisions: np.ndarray) -> None:
        known = ~np.isnan(gold)
        if known.any():
            bits = np.zeros(gold.shape, np.uint8)
            for bit, holds in ((DECIDED, decisions), (KNOWN, known), (POSITIVE, gold >= 0.5)):
                bits[holds] |= bit
            rows_as_bytes = bits.view(f"V{len(self.task.labels)}")[:, 0]
            for lang, rows in language_rows(langs).items():
                self.outcomes[lang].update(rows_as_bytes[rows].tolist())

    def scores(self, gated: bool = True) -> Scores:
        """The hard scores of each subtask that has gold, and where the task has a parent, what gating makes of them."""
        tables = {lang: self._table(lang) for lang in sorted(self.outcomes)}
        scores = _estimates(self.task, tables) if tables else {}
        if scores and gated and self.task.parent:
            for bits, _ in tables.values():
                bits ^= (bits & DECIDED) ^ self.task.gate(bits & DECIDED)
            for name, own in _estimates(self.task, tables).items():
                scores[name] |= {"gated_score": own["score"], "gated_interval": own["interval"]}
        return scores

    def _table(self, lang: str) -> tuple[np.ndarray, np.ndarray]:
        outcomes, repeats = zip(*self.outcomes[lang].items(), strict=True)
        return np.frombuffer(bytearray().join(outcomes), np.uint8).reshape(len(outcomes), -1), np.array(repeats)


def estimate_split(task: Task, split: Probabilities, gated: bool = True) -> Scores:
    """`metrics.score_split`, with intervals."""
    scores = score_split(task, split)
    columns = [split.labels.index(label) for label in task.labels]
    tally = Tally(task)
    tally.add(split.langs, split.gold[:, columns], decisions_of(task, split)[:, columns])
    for name, estimate in tally.scores(gated).items():
        if name in scores:
            scores[name] |= estimate
            if "soft" in scores[name] and split.soft is not None:
                votes, shares = (class_shares(task, values[:, columns]) for values in (split.soft, split.prob))
                scores[name]["soft"] |= soft_intervals(task, votes, shares, split.langs)
    return scores


def estimate_splits(task: Task, splits: dict[str, Probabilities]) -> dict[str, Scores]:
    """The content of metrics.json. A split without gold is absent."""
    return {name: scores for name, split in splits.items() if (scores := estimate_split(task, split))}


def soft_intervals(subtask: Task, votes: np.ndarray, shares: np.ndarray, langs: np.ndarray) -> dict[str, Any]:
    """A soft score is a mean over rows, so it has Student's interval, unless there is only one row."""
    from scipy.special import stdtrit

    known = ~np.isnan(votes).any(axis=1)
    votes, shares = votes[known], shares[known]

    def interval(rows: np.ndarray | slice) -> Interval | None:
        values = soft_by_row(subtask, votes[rows], shares[rows])
        if len(values) < 2:
            return None
        margin = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5
        lowest = -np.inf if subtask.metric == "icm" else 0.0
        return [float(max(values.mean() - margin, lowest)), float(values.mean() + margin)]

    by_language = {lang: interval(rows) for lang, rows in language_rows(langs[known]).items()}
    return {"interval": interval(slice(None)), "interval_by_language": by_language}


def share_interval(hits: int, total: int) -> Interval:
    """Jeffreys' interval, for a precision or a recall."""
    from scipy.special import betaincinv

    low, high = betaincinv(hits + PRIOR_ROWS, total - hits + PRIOR_ROWS, [0.025, 0.975])
    return [float(low) if hits else 0.0, float(high) if hits < total else 1.0]


def interval_of_mean(score: dict[str, Any], langs: Sequence[str]) -> Interval | None:
    """For the mean of some of a score's languages. Their errors are independent, and so add up in squares."""
    intervals = [score.get("interval_by_language", {}).get(lang) for lang in langs]
    if not all(intervals):
        return None
    values = np.array([score["by_language"][lang] for lang in langs])
    if len(langs) == len(score["by_language"]) and np.isclose(values.mean(), score["score"]):
        return score["interval"]
    below, above = np.linalg.norm(np.array(intervals) - values[:, None], axis=0) / len(langs)
    return [float(values.mean() - below), float(values.mean() + above)]


def _interval(subtask: Task, value: float, resampled: np.ndarray) -> Interval:
    """It spans the middle 95% of the rounds, and the same moved to the other side of the value.

    Where labels have few rows each, a mean of F1s is biased. The rounds show the size of that bias, but not its sign.
    """
    middle = np.nanquantile(resampled, [0.025, 0.975])
    ends = [*middle.tolist(), *(middle + 2 * (value - np.nanmean(resampled))).tolist()]
    return [min(ends), max(ends)] if subtask.metric == "icm" else [max(min(ends), 0.0), min(max(ends), 1.0)]


def _estimates(task: Task, tables: dict[str, tuple[np.ndarray, np.ndarray]]) -> Scores:
    counted = [_counts(bits, repeats[None].astype(np.float64)) for bits, repeats in tables.values()]
    scores = score_subtasks(task, list(tables), Counts(*np.concatenate(counted, axis=1)))
    for subtask in (subtask for subtask in task.subtasks if subtask.name in scores):
        score = scores[subtask.name]
        own = {lang: _distinct(*tables[lang], task.columns(subtask.labels)) for lang in score["by_language"]}
        resampled = {
            lang: _resampled_scores(subtask, lang, *map(np.ndarray.tobytes, table)) for lang, table in own.items()
        }
        overall = mean_of_known(np.array(list(resampled.values())), axis=0)
        if subtask.rules.pools_languages and len(own) > 1:
            bits, repeats = map(np.concatenate, zip(*own.values(), strict=True))
            overall = _resampled_scores(subtask, "", bits.tobytes(), repeats.tobytes())
        score["rows_by_language"] = {lang: int(repeats.sum()) for lang, (_, repeats) in own.items()}
        score["rows"] = sum(score["rows_by_language"].values())
        score["interval"] = _interval(subtask, score["score"], overall)
        score["interval_by_language"] = {
            lang: _interval(subtask, value, resampled[lang]) for lang, value in score["by_language"].items()
        }
    return scores


def _distinct(bits: np.ndarray, repeats: np.ndarray, columns: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The outcomes of these labels in the rows that have gold for any, in an order that the rows' own can't change."""
    scored = (bits[:, columns] & KNOWN).any(axis=1)
    own = np.ascontiguousarray(bits[scored][:, columns])
    _, firsts, places = np.unique(own.view(f"V{len(columns)}")[:, 0], return_index=True, return_inverse=True)
    return own[firsts], np.bincount(places, repeats[scored])


def _counts(bits: np.ndarray, weights: np.ndarray) -> Counts:
    """Shaped (rounds, labels), from weights shaped (rounds, outcomes)."""
    wanted = (DECIDED | POSITIVE, DECIDED | KNOWN, POSITIVE, KNOWN)
    return Counts(*(weights @ (bits & mask == mask).astype(weights.dtype) for mask in wanted))


@functools.lru_cache(maxsize=2048)
def _resampled_scores(subtask: Task, lang: str, outcomes: bytes, occurrences: bytes) -> np.ndarray:
    """It takes bytes in order to be cached: an ensemble's table, card and report show the same rows many times."""
    bits, repeats = np.frombuffer(outcomes, np.uint8).reshape(-1, len(subtask.labels)), np.frombuffer(occurrences)
    random = np.random.default_rng(zlib.crc32(lang.encode()))
    sums = np.zeros((len(Counts._fields), ROUNDS, bits.shape[1]))
    for start in range(0, len(bits), BLOCK):
        own = repeats[start : start + BLOCK]
        # The sum of n rows' weights is one draw of shape n.
        sums += _counts(bits[start : start + BLOCK], random.standard_gamma(own, (ROUNDS, len(own)), np.float32))
    counts = Counts(*sums)
    scored = counts.predicted + counts.positives > 0 if subtask.label_type == "exclusive" else counts.known > 0
    # Half of a squared normal draw has the shape of half a row, and is the faster to make.
    hit, miss, alarm, rest = random.standard_normal(sums.shape, np.float32) ** 2 * PRIOR_ROWS * scored
    if subtask.label_type == "exclusive":
        # A miss of one class is a false alarm of another.
        classes = np.flatnonzero(scored[0] | (subtask.metric == "icm") | (scored[0].sum() == 1))
        alarm[:, classes] = np.roll(miss[:, classes], 1, axis=1)
    sums += np.stack([hit, hit + alarm, hit + miss, hit + miss + alarm + rest])
    return score_counts(subtask, Counts(*sums))


def figure(value: float | None, interval: Sequence[float] | None, decimals: int = 3) -> str:
    """A score and its interval as text. Runs that were stored without intervals have only the value."""
    if value is None:
        return "-"
    return f"{value:.{decimals}f}" + (f" [{interval[0]:.{decimals}f}, {interval[1]:.{decimals}f}]" if interval else "")
