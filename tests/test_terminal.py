from dataclasses import replace

import numpy as np
from random_splits import random_split

from polarkit.metrics import score_splits
from polarkit.reports.terminal import NO_GOLD, comparison_table, score_table
from polarkit.tasks import TASKS

POLAR = TASKS["polar"]


def rows_of(table):
    assert len({len(line) for line in table.splitlines()}) == 1
    return {line.split()[0]: line.split()[1:] for line in table.splitlines()}


def test_score_table_has_each_language_and_marks_missing_gold():
    metrics = score_splits(POLAR, {"validation": random_split(POLAR), "test": random_split(POLAR, seed=1)})
    rows = rows_of(score_table(metrics))
    assert rows["overall"] == [f"{part['score']:.4f}" for split in metrics.values() for part in split.values()]
    assert rows["ita"][2::3] == ["-", "-"]
    assert rows["spa"][4] == f"{metrics['test']['polartype']['by_language']['spa']:.4f}"


def test_score_table_shows_the_soft_track():
    task = TASKS["stereotype"]
    assert rows_of(score_table(score_splits(task, {"test": random_split(task)})))["language"] == ["F1", "cross-entropy"]


def test_comparison_keeps_the_columns_in_order_when_a_member_covers_one_part():
    split = random_split(POLAR)
    perfect = replace(split, prob=np.where(np.arange(12) >= 6, split.gold, np.nan))
    table = comparison_table(POLAR, {"partial": {"test": perfect}, "whole\x1b[2J": {"test": split}})
    assert rows_of(table)["partial"] == ["-", "-", "1.0000"]
    assert "\x1b" not in table


def test_without_gold_the_tables_say_so():
    split = random_split(POLAR)
    assert (
        score_table({}) == comparison_table(POLAR, {"a": {"test": replace(split, gold=split.gold * np.nan)}}) == NO_GOLD
    )
