"""--model auto: its members, its time limit, and a folder that behaves like any other."""

import shutil
from time import monotonic

import numpy as np
import pandas as pd
import pytest
from running import predicted, probabilities, read, stored, trained
from tiny import polar_folder, tiny_backbone

import ensemble
import polarkit
from polarkit import deadline
from polarkit.auto import lineup, members
from polarkit.auto.costs import Cost
from polarkit.data.posts import Posts
from polarkit.models.neural import features
from polarkit.tasks import custom_task
from polarkit.training.learning_curve import advice, half_of, is_enough_for_curve, measure_gain


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto")
    data = polar_folder(folder / "data", rows=(50, 10, 20))
    backbone = tiny_backbone(folder / "backbone", hidden_size=64)
    return {"data": data, "labels": "polarization", "model": "auto", "backbone": backbone}


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("finished") / "auto", **job)


def names(folder):
    listed = [member["name"] for member in read(folder, "ensemble")["members"]]
    assert sorted(listed) == sorted(path.name for path in (folder / "members").iterdir())
    return listed


def test_it_judges_by_every_label_and_predicts_what_it_stored_wherever_it_is_moved(job, finished, tmp_path):
    assert names(finished) == ["tfidf", "probe"] and not (finished / "unfinished").exists()
    metrics = read(finished, "metrics")
    assert metrics["cross-validated"]["custom"]["rows"] == 120 and metrics["test"]["custom"]["score"] > 0.9
    assert "| cross-validated | test |" in (finished / "README.md").read_text()
    assert "The second half of the labels" in read(finished, "ensemble")["notes"][-1]
    moved = shutil.copytree(finished, tmp_path / "elsewhere")
    table = predicted(moved, job["data"] / "test")
    np.testing.assert_allclose(probabilities(table), probabilities(stored(finished)), atol=1e-4)
    assert (table.polarization == stored(finished).pred_polarization).all()


def test_a_push_holds_the_members_and_no_text_and_loads_from_the_hub(hub, job, finished):
    trained(finished, **job, push_to_hub=True, hub_model_id="alice/auto", time_limit=3)
    files = hub.repos["model", "alice/auto"].files
    assert "members/probe/backbone/model.safetensors" in files and not [name for name in files if "errors" in name]
    assert str(job["data"].parent) not in "".join(path.read_text() for path in finished.rglob("*.json"))
    texts = ["cuea bal kon", "bal kon"]
    assert polarkit.load("alice/auto").predict(texts) == polarkit.load(finished).predict(texts)
    with pytest.raises(SystemExit, match="--seed was 42 and is now 1"):
        trained(finished, **job, push_to_hub=True, hub_model_id="alice/auto", seed=1)


def test_it_joins_an_ensemble_but_its_members_cannot_replace_it(finished, tmp_path):
    ensemble.main([str(finished), "--min_recall", "0.9", "--output_dir", str(tmp_path)])
    assert read(tmp_path, "metrics")["cross-validated"]["custom"]["rows"] == 120
    assert polarkit.load(tmp_path).predict("cuea bal kon")[0]["polarization"] == 1
    with pytest.raises(SystemExit, match="belongs to the ensemble"):
        ensemble.main([str(finished / "members" / "probe"), "--output_dir", str(finished), "--overwrite_output_dir"])


