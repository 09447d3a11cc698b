import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from random_splits import random_split
from running import read

from polarkit.evaluation.intervals import estimate_splits
from polarkit.reports.terminal import LEGEND, NO_GOLD, comparison_table, score_table
from polarkit.tasks import TASKS

POLAR = TASKS["polar"]


def tables_of(printed):
    """By title, each table's cells by the first of their row."""
    *tables, legend = printed.split("\n\n")
    assert legend == LEGEND
    parsed = {}
    for title, *lines in map(str.splitlines, tables):
        assert len(set(map(len, lines))) == 1
        parsed[title] = {name: cells for name, *cells in (re.split(" {2,}", line) for line in lines)}
    return parsed


def shown(value, interval):
    return "{:.3f} [{:.3f}, {:.3f}]".format(value, *interval)


def test_score_table_has_each_split_and_language_with_intervals_and_marks_missing_gold():
    metrics = estimate_splits(POLAR, {"validation": random_split(POLAR, 30), "test": random_split(POLAR, seed=1)})
    tables = tables_of(score_table(metrics))
    assert list(tables) == ["validation: 30 rows", "test: 90 rows"]
    for rows, parts in zip(tables.values(), metrics.values(), strict=True):
        assert rows["overall"] == [shown(part["score"], part["interval"]) for part in parts.values()]
        assert rows["if gated"] == [shown(part["gated_score"], part["gated_interval"]) for part in parts.values()]
        assert rows["ita"][2] == "-"
        types = parts["polartype"]
        assert rows["spa"][1] == shown(types["by_language"]["spa"], types["interval_by_language"]["spa"])


def test_score_table_shows_the_soft_track():
    task = TASKS["stereotype"]
    metrics = estimate_splits(task, {"test": random_split(task)})
    rows, soft = tables_of(score_table(metrics))["test: 90 rows"], metrics["test"]["stereotype"]["soft"]
    assert rows["language"] == ["F1", "cross-entropy"] and rows["overall"][1] == shown(soft["score"], soft["interval"])


def test_scores_that_were_stored_without_intervals_are_shown():
    metrics = read(Path(__file__).parent / "format1" / "run", "metrics")
    score = metrics["test"]["polardetect"]["score"]
    assert tables_of(score_table(metrics))["test: 32 rows"]["overall"] == [f"{score:.3f}"]


def test_comparison_keeps_the_columns_in_order_when_a_member_covers_one_part():
    split = random_split(POLAR)
    perfect = replace(split, prob=np.where(np.arange(12) >= 6, split.gold, np.nan))
    table = comparison_table(POLAR, {"test": {"partial": perfect, "whole\x1b[2J": split}})
    assert [cell[:5] for cell in tables_of(table)["test: 90 rows"]["partial"]] == ["-", "-", "1.000"]
    assert "\x1b" not in table


def test_without_gold_the_tables_say_so():
    split = random_split(POLAR)
    assert (
        score_table({}) == comparison_table(POLAR, {"test": {"a": replace(split, gold=split.gold * np.nan)}}) == NO_GOLD
    )
