"""Rare labels are flagged about as often as they occur, and a student about as often as its teacher."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from members import combine, opinions, world, write_run
from running import predicted, probabilities, stored, trained
from scipy.special import expit, logit, softmax
from tiny import FILLER, tiny_backbone

import ensemble
from polarkit.tasks import custom_task
from polarkit.training.base_rates import fit_shift, rare_sides, shifted
from polarkit.training.trainer import NetworkTrainer

WORDS = np.array(FILLER)


def posts(positives, negatives, seed, lean=3.0, rare_words=8):
    """Six words are likelier in positives, and none is sure, so a model that has seen few is never half sure."""
    random = np.random.default_rng(seed)
    odds = np.where(np.arange(len(WORDS)) < 6, lean, 1.0)
    texts = [" ".join(random.choice(WORDS, 12, p=odds / odds.sum())) for _ in range(positives)]
    texts += [" ".join(random.choice(WORDS, 12)) for _ in range(negatives)]
    texts = [" ".join([text, *map("".join, random.choice(list("abcdefgh"), (rare_words, 4)))]) for text in texts]
    rude = np.arange(len(texts)) < positives
    frame = pd.DataFrame({"text": texts, "rude": rude * 1, "calm": 1 - rude, "tone": np.where(rude, "rude", "calm")})
    return frame.assign(lang="eng", author=np.arange(len(texts)) % 50)


def folder_of(path, **splits):
    path.mkdir()
    for name, frame in splits.items():
        frame.to_csv(path / f"{name}.csv", index=False)
    return path


@pytest.fixture(scope="module")
def nine(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("nine") / "data", train=posts(9, 191, 0), test=posts(90, 1910, 1))


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return tiny_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.mark.parametrize(
    "options", [{}, {"refit": True}, {"folds": 3}, {"labels": "tone"}, {"labels": "calm"}], ids=str
)
@pytest.mark.parametrize("kind", ["tfidf", "probe"])
def test_nine_examples_in_200_rows_are_flagged_at_about_their_rate(nine, backbone, tmp_path, kind, options):
    model = {"model": kind, "backbone": backbone if kind == "probe" else None}
    run = trained(tmp_path / "run", **{"data": nine, "labels": "rude", **model, **options})
    table = predicted(run, nine)
    flagged = table.rude if "rude" in table else 1 - table.calm
    # The mean of several folds is less often extreme than any one of them.
    assert (0.005 if "folds" in options else 0.015) < flagged.mean() < 0.1 and flagged[:90].mean() > 2 * flagged.mean()
    np.testing.assert_allclose(probabilities(table), probabilities(stored(run)), atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"labels": "tone"}, {"lora": True}], ids=str)
def test_the_shift_is_in_the_stock_model(tmp_path, options):
    from transformers import pipeline

    splits = {name: posts(9, 191, seed, lean=10, rare_words=0) for seed, name in enumerate(("train", "dev", "test"))}
    nine = folder_of(tmp_path / "data", **splits)
    backbone = tiny_backbone(tmp_path / "backbone", initializer_range=0.2)
    job = {"data": nine, "labels": "rude", "model": backbone, "learning_rate": 1e-4, "num_train_epochs": 1, **options}
    run = trained(tmp_path / "run", **job)
    assert (stored(run, "validation").score_rude >= 0.5).sum() == stored(run, "validation").gold_rude.sum() > 0
    texts = pd.read_csv(nine / "test.csv").text[:20].tolist()
    answers = pipeline("text-classification", str(run))(texts, top_k=None)
    theirs = [next(each["score"] for each in answer if each["label"] == "rude") for answer in answers]
    np.testing.assert_allclose(theirs, stored(run).score_rude[:20], atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("exclusive", [False, True])
def test_a_taught_model_is_shifted_to_the_wanted_counts(seed, exclusive):
    random, task = np.random.default_rng(seed), custom_task(tuple("abcd"), exclusive)
    logits = random.normal(size=(1000, 4)) + random.normal(size=4)
    prob = softmax(logits, axis=1) if exclusive else expit(logits)
    flags = np.eye(4)[random.choice(4, 1000, p=[0.6, 0.2, 0.15, 0.05])]
    shift = fit_shift(task, lambda shift: shifted(task, prob, shift), flags, np.zeros(4), skewed=True)
    np.testing.assert_allclose(task.decide(shifted(task, prob, shift)).sum(axis=0), flags.sum(axis=0), atol=12)


def test_a_model_that_flags_enough_or_has_collapsed_is_left_alone():
    task, flags = custom_task(("a", "b", "c")), np.float32(np.arange(200) < 9)[:, None].repeat(3, axis=1)
    noise = np.random.default_rng(0).normal(size=200)
    prob = expit(np.stack([noise + 8 * flags[:, 0] - 4, noise / 1000 - 3, noise - 5], axis=1))
    shift = fit_shift(task, lambda shift: shifted(task, prob, shift), flags, rare_sides(task, flags))
    assert shift[0] == shift[1] == 0 and (shifted(task, prob, shift)[:, 2] >= 0.5).sum() == 9
    assert not rare_sides(custom_task(tuple(map(str, range(50))), exclusive=True), np.eye(50)).any()


@pytest.mark.parametrize("floor", [None, 0.8])
def test_an_ensemble_flags_a_label_with_nine_positives(tmp_path, floor):
    task = custom_task(("rare",))
    truth = world(task, 4000, splits=("test",), langs=("eng",))["test"]
    positive, negative = (np.flatnonzero(truth.gold[:, 0] == value) for value in (1, 0))
    splits = {"validation": np.r_[positive[:9], negative[:191]], "test": np.r_[positive[9:89], negative[191:1891]]}
    timid = opinions(task, {name: truth.take(rows) for name, rows in splits.items()}, 0, noise=0.3, slope=0.5, bias=-6)
    _, _, made = combine(
        tmp_path / "out", write_run(tmp_path / "run", task, timid), *["--min_recall", floor] * bool(floor)
    )
    pred, gold = made["test"].pred, made["test"].gold == 1
    assert pred[gold].mean() > 0.7 if floor else 0.02 < pred.mean() < 0.1 and pred[gold].mean() > 0.3


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    data = folder_of(folder / "data", train=posts(110, 890, 0), test=posts(220, 1780, 1))
    trained(folder / "run", data=data, labels="rude", model="tfidf", folds=3)
    ensemble.main([str(folder / "run"), "--output_dir", str(folder / "ensemble")])
    posts(330, 2670, 2)[["text"]].to_csv(folder / "more.csv", index=False)
    return folder


@pytest.mark.parametrize(
    ("kind", "teacher", "more"),
    [("tfidf", "ensemble", False), ("tfidf", "ensemble", True), ("tfidf", "run", True), ("svm", "ensemble", False)],
)
def test_a_student_flags_about_as_many_as_its_teacher(taught, tmp_path, kind, teacher, more):
    options = {"teacher": taught / teacher, "teacher_weight": 1, "unlabelled": taught / "more.csv" if more else None}
    student = trained(tmp_path / "run", data=taught / "data", labels="rude", model=kind, **options)
    theirs, ours = (predicted(model, taught / "data").rude.mean() for model in (taught / teacher, student))
    assert ours == pytest.approx(theirs, abs=0.03)


def test_unlabelled_texts_need_not_have_the_columns_that_the_flags_name(taught, tmp_path, capsys):
    job = {"data": taught / "data", "labels": "rude", "model": "tfidf", "teacher": taught / "run", "dry_run": True}
    job |= {"languages": "eng", "group_column": "author", "language_column": "lang"}
    trained(tmp_path, **job, unlabelled=taught / "more.csv")
    assert "Extra rows: 3,000 used" in capsys.readouterr().err
    # Every author here is also in test, but for the last rows', and one of those is in another language.
    more = posts(0, 103, 3).assign(author=[*range(50), *range(50), "x", "y", "z"], lang=["en"] * 101 + ["", "de"])
    more.assign(id=1).to_csv(tmp_path / "more.csv", index=False)
    trained(tmp_path, **job, unlabelled=tmp_path / "more.csv")
    assert "Extra rows: 2 used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("teacher", "options", "message"),
    [
        ("absent", {}, "does not exist"),
        ("run", {"labels": "calm"}, "does not predict calm"),
        ("run/probabilities", {"unlabelled": "more.csv"}, "is a probability dataset, and 3,000 training rows"),
    ],
)
@pytest.mark.parametrize("dry_run", [True, None])
def test_a_dry_run_refuses_the_teachers_that_a_real_one_does(taught, monkeypatch, teacher, options, message, dry_run):
    monkeypatch.chdir(taught)
    with pytest.raises(SystemExit, match=message):
        trained("out", **{"data": "data", "labels": "rude", **options}, model="tfidf", teacher=teacher, dry_run=dry_run)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_decoder_takes_the_shift_without_a_bias(tmp_path, monkeypatch, family):
    data = folder_of(tmp_path / "data", train=posts(9, 191, 0, rare_words=0), test=posts(9, 191, 1, rare_words=0))
    job = {
        "data": data,
        "labels": "rude",
        "model": tiny_backbone(tmp_path / "model", family),
        "lora": family == "gpt2" or None,
    }
    logits = []
    for shift in (0.0, 2.0):
        monkeypatch.setattr(NetworkTrainer, "_base_rate_shift", lambda _, shift=shift: [shift])
        logits.append(logit(stored(trained(tmp_path / str(shift), **job, learning_rate=2e-3, max_steps=60)).score_rude))
    assert np.median(logits[1] - logits[0]) == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize(("highest", "moved"), [(-0.3, False), (-3, True)])
def test_one_unflagged_positive_moves_an_ensembles_threshold_only_if_all_rows_are_far_below(tmp_path, highest, moved):
    task = custom_task(("rare",))
    split = world(task, 30, splits=("validation",), langs=("eng",))["validation"]
    split = replace(split, prob=expit(highest - np.linspace(0, 4, 30))[:, None], gold=np.eye(30, 1, dtype="f4"))
    record, _, _ = combine(tmp_path / "out", write_run(tmp_path / "run", task, {"validation": split}))
    assert bool(record["thresholds"]) == moved


def test_fitting_on_a_new_domain_moves_the_threshold_to_its_rate_and_leaves_the_model(taught, tmp_path):
    new = folder_of(tmp_path / "new", train=posts(150, 100, 5), test=posts(300, 200, 6))
    _, _, splits = combine(tmp_path / "out", taught / "run", "--fit_on", new)
    before, after = (predicted(model, new) for model in (taught / "run", tmp_path / "out"))
    assert before.prob_rude.mean() < 0.45 and after.prob_rude.mean() == pytest.approx(0.6, abs=0.06)
    assert after.rude.mean() > before.rude.mean() and before.prob_rude.corr(after.prob_rude, "spearman") > 0.999
    assert (after.rude == splits["test"].pred[:, 0]).all() and (tmp_path / "out" / "errors.html").exists()


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("run", lambda rows: rows.drop(columns="rude"), "no value for rude"),
        ("run", lambda rows: rows.assign(split=["train"] * 19 + ["holdout"]), "is not train, validation or test"),
        ("run", lambda _: posts(110, 890, 0), "was trained on the rows of --fit_on"),
        ("run/probabilities", lambda rows: rows, "without a model"),
    ],
)
def test_rows_that_a_new_domain_cannot_be_fitted_on_are_refused(taught, tmp_path, member, change, message):
    change(posts(10, 10, 7)).to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(SystemExit, match=message):
        combine(tmp_path / "out", taught / member, "--fit_on", tmp_path / "new.csv")
