import json
import math
from dataclasses import replace

import numpy as np
import pytest
from random_splits import EVERY_KIND, random_split
from sklearn.metrics import f1_score

from polarkit.data.probabilities import read_probabilities
from polarkit.evaluation import metrics
from polarkit.evaluation.icm import icm_soft
from polarkit.evaluation.intervals import estimate_splits
from polarkit.evaluation.metrics import bootstrap_scores, headline, score_split
from polarkit.tasks import TASKS

POLAR = TASKS["polar"]


def reference_f1(part, gold, pred):
    if part.label_type == "exclusive":
        gold, pred = gold.argmax(axis=1), pred.argmax(axis=1)
    return f1_score(gold, pred, average="binary" if part.name == "stereotype" else "macro", zero_division=0)


@pytest.mark.parametrize("name", [name for name in EVERY_KIND if name != "implicitness"])
def test_f1_equals_scikit_learn_down_to_splits_with_one_class(name):
    task = EVERY_KIND[name]
    for seed, rows in enumerate([5, 6, 7, 8, 10, 15, 40, 200]):
        split = random_split(task, rows, seed)
        scores = score_split(task, split)
        for part in task.subtasks:
            gold, pred = (matrix[:, task.columns(part.labels)] for matrix in (split.gold, task.decide(split.prob)))
            masks = {lang: split.langs == lang for lang in set(split.langs[~np.isnan(gold[:, 0])])}
            expected = {lang: reference_f1(part, gold[mask], pred[mask]) for lang, mask in masks.items()}
            overall = reference_f1(part, gold, pred) if name == "stereotype" else np.mean(list(expected.values()))
            assert scores[part.name]["by_language"] == pytest.approx(expected, abs=1e-12)
            assert scores[part.name]["score"] == pytest.approx(overall, abs=1e-12)


def test_an_unknown_cell_is_left_out_of_its_label_only():
    task = EVERY_KIND["custom-independent"]
    split = random_split(task, langs=["eng"])
    split.gold[:40, 0] = np.nan
    pred = split.prob >= 0.5
    expected = (f1_score(split.gold[40:, 0], pred[40:, 0]) + f1_score(split.gold[:, 1], pred[:, 1])) / 2
    assert score_split(task, split)["custom"]["score"] == pytest.approx(expected)


def test_given_decisions_replace_the_threshold():
    split = random_split(POLAR)
    assert headline(score_split(POLAR, replace(split, pred=split.gold == 1))) == 1


def test_parts_and_splits_without_gold_or_probabilities_are_absent():
    split = random_split(POLAR, langs=["ita"])
    detector = replace(split, prob=np.where(np.arange(12) == 0, split.prob, np.nan))
    assert list(score_split(POLAR, split)) == ["polardetect", "polartype"]
    assert list(score_split(POLAR, detector)) == ["polardetect"]
    splits = {"train": split.take(slice(0)), "validation": split, "test": replace(split, gold=split.gold * np.nan)}
    assert list(json.loads(json.dumps(estimate_splits(POLAR, splits), allow_nan=False))) == ["validation"]


def test_the_score_is_ungated_and_the_gated_one_stands_beside_it():
    split = random_split(POLAR, langs=["eng"])
    pred = split.prob >= 0.5
    scores = estimate_splits(POLAR, {"test": split})["test"]["polartype"]
    for key, decisions in (("score", pred), ("gated_score", pred & pred[:, :1])):
        assert scores[key] == pytest.approx(f1_score(split.gold[:, 1:6], decisions[:, 1:6], average="macro"))


def test_icm_soft_is_finite_where_a_class_never_occurs():
    gold = np.array([[0, 1, 0], [0, 0, 1], [0, 0, 1], [0, 0, 1.0]])
    # Any weight on the unseen class carries log2(rows) bits, in the prediction (times 2) and the union (times -3).
    pred = gold + np.array([[0, 0, 0], [0.2, 0, 0], [0, 0, 0], [0, 0, 0]])
    assert icm_soft(gold, pred).mean() == pytest.approx(icm_soft(gold, gold).mean() - math.log2(4) / 4)


@pytest.mark.parametrize("name", ["polar", "implicitness", "custom-exclusive"])
def test_bootstrap_has_the_mean_and_spread_of_plain_resampling(name, monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLED_ROWS", 37)
    task = EVERY_KIND[name]
    split = random_split(task, 240)
    rng = np.random.default_rng(1)
    strata = [np.flatnonzero(split.langs == lang) for lang in sorted(set(split.langs))]
    strata = [np.arange(240)] if name == "implicitness" else strata
    draws = (np.concatenate([rng.choice(rows, len(rows)) for rows in strata]) for _ in range(300))
    plain = np.array([[part["score"] for part in score_split(task, split.take(rows)).values()] for rows in draws])
    fast = bootstrap_scores(task, split, [task.decide(split.prob)], 1000, 0)[0]
    assert (np.abs(fast.mean(axis=0) - plain.mean(axis=0)) < plain.std(axis=0) / 4).all()
    assert fast.std(axis=0) == pytest.approx(plain.std(axis=0), rel=0.15)


def test_bootstrap_is_paired_seeded_and_nan_without_gold():
    split = random_split(POLAR, langs=["ita"])
    decisions = [split.prob >= 0.5, split.gold == 1, split.prob >= 0.5]
    scores = bootstrap_scores(POLAR, split, decisions, 20, 3)
    assert scores.shape == (3, 20, 3)
    np.testing.assert_array_equal(scores[0], scores[2])
    np.testing.assert_array_equal(scores, bootstrap_scores(POLAR, split, decisions, 20, 3))
    assert (scores[1, :, 0] == 1).all()
    assert np.isnan(scores[..., 2]).all()


def test_real_probabilities_get_their_known_scores(shared_data):
    split = read_probabilities(shared_data / "probabilities" / "xlmr-paper")["test"]
    assert [round(part["score"], 3) for part in score_split(POLAR, split).values()] == [0.787, 0.560, 0.475]
