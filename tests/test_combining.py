"""The fitted parts of an ensemble, against general solvers and brute force."""

from dataclasses import replace

import numpy as np
import pytest
from members import METHODS, opinions, world
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, log_softmax, logit, softmax
from sklearn.metrics import f1_score, precision_score, recall_score

from polarkit.ensembling.alignment import JoinedSplit
from polarkit.ensembling.calibration import calibrate, fit_calibration
from polarkit.ensembling.fit_data import FitData, Languages
from polarkit.ensembling.fitted import Candidate, fit_candidates, join_subtasks
from polarkit.ensembling.method import FitOptions
from polarkit.ensembling.multilevel import apply_multilevel, fit_multilevel
from polarkit.ensembling.selection import cross_fit, fitting_rows
from polarkit.ensembling.thresholds import OperatingPoint
from polarkit.tasks import TASKS, custom_task

DETECT, PAIR, CLASSES = TASKS["polardetect"], custom_task(("a", "b")), custom_task(("x", "y", "z"), exclusive=True)
POLAR = TASKS["polar"]


def rows_of(task, views, rows=600, seed=0, **options):
    truth = world(task, rows, seed, ("validation",), **options)
    seen = [opinions(task, truth, 100 * seed + n + 1, **view)["validation"] for n, view in enumerate(views)]
    seen = [split.take(np.argsort(split.ids)) for split in seen]
    return fitting_rows(task, [JoinedSplit(seen[0], np.stack([split.prob for split in seen]))])[0]


def fit(task, rows, method="soft", **settings):
    return fit_candidates(FitOptions(task, **settings), [Candidate(method)], rows)[0]


def outputs(fitted, rows):
    prob = fitted.combine(rows.prob, rows.languages)
    return prob, fitted.decide(prob, rows.languages)


@pytest.mark.parametrize("seed", range(6))
def test_newton_finds_the_optimum_that_a_general_solver_finds(seed):
    rng = np.random.default_rng(seed)
    languages = Languages(["eng", "spa", "und"], np.sort(rng.integers(3, size=200)))
    # The larger scales start it from saturated probabilities.
    features = np.vstack([np.ones(200), rng.normal(size=(2, 200)) * (1 + 3 * seed)])
    targets = expit(features[1] / 5 + languages.codes - 1 + rng.normal(size=200)).round(seed % 2)
    prior, penalty, own_penalty = np.array([0, 1, 0]), np.array([1, 1, 5]), np.array([4, 20])

    def logits(x):
        own = np.vstack([x[3:].reshape(2, 2), [0, 0]])
        return x[:3] @ features + (own[languages.codes] * features[:2].T).sum(axis=1)

    def loss(x):
        data = (np.logaddexp(0, logits(x)) - targets * logits(x)).sum()
        return data + penalty @ (x[:3] - prior) ** 2 + (own_penalty * x[3:].reshape(2, 2) ** 2).sum()

    model = fit_multilevel(features, targets, languages, prior, penalty, own_penalty)
    assert set(model["by_language"]) == {"eng", "spa"}
    assert apply_multilevel(model, features, languages) == pytest.approx(
        expit(logits(minimize(loss, [0] * 7).x)), abs=3e-3
    )


def test_calibration_minimises_the_stated_loss():
    rows = rows_of(DETECT, [{"slope": 2, "bias": 1}])
    raw, gold = logit(rows.prob[0, :, 0].astype(float).clip(1e-6, 1 - 1e-6)), rows.gold[:, 0]

    def loss(x):
        z = x[0] + x[1] * raw + x[2:][rows.languages.codes]
        return (np.logaddexp(0, z) - gold * z).sum() + 4 * (x[2:] ** 2).sum() + (x[1] - 1) ** 2 + x[0] ** 2

    fitted = fit_calibration(DETECT, rows.prob[0], rows.gold, rows.languages)["polarization"]
    found = [*fitted["weights"], *(offset for (offset,) in fitted["by_language"].values())]
    assert found == pytest.approx(minimize(loss, [0] * 5).x, abs=3e-3)


