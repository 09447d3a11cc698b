"""Folds, the refit and distillation: who trains on which rows, and what comes of it."""

import shutil

import numpy as np
import pandas as pd
import pytest
from running import predicted, probabilities, read, scores, stored, texts_of, trained
from tiny import polar_folder, tiny_backbone

import ensemble
from polarkit.models.kinds import probe, tfidf
from polarkit.models.kinds.tfidf import Tfidf
from polarkit.models.neural.backend import load_model
from polarkit.tasks import TASKS
from polarkit.training.distillation import Teacher
from polarkit.training.trainer import NetworkTrainer


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    return {"task": "polar", "data": polar_folder(folder / "data"), "model": tiny_backbone(folder / "model")}


@pytest.fixture(scope="module")
def teacher(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    run = trained(folder / "run", **job | {"model": "tfidf"}, folds=3)
    ensemble.main([str(run), "--output_dir", str(folder / "ensemble")])
    return folder


@pytest.fixture(scope="module")
def contrary_teacher(teacher, tmp_path_factory):
    """Its stored probabilities are the opposite of gold, so that a student who follows it can't score well."""
    folder = shutil.copytree(teacher, tmp_path_factory.mktemp("contrary"), dirs_exist_ok=True)
    for file in folder.glob("*/probabilities/*.parquet"):
        table = pd.read_parquet(file)
        wrong = 0.95 - 0.9 * table.gold_polarization
        table.assign(**dict.fromkeys(table.filter(regex="^(prob|score)_polarization"), wrong)).to_parquet(file)
    return folder


@pytest.mark.parametrize("model", ["tfidf", "network"])
@pytest.mark.parametrize("options", [{"folds": 3}, {"folds": 3, "refit": True}, {"refit": True}], ids=" ".join)
def test_no_stored_probability_comes_from_a_model_that_saw_its_row(job, tmp_path, monkeypatch, model, options):
    """Each model is made to confess: it gives 1 to a text that it trained on, and 0 to any other."""
    seen = []

    def confess(texts):
        return np.repeat(np.isin(texts, seen[-1])[:, None], 12, axis=1).astype(np.float32)

    fit, start = tfidf.fit, NetworkTrainer.__init__
    monkeypatch.setattr(tfidf, "fit", lambda posts, *rest: (seen.append(posts.texts), fit(posts, *rest))[1])
    monkeypatch.setattr(tfidf.TfidfModel, "predict_proba", lambda _, texts, langs: confess(np.array(texts, object)))
    monkeypatch.setattr(
        NetworkTrainer, "__init__", lambda *given: (seen.append(given[2].train.texts), start(*given))[1]
    )
    monkeypatch.setattr(NetworkTrainer, "_score", lambda _, posts: confess(posts.texts))
    run = trained(tmp_path / "run", **job | ({"model": "tfidf"} if model == "tfidf" else {}), **options, max_steps=2)

    sizes = {"validation": 82, "test": 60} | ({"train": 320} if "folds" in options else {})
    assert {file.stem: len(pd.read_parquet(file)) for file in (run / "probabilities").iterdir()} == sizes
    assert not any(scores(stored(run, split)).any() for split in sizes)
    assert len(set(np.concatenate(seen))) == 320 + 82 * ("refit" in options)


def test_a_probe_scores_no_row_that_it_saw_though_all_folds_share_its_features(job, tmp_path, monkeypatch):
    seen, fit = [], probe.fit_head

    def confess(_, inputs, langs):
        known = (inputs.states[:, None] == seen[-1]).all(axis=2).any(axis=1)
        return np.repeat(known[:, None], 12, axis=1).astype("f4")

    monkeypatch.setattr(probe, "fit_head", lambda examples: (seen.append(examples.inputs.states), fit(examples))[1])
    monkeypatch.setattr(probe.ProbeHead, "predict_proba", confess)
    monkeypatch.setattr("polarkit.evaluation.thresholds.FEW_EXAMPLES", 0)
    run = trained(tmp_path / "run", **job | {"model": "probe"}, backbone=job["model"], folds=3, refit=True)
    assert not any(scores(stored(run, split)).any() for split in ("train", "validation", "test"))
    assert sum(map(len, seen)) == 2 * (320 + 82) and confess(None, probe.ProbeInputs(seen[-1], None), None).all()


def test_predict_gives_the_mean_of_the_folds_and_the_card_the_roots_own_score(job, tmp_path):
    from transformers import AutoTokenizer

    run = trained(tmp_path / "run", **job, folds=2, max_steps=30)
    inputs = AutoTokenizer.from_pretrained(run)(texts_of(job["data"] / "test"), padding=True, return_tensors="pt")
    each = [load_model(folder)(**inputs).logits.sigmoid().detach().numpy() for folder in (run, run / "folds" / "1")]
    assert np.abs(each[0] - each[1]).max() > 0.01
    np.testing.assert_allclose(scores(stored(run)), np.mean(each, axis=0), atol=1e-5)
    np.testing.assert_allclose(
        scores(predicted(run, job["data"] / "test", scores=True)), np.mean(each, axis=0), atol=1e-5
    )
    assert "The model that `pipeline()` loads" in (run / "README.md").read_text()


@pytest.mark.parametrize("name", ["run", "run/probabilities", "ensemble"])
def test_a_student_learns_from_the_teacher_alone(job, teacher, contrary_teacher, tmp_path, name):
    def score(folder):
        options = job | {"task": "polardetect", "teacher": folder / name, "teacher_weight": 1}
        return read(trained(tmp_path / folder.name, **options), "metrics")["test"]["polardetect"]["score"]

    assert score(teacher) > 0.9
    assert score(contrary_teacher) < 0.6


def test_the_teachers_threshold_becomes_the_students_half(job, teacher):
    from polarkit.data.sources import read_posts
    from polarkit.settings.config import ReadOptions

    taught = Teacher(str(teacher / "ensemble"), TASKS["polar"])
    posts = read_posts(str(job["data"] / "train"), TASKS["polar"], ReadOptions())
    targets, weights, _ = taught.teach(posts, posts.gold, 1.0)
    table = stored(teacher / "ensemble", "train").set_index("id").loc[posts.ids]
    np.testing.assert_allclose(targets, probabilities(table), atol=1e-6)
    best_answer = weights * targets / (weights * targets + 1 - targets)
    import polarkit

    assert ((best_answer >= 0.5) == polarkit.load(teacher / "ensemble").ensemble.decide(targets, posts.langs)).all()


def test_unlabelled_texts_are_scored_by_the_teacher_and_copies_of_test_stay_out(job, teacher, tmp_path, monkeypatch):
    new = texts_of(polar_folder(tmp_path / "more", seed=9) / "dev")
    (tmp_path / "more.txt").write_text("\n".join([*new, *texts_of(job["data"] / "test")]))
    lessons, teach = [], Teacher.teach
    monkeypatch.setattr(Teacher, "teach", lambda *given: lessons.append(teach(*given)) or lessons[-1])
    options = {**job, "max_steps": 2, "unlabelled": tmp_path / "more.txt"}
    trained(tmp_path / "run", **options, teacher=teacher / "ensemble")
    targets = lessons[0][0]
    assert len(targets) == 320 + len(new)
    assert np.mean((targets[320:, 0] > 0.5) == ["cuea" in text for text in new]) > 0.9
    with pytest.raises(SystemExit, match="probability dataset, and 82 training rows"):
        trained(tmp_path / "bare", **options, teacher=teacher / "run" / "probabilities")


def test_a_small_file_is_cross_validated_by_default_and_no_label_is_wasted(tmp_path, monkeypatch):
    data, seen, fit = polar_folder(tmp_path / "data", rows=(50, 5, 5)), [], Tfidf.fit
    monkeypatch.setattr(
        Tfidf, "fit", lambda kind, examples: seen.append(set(examples.posts.ids)) or fit(kind, examples)
    )
    job = {"labels": "polarization", "model": "tfidf"}
    run = trained(tmp_path / "run", data=data / "train" / "eng.csv", **job)
    whole, *parts = seen
    assert len(whole) == 50 and read(run, "run")["folds"] == 1
    assert sorted(name for part in parts for name in whole - part) == sorted(whole)
    assert {*stored(run, "train").id, *stored(run, "validation").id} == whole
    assert read(run, "metrics")["cross-validated"]["custom"]["rows"] == 50
    seen.clear()
    trained(tmp_path / "capped", data=data / "train" / "eng.csv", **job, max_train_samples=20)
    assert len(set.union(*seen)) == 20
    # A validation split that the user made stays out of training.
    seen.clear()
    trained(tmp_path / "given", data=data, **job)
    assert not [name for name in set.union(*seen) if "train" not in name]