def test_an_interruption_keeps_the_finished_members(job, finished, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(features, "text_outputs", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        trained(tmp_path / "run", **job)
    with pytest.raises(SystemExit, match="--model was auto and is now tfidf"):
        trained(tmp_path / "run", **job | {"model": "tfidf", "backbone": None})
    with pytest.raises(SystemExit, match="holds an unfinished run"):
        ensemble.main([str(finished), "--output_dir", str(tmp_path / "run"), "--overwrite_output_dir"])
    with pytest.raises(SystemExit, match=r"--backbone was backbone \("):
        trained(tmp_path / "run", **job | {"backbone": tiny_backbone(tmp_path / "backbone")})
    capsys.readouterr()
    run = trained(tmp_path / "run", **job)
    assert "Member tfidf" not in capsys.readouterr().err
    pd.testing.assert_frame_equal(stored(run), stored(finished))


def test_it_and_a_single_run_replace_each_other_only_when_asked(job, finished, tmp_path):
    folder, single = shutil.copytree(finished, tmp_path / "run"), job | {"model": "tfidf", "backbone": None}
    with pytest.raises(SystemExit, match="already holds finished work"):
        trained(folder, **single)
    trained(folder, **single, overwrite_output_dir=True)
    assert not (folder / "members").exists() and not (folder / "ensemble.json").exists()
    trained(folder, **job, time_limit=0.001, overwrite_output_dir=True)
    assert names(folder) == ["tfidf"] and not list(folder.glob("*.safetensors")) and not (folder / "run.json").exists()
    assert "Left out probe to keep --time_limit: it would take" in " ".join(read(folder, "ensemble")["notes"])


def test_a_backbone_that_turns_out_too_slow_makes_way_for_the_next(job, tmp_path, monkeypatch):
    slow, compute, late = tiny_backbone(tmp_path / "slow", hidden_size=16), features.text_outputs, [0.0]

    def timed(backend, tokens):
        late[0] += 100 * (backend.network.model.config.hidden_size == 16)
        return compute(backend, tokens)

    for module in (members, features, deadline):
        monkeypatch.setattr(module, "monotonic", lambda: monotonic() + late[0])
    monkeypatch.setattr(features, "text_outputs", timed)
    monkeypatch.setattr(features, "ROWS_A_FILE", 10)
    monkeypatch.setattr(lineup, "MPNET", str(slow))
    monkeypatch.setattr(lineup, "MINILM", str(job["backbone"]))
    run = trained(tmp_path / "run", **job | {"backbone": None})
    assert names(run) == ["tfidf", "probe-minilm"] and late == [100]


@pytest.mark.parametrize("in_time", [True, False])
def test_with_a_gpu_it_fine_tunes_in_the_same_folds(job, tmp_path, monkeypatch, in_time):
    monkeypatch.setattr(members, "gpu_memory", lambda: 16 << 30)
    if not in_time:
        monkeypatch.setattr(members, "cost_of", lambda plan: Cost(-1e6, 1e6) if plan.recipe else Cost(0, 0))
    run = trained(tmp_path / "run", **job, folds=2, max_steps=30, learning_rate=3e-3)
    assert names(run) == ["tfidf", "probe", "fine-tuned"][: 2 + in_time]
    assert len(stored(run, "train")) == 100
    table = predicted(run, job["data"] / "test")
    np.testing.assert_allclose(probabilities(table), probabilities(stored(run)), atol=1e-4)


def test_a_failed_extra_member_is_left_out_and_a_limit_on_rows_covers_all(job, tmp_path, monkeypatch):
    monkeypatch.setattr(members, "gpu_memory", lambda: 16 << 30)
    run = trained(tmp_path / "run", **job, mlm_weight=0.5, max_train_samples=40)
    assert names(run) == ["tfidf", "probe"] and read(run, "metrics")["cross-validated"]["custom"]["rows"] == 40
    assert "Left out fine-tuned, after a fault." in read(run, "ensemble")["notes"]


def test_a_learning_curve_takes_only_the_folds_that_it_needs(job, tmp_path, monkeypatch):
    common, rare = (np.resize(np.arange(period) == 0, (10_000, 1)).astype("f4") for period in (2, 100))
    assert is_enough_for_curve(common) and not is_enough_for_curve(common[1:]) and not is_enough_for_curve(rare)
    monkeypatch.setattr("polarkit.training.estimators.is_enough_for_curve", lambda gold: len(gold) >= 40)
    (history,) = read(trained(tmp_path / "run", **job) / "members" / "probe", "history").values()
    assert 40 <= history["learning_curve"]["rows"] < 60


def test_the_lineup_follows_the_rows_and_the_hardware():
    def chosen(backbone, rows, gpu_memory, languages=("eng", "arb", "zho", "und", "khm")):
        return [choices[0].name for choices in lineup.further_members(backbone, np.resize(languages, rows), gpu_memory)]

    assert chosen(None, 5000, 0, ["eng", "khm"])[:2] == ["probe-labse", "probe-mpnet"]
    assert chosen(None, 500, 0, ["khm"]) == ["probe-mpnet"]
    assert chosen(None, 500, 0) == ["probe-mpnet"]
    assert chosen(None, 500, 16 << 30) == ["probe-mpnet", "xlm-roberta-large"]
    assert chosen(None, 500, 4 << 30) == ["probe-mpnet", "fine-tuned-minilm"]
    assert chosen(None, 50_000, 0) == ["probe-mpnet", "probe-labse", "fine-tuned-minilm"]
    assert chosen("a/b,c/d", 50_000, 0) == ["probe", "fine-tuned"]


def test_a_trained_run_is_a_backbone_unless_it_has_seen_these_rows(job, tmp_path):
    earlier = trained(tmp_path / "earlier", **job | {"model": job["backbone"], "backbone": None}, max_steps=1)
    for change in ({}, {"max_eval_samples": 19}, {"model": "probe", "folds": 2}):
        with pytest.raises(SystemExit, match="trained on these very rows"):
            trained(tmp_path / "run", **job | {"backbone": earlier, **change})
    other = polar_folder(tmp_path / "other", rows=(30, 10, 10), seed=1)
    assert names(trained(tmp_path / "run", **job | {"backbone": earlier, "data": other})) == ["tfidf", "probe"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"teacher": "run"}, "can't take a --teacher"),
        ({"model": "probe", "time_limit": 5}, "--time_limit is for --model auto"),
        ({"backbone": "FINISHED"}, "holds no fine-tuned transformer"),
        ({"backbone": "no/such/folder"}, "no/such/folder"),
    ],
)
def test_mistakes_are_refused_before_any_work(job, finished, tmp_path, change, message):
    change = {name: finished if value == "FINISHED" else value for name, value in change.items()}
    with pytest.raises(SystemExit, match=message):
        trained(tmp_path / "run", **job | change)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("rows", "wrong_with_half", "wrong_with_all", "verdict"),
    [
        (3000, 0.3, 0.2, "likely to help, and each"),
        (3000, 0.2, 0.2, "unlikely"),
        (200, 0.2, 0.2, "too few to show it"),
        (200, 0, 0, "unlikely"),
    ],
)
def test_the_advice_follows_the_gain_from_the_second_half(rows, wrong_with_half, wrong_with_all, verdict):
    random, ids = np.random.default_rng(0), np.arange(rows).astype(str).astype(object)
    gold, hardness = random.integers(2, size=(rows, 1)).astype("f4"), random.random((rows, 1))
    posts = Posts(ids, np.full(rows, "eng", object), "post " + ids, gold)
    scores = (np.where(hardness < wrong, 1 - gold, gold) for wrong in (wrong_with_half, wrong_with_all))
    curve = measure_gain(custom_task(("a",)), posts, *scores)
    assert curve["score"] == pytest.approx(1 - wrong_with_all, abs=0.06) and verdict in advice("probe", curve)
    assert set(half_of(posts).ids) == set(half_of(posts.take(random.permutation(rows))).ids)
