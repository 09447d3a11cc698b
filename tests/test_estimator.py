"""The sampling design and the intervals, by simulation. scripts/benchmark_shares.py is the full study."""

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest
from studies import study

from polarkit.study.design import WORST_COST, chances, draw
from polarkit.study.estimator import Labelled, estimate, levels_of, wilson
from scripts.benchmark_shares import MODELS, measure, our_intervals, populations


@pytest.mark.parametrize("seed", range(12))
def test_chances_add_up_to_the_rows_and_each_group_gets_its_due(seed):
    random = np.random.default_rng(seed)
    posts = int(random.integers(1, 400))
    prob = expit(random.normal(-2, 3 * (seed % 4), (posts, 1 + seed % 3))).round(3)
    groups = np.unique(random.geometric(0.6, posts), return_inverse=True)[1]
    for rows in {1, posts, int(random.integers(1, posts + 1))}:
        chance = chances(prob, groups, rows)
        drawn = draw(prob, groups, chance, random)
        assert chance.sum() == pytest.approx(rows) and 0 < chance.min() <= chance.max() <= 1
        assert len(set(drawn)) == len(drawn) == rows
        assert np.abs(np.bincount(groups[drawn], minlength=groups.max() + 1) - np.bincount(groups, chance)).max() < 1


def test_a_post_is_drawn_as_often_as_its_chance_says():
    random = np.random.default_rng(0)
    prob, groups = expit(random.normal(-3, 3, (60, 1))), np.repeat([0, 1, 2], [50, 8, 2])
    chance = chances(prob, groups, 15)
    often = np.bincount(np.concatenate([draw(prob, groups, chance, random) for _ in range(3000)])) / 3000
    np.testing.assert_allclose(often, chance, atol=0.03)
    alone = chances(prob, groups * 0, 5)
    assert alone.mean() * (1 / alone).mean() == pytest.approx(WORST_COST, abs=0.005)
    assert np.corrcoef(alone, prob[:, 0] * (1 - prob[:, 0]))[0, 1] > 0.98


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("rate", "rows"), [(0.01, 100), (0.03, 30), (0.3, 100)])
def test_intervals_hold_the_truth_however_wrong_the_model_is(model, rate, rows):
    scored, gold = study(3000, rate)
    random = np.random.default_rng(0)
    prob = MODELS[model](scored.prob_toxic.to_numpy(), random)
    figures = measure(our_intervals(prob, gold, rows, 500, random), gold, rows)
    assert figures["coverage"] >= 0.93 and figures["width"] < 1.1
    assert figures["saving"] > 1.7 or (model, rate) != ("as it is", 0.3)


def test_intervals_hold_for_italian_where_the_model_fails(shared_data):
    random = np.random.default_rng(0)
    cells = [cell[2:] for cell in populations(shared_data / "probabilities" / "xlmr-folds", "test") if cell[0] == "ita"]
    assert max(gold.mean() - prob.mean() for prob, gold in cells) > 0.2
    for prob, gold in cells:
        assert measure(our_intervals(prob, gold, 60, 1000, random), gold, 60)["coverage"] >= 0.93


def of_one_group(prob, rows, answers):
    labelled = Labelled(rows, answers.astype(float), np.ones(len(rows)))
    return [float(value[0]) for value in estimate(prob, levels_of(prob), np.zeros(len(prob), int), labelled)[:3]]


@pytest.mark.parametrize("hits", [0, 20, 50, 100])
def test_a_model_that_says_the_same_of_every_post_leaves_wilsons_interval(hits):
    reference = binomtest(hits, 100).proportion_ci(method="wilson")
    assert wilson(np.array(hits / 100), 100) == pytest.approx(reference)
    found = of_one_group(np.full(10**5, 0.9), np.arange(100), np.arange(100) < hits)
    assert found == pytest.approx([hits / 100, *reference], abs=0.004)


def test_a_sure_model_that_made_no_error_in_the_sample_may_still_make_some():
    prob = np.tile([0.0, 1.0], 5000)
    share, low, high = of_one_group(prob, np.arange(100), prob[:100])
    assert share == pytest.approx(0.5) and 0.44 < low < 0.47 and 0.53 < high < 0.56


def test_the_estimate_is_that_of_an_independent_logistic_fit():
    from sklearn.linear_model import LogisticRegression

    scored, gold = study(50_000)
    logits = logit(scored.prob_toxic.to_numpy())[:, None] * 0.7 + 1
    wanted = LogisticRegression(C=1e6).fit(logits[:2000], gold[:2000]).predict_proba(logits)[:, 1].mean()
    assert of_one_group(expit(logits[:, 0]), np.arange(2000), gold[:2000])[0] == pytest.approx(wanted, abs=5e-4)