def test_exclusive_classes_get_the_best_temperature():
    rows = rows_of(CLASSES, [{"slope": 2, "noise": 0.3}])
    logs = np.log(rows.prob[0].astype(float).clip(1e-6))
    best = minimize_scalar(lambda a: (a - 1) ** 2 - (rows.gold * log_softmax(a * logs, axis=1)).sum()).x
    calibration = fit_calibration(CLASSES, rows.prob[0], rows.gold, rows.languages)
    expected = np.exp(log_softmax(best * logs, axis=1))
    assert calibrate(CLASSES, calibration, rows.prob[0], rows.languages) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("task", [PAIR, DETECT], ids=["positive class", "both classes"])
def test_thresholds_have_the_best_expected_f1_even_where_gold_is_unknown(task):
    rows = rows_of(task, [{"bias": -1}])
    rows.gold[rows.languages.codes == 1] = np.nan
    fitted = fit(task, rows)
    prob, pred = outputs(fitted, rows)
    for name, block in rows.languages.blocks():
        p = prob[block, 0].astype(float)

        def expected(flags, p=p):
            positive = 2 * p[flags].sum() / (flags.sum() + p.sum())
            return positive + (task is DETECT) * 2 * (1 - p)[~flags].sum() / ((~flags).sum() + (1 - p).sum())

        best = max(expected(p >= cut) for cut in p)
        assert expected(pred[block, 0]) == pytest.approx(best)
        if task is PAIR:
            assert fitted.thresholds["a"]["by_language"][name] == pytest.approx(best / 2, abs=1e-6)


def test_per_label_thresholds_have_the_best_mean_f1_over_languages():
    rows = rows_of(PAIR, [{"bias": 1.5}], rows=200)
    prob, pred = outputs(fit(PAIR, rows, thresholds="per-label"), rows)
    assert np.array_equal(prob, rows.prob[0])

    def score(flags):
        return np.mean([f1_score(rows.gold[block, 0], flags[block]) for _, block in rows.languages.blocks()])

    assert score(pred[:, 0]) == pytest.approx(max(score(prob[:, 0] >= cut / 100) for cut in range(1, 100)))


def test_a_rare_label_keeps_its_raw_probability_and_one_half():
    rows = rows_of(PAIR, [{"bias": 2}])
    rows.gold[:, 1] = np.arange(len(rows)) < 9
    prob, pred = outputs(fit(PAIR, rows), rows)
    assert np.array_equal(prob[:, 1], rows.prob[0, :, 1]) and np.array_equal(pred[:, 1], prob[:, 1] >= 0.5)
    assert abs(prob[:, 0] - rows.prob[0, :, 0]).mean() > 0.1


@pytest.mark.parametrize("size", [30, 60])
def test_small_fits_never_invert_a_model_even_on_misleading_labels(size):
    ladder = np.linspace(0.01, 0.99, 50, dtype=np.float32).reshape(1, -1, 1)
    english = Languages.of(np.full(50, "eng"))
    for seed in range(20):
        rows = rows_of(DETECT, [{"slope": -1 if seed % 2 else 0.2}], size, seed, langs=("eng",))
        assert (np.diff(fit(DETECT, rows).combine(ladder, english)[:, 0]) >= 0).all()


