"""A run's prob_ is a probability, and its decisions are still made on its scores."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from polarkit.train import train
from running import predicted, probabilities, read, scores, stored, trained
from scipy.special import expit, logit

import ensemble
import polarkit
from polarkit.data.corpus import load_corpus
from polarkit.data.probabilities import Probabilities, read_probabilities
from polarkit.ensembling.calibration import calibrate
from polarkit.ensembling.fit_data import Languages
from polarkit.ensembling.rates import calibrated, fit_to_rates
from polarkit.errors import UserError
from polarkit.settings.config import DataOptions
from polarkit.tasks import TASKS, custom_task

BINARY = custom_task(("rude",))


def posts(rows, seed, rates=(("eng", 0.04), ("spa", 0.25))):
    random = np.random.default_rng(seed)
    langs, rate = map(np.array, zip(*(rates[row % len(rates)] for row in range(rows)), strict=True))
    rude = random.random(rows) < rate
    words = np.where(random.random((rows, 6)) < 0.05 + 0.15 * rude[:, None], "idiot", "calm").astype(object)
    words += random.integers(0, 30, words.shape).astype(str)
    table = {"id": [f"{seed}-{row}" for row in range(rows)], "lang": langs, "text": list(map(" ".join, words))}
    return pd.DataFrame(table).assign(
        rude=rude.astype(int), tone=np.where(rude, "rude", random.choice(["a", "b"], rows))
    )


@pytest.mark.parametrize("options", [{}, {"max_eval_samples": 12}, {"folds": 3}, {"labels": "tone"}], ids=str)
def test_the_mean_probability_is_the_rate_in_each_language(tmp_path, options):
    posts(2400, 0).to_csv(tmp_path / "train.csv", index=False)
    new = posts(4000, 1)
    new.to_csv(tmp_path / "new.csv", index=False)
    run = trained(tmp_path / "run", **{"data": tmp_path / "train.csv", "labels": "rude", "model": "tfidf", **options})
    table = predicted(run, tmp_path / "new.csv", scores=True)
    assert table.prob_rude.groupby(new.lang).mean().tolist() == pytest.approx([0.04, 0.25], rel=0.25)
    assert table.score_rude[new.lang == "eng"].mean() > 0.12
    task = polarkit.load(run).task
    assert (table[list(task.labels)] == task.decide(scores(table))).all(axis=None)
    if "labels" in options:
        np.testing.assert_allclose(probabilities(table).sum(axis=1), 1, atol=1e-6)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    posts(600, 0).to_csv(folder / "posts.csv", index=False)
    return trained(folder / "run", data=folder / "posts.csv", labels="rude", model="tfidf", test_share=0.3)


def test_test_labels_play_no_part(run, tmp_path):
    table = pd.read_csv(run.parent / "posts.csv")
    table["split"] = np.where(table.id.isin(stored(run).id), "test", "train")
    records = []
    for name, labels in (("true", table.rude), ("changed", table.rude.where(table.split != "test", 1))):
        held = table.assign(rude=labels).groupby("split")
        data = {split: rows.drop(columns="split") for split, rows in held}
        records.append(read(train(data, labels="rude", model="tfidf", output_dir=tmp_path / name), "run"))
    assert records[0]["calibration"] == records[1]["calibration"]


def test_an_ensemble_of_raw_values_averages_the_scores(run, tmp_path):
    ensemble.main([str(run), "--thresholds", "global", "--output_dir", str(tmp_path / "raw")])
    np.testing.assert_allclose(probabilities(stored(tmp_path / "raw")), scores(stored(run)), atol=1e-6)
    ours, theirs = (predicted(model, run.parent / "posts.csv", scores=True) for model in (tmp_path / "raw", run))
    np.testing.assert_allclose(probabilities(ours), scores(theirs), atol=1e-6)
    assert "`score_<label>`" in (run / "README.md").read_text()


@pytest.mark.parametrize("labels", ["rude", "tone"])
def test_an_ensemble_with_too_few_examples_to_fit_still_reports_probabilities(tmp_path, monkeypatch, labels):
    posts(400, 0, [("eng", 0.1)]).to_csv(tmp_path / "train.csv", index=False)
    posts(1000, 1, [("eng", 0.1)]).to_csv(tmp_path / "test.csv", index=False)
    member = trained(tmp_path / "run", data=tmp_path, labels=labels, model="tfidf", refit=True)
    table = predicted(ensemble.ensemble([member], output_dir=tmp_path / "e"), tmp_path / "test.csv", scores=True)
    assert table.prob_rude.mean() == pytest.approx(0.1, rel=0.25) and table.score_rude.mean() > 0.15
    np.testing.assert_allclose(probabilities(table), probabilities(stored(tmp_path / "e")), atol=1e-6)
    monkeypatch.setattr("polarkit.combining.fit_reported", lambda *_: {})
    assert table.rude.equals(
        predicted(ensemble.ensemble([member], output_dir=tmp_path / "f"), tmp_path / "test.csv").rude
    )


@pytest.mark.parametrize("damage", [None, {"rude": {"weights": [1.0], "by_language": {}}}, {"other": {}}], ids=str)
def test_a_damaged_calibration_is_refused(run, tmp_path, damage):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "run.json").write_text(json.dumps(read(run, "run") | {"calibration": damage}))
    with pytest.raises(UserError, match="calibration"):
        polarkit.load(copy)


def test_with_a_handful_of_held_out_rows_the_known_loss_weights_are_undone():
    random = np.random.default_rng(0)
    truth = expit(random.normal(-4, 3, (20_000, 1)))
    gold, langs = (random.random(truth.shape) < truth).astype(np.float32), np.full(len(truth), "eng", object)
    score, tilt = expit(logit(truth) + 1.5), {"und": [1.5], "eng": [1.5]}
    labelled = Probabilities(BINARY.labels, langs, langs, score, gold)
    for start in range(0, 100, 10):
        held = slice(start, start + 10)
        fit = fit_to_rates(BINARY, labelled.take(held), labelled, [tilt])
        assert calibrate(BINARY, fit, score, Languages.of(langs)).mean() == pytest.approx(truth.mean(), rel=0.25)


def test_a_few_stray_rows_do_not_set_the_level_of_unseen_languages():
    random = np.random.default_rng(0)
    score, langs = random.beta(1, 3, (1205, 1)), np.array(["eng"] * 1200 + ["deu"] * 5, object)
    rows = Probabilities(
        BINARY.labels, langs, langs, score, (random.random(score.shape) < score) * (langs == "eng")[:, None] * 1.0
    )
    unseen = calibrate(BINARY, fit_to_rates(BINARY, rows, rows), score, Languages.of(np.full(1205, "fra")))
    assert unseen.mean() == pytest.approx(rows.gold.mean(), rel=0.02)


def test_on_polar_the_mean_is_within_15_percent_for_every_label(shared_data):
    task = TASKS["polar"]
    splits = read_probabilities(shared_data / "probabilities" / "xlmr-joint")
    held_out, test = (splits[name].of_labels(task.labels) for name in ("validation", "test"))
    held_out = replace(held_out, gold=task.mask_unreliable(held_out.gold, held_out.langs))
    test = calibrated(task, fit_to_rates(task, held_out, held_out), test)
    gold = task.mask_unreliable(test.gold, test.langs)
    assert np.abs(np.nansum(test.prob + 0 * gold, axis=0) / np.nansum(gold, axis=0) - 1).max() < 0.15


@pytest.mark.parametrize("options", [{}, {"folds": 3}], ids=str)
def test_picked_rows_are_trained_on_and_never_held_out(tmp_path, options, capsys):
    picked = posts(300, 1, [("eng", 0.5)]).assign(drawn_for="training")
    pd.concat([posts(600, 0, [("eng", 0.1)]), picked]).to_csv(tmp_path / "posts.csv", index=False)
    job = {"data": tmp_path / "posts.csv", "labels": "rude", "model": "tfidf", "test_share": 0.2}
    run = trained(tmp_path / "run", **job, **options)
    held_out = pd.concat(map(pd.read_parquet, (run / "probabilities").iterdir()))
    assert not held_out.id.isin(picked.id).any() and "Extra rows: 300 used" in capsys.readouterr().err
    assert stored(run).prob_rude.mean() == pytest.approx(0.1, abs=0.035)
    # The table of doubtful labels keeps them, and their mark.
    again = load_corpus(DataOptions(data=str(run / "label_errors.csv"), labels=("rude",)))
    assert set(again.extra.ids) == set(picked.id) and len(again.train) == read(run, "run")["data"]["rows"]["train"]


def test_picked_negatives_that_look_positive_do_not_starve_a_label(tmp_path):
    lookalikes = posts(500, 1, [("eng", 1)]).assign(rude=(np.arange(500) % 4 == 0).astype(int), drawn_for="training")
    pd.concat([posts(600, 0, [("eng", 0.25)]), lookalikes]).to_csv(tmp_path / "train.csv", index=False)
    posts(1000, 2, [("eng", 0.25)]).to_csv(tmp_path / "test.csv", index=False)
    run = trained(tmp_path / "run", data=tmp_path, labels="rude", model="tfidf")
    assert stored(run).pred_rude.mean() == pytest.approx(0.25, abs=0.05)


def test_picked_rows_give_away_no_held_out_group_and_cannot_stand_alone(tmp_path):
    random, picked = posts(200, 0), posts(100, 1).assign(drawn_for="training")
    pd.concat([random, picked]).assign(thread=np.arange(300) % 50).to_csv(tmp_path / "posts.csv", index=False)
    corpus = load_corpus(DataOptions(data=str(tmp_path / "posts.csv"), labels=("rude",), group_column="thread"))
    used = corpus.training_rows(corpus.train, corpus.validation)
    assert used.picked.sum() > 70 and set(used.groups).isdisjoint(corpus.validation.groups)
    picked.to_csv(tmp_path / "posts.csv", index=False)
    with pytest.raises(UserError, match="none can be held out"):
        load_corpus(DataOptions(data=str(tmp_path / "posts.csv"), labels=("rude",)))