@pytest.mark.parametrize("way", ["calibrated", "global"])
@pytest.mark.parametrize("voters", [2, 3, 4])
def test_hard_voting_follows_the_majority_and_gives_ties_to_the_surer_side(way, voters):
    rows = rows_of(PAIR, [{"bias": n - 1, "noise": 2} for n in range(voters)])
    alone = [Candidate("member", tuple(weights)) for weights in np.eye(voters)]
    fitted, *members = fit_candidates(FitOptions(PAIR, way), [Candidate("hard"), *alone], rows)
    # A member alone is calibrated once more than a voter, which could move a row that lies on its threshold.
    members = [replace(member, calibration={}, thresholds=fitted.fits["hard"][n]) for n, member in enumerate(members)]
    votes, pred = sum(outputs(member, rows)[1] for member in members), outputs(fitted, rows)[1]
    tied = votes == voters / 2
    assert np.array_equal(pred[~tied], votes[~tied] > voters / 2)
    assert tied.any() == (voters % 2 == 0)
    if way == "global":
        assert np.array_equal(pred[tied], rows.prob.mean(axis=0)[tied] >= 0.5)


@pytest.mark.parametrize("way", ["calibrated", "global"])
def test_the_search_for_weights_prefers_the_better_member(way):
    fitted = fit(PAIR, rows_of(PAIR, [{"noise": 6}, {"noise": 0.2}], rows=2000), "weighted", thresholds=way)
    assert fitted.weights["custom"][1] > 0.7 and sum(fitted.weights["custom"]) == pytest.approx(1)


def test_the_stacker_learns_which_member_knows_which_language():
    def rows(seed):
        made = rows_of(DETECT, [{"noise": 0.2}, {"noise": 0.2}], 4000, seed, langs=("eng", "spa"))
        for member in (0, 1):
            lost = made.languages.codes == member
            made.prob[member, lost] = np.random.default_rng(seed).permutation(made.prob[member, lost])
        return made

    fresh = rows(1)
    soft, stacked = (outputs(fit(DETECT, rows(0), method), fresh)[0] for method in ("soft", "stack"))
    assert ((stacked - fresh.gold) ** 2).mean() < 0.9 * ((soft - fresh.gold) ** 2).mean()


def competing_rows(seed, rows=3000):
    """Each polarized row has exactly one type. The first member knows the true chances, and the second is noisy."""
    rng = np.random.default_rng(seed)
    parent = expit(2 * rng.normal(size=(rows, 1)))
    given = np.c_[np.ones(rows), softmax(2 * rng.normal(size=(rows, 5)), axis=1), expit(rng.normal(size=(rows, 6)))]
    drawn = rng.random(given.shape) < given
    drawn[:, 1:6] = rng.multinomial(1, given[:, 1:6])
    gold = (drawn & (rng.random(parent.shape) < parent)).astype(np.float32)
    prob = np.stack([parent * given, expit(logit(parent * given) + rng.normal(size=given.shape))])
    return FitData(Languages(["eng", "spa"], np.sort(rng.integers(2, size=rows))), prob, gold)


def given_parent(fitted):
    return [label for label, stacker in fitted.fits["stack"].items() if stacker.get("given_parent")]


@pytest.mark.parametrize("seed", range(3))
def test_stacking_given_the_parent_finds_the_true_chances_and_never_exceeds_the_parent(seed):
    fresh = competing_rows(seed + 10)
    prob = outputs(fit(POLAR, competing_rows(seed, 10_000), "stack"), fresh)[0]
    assert abs(prob - fresh.prob[0]).mean(axis=0).max() < 0.025
    assert (prob[:, 1:] <= prob[:, :1]).all()


def test_a_label_is_stacked_apart_where_the_parent_is_no_guide():
    rows = competing_rows(0, 600)
    assert given_parent(fit(POLAR, rows, "stack")) == list(POLAR.labels[1:])
    assert given_parent(fit(POLAR, rows, "stack", thresholds="global")) == []
    assert given_parent(fit(POLAR, replace(rows, soft=0.2 + 0.6 * rows.gold), "stack")) == []
    rows.gold[rows.gold[:, 0].argmin(), 1] = 1
    assert given_parent(fit(POLAR, rows, "stack")) == list(POLAR.labels[2:])
    rows.prob[:, rows.languages.codes == 1, 0] = np.nan
    assert given_parent(fit(POLAR, rows, "stack")) == []


@pytest.mark.parametrize("seed", range(3))
def test_a_language_without_its_parent_is_stacked_outright(seed):
    def rows(seed):
        made = competing_rows(seed, 6000)
        spanish = made.languages.codes == 1
        made.gold[spanish, 0] = np.nan
        # As uncertain as a parent that was learnt from other languages.
        made.prob[:, spanish, 0] = np.random.default_rng(seed).uniform(size=spanish.sum())
        return made

    fitted, fresh = fit(POLAR, rows(seed), "stack"), rows(seed + 10)
    assert all(list(fitted.fits["stack"][label]["outright"]) == ["spa"] for label in POLAR.labels[1:])
    errors = abs(outputs(fitted, fresh)[0] - fresh.prob[0])[:, 1:]
    assert all(errors[fresh.languages.codes == code].mean() < 0.025 for code in (0, 1))


def test_rows_without_a_parent_probability_keep_their_other_labels():
    fitted, fresh = fit(POLAR, competing_rows(0, 600), "stack"), competing_rows(1, 50)
    fresh.prob[:, :, 0] = np.nan
    assert np.isfinite(outputs(fitted, fresh)[0][:, 1:]).all()


def test_a_stacked_subtask_is_the_same_whichever_method_its_parent_chose():
    rows = competing_rows(0, 600)
    soft, stacked = fit(POLAR, rows), fit(POLAR, rows, "stack")
    joined = outputs(join_subtasks(dict(zip(POLAR.subtasks, (soft, stacked, soft), strict=True))), rows)[0]
    wanted = outputs(soft, rows)[0]
    wanted[:, 1:6] = outputs(stacked, rows)[0][:, 1:6]
    assert (joined == wanted).all()


def test_probabilities_match_the_votes_and_decisions_match_the_majority():
    task = TASKS["stereotype"]
    rows = rows_of(task, [{"slope": 3, "noise": 0}], rows=4000, langs=("spa",))
    prob, pred = outputs(fit(task, rows), rows)
    chance = expit(logit(rows.prob[0].astype(float).clip(1e-6, 1 - 1e-6)) / 3)
    assert abs(prob - chance).mean() < 0.015
    assert f1_score(rows.gold, pred) > max(f1_score(rows.gold, chance >= cut) for cut in (0.3, 0.4, 0.5, 0.6)) - 0.005


@pytest.mark.parametrize(("method", "way"), [("soft", "calibrated"), ("soft", "global"), ("hard", "calibrated")])
def test_floors_hold_on_new_rows(method, way):
    rows, fresh = (rows_of(PAIR, [{"bias": 1}, {"slope": 2}, {}], 3000, seed) for seed in (0, 1))
    for operating_point, measure in (
        (OperatingPoint(precision=0.93), precision_score),
        (OperatingPoint(recall=0.96), recall_score),
    ):
        plain, moved = (
            outputs(fit(PAIR, rows, method, thresholds=way, operating_point=f), fresh)[1]
            for f in (OperatingPoint(), operating_point)
        )
        reached = measure(fresh.gold, moved, average="macro")
        assert reached == pytest.approx(operating_point.precision or operating_point.recall, abs=0.02)
        assert reached > measure(fresh.gold, plain, average="macro") + 0.02


def test_no_cross_fitted_row_is_affected_by_its_own_label():
    rows, methods = rows_of(PAIR, [{}, {}], rows=150), [Candidate(name) for name in METHODS]
    before = cross_fit(FitOptions(PAIR), methods, rows)
    rows.gold[7] = 1 - rows.gold[7]
    after = cross_fit(FitOptions(PAIR), methods, rows)
    assert all(np.array_equal(old[:, 7], new[:, 7]) for old, new in zip(before, after, strict=True))
    assert (before[0] != after[0]).any(axis=(1, 2)).all()
