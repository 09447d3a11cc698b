"""What users saved in a released format must keep opening and predicting the same. Never make tests/format* again.

They hold runs on examples/sample, which is model-written and model-labelled, a stacked ensemble, and the tables that
predict.py wrote for posts.csv. The HTML pages are left out. Each polar-stack is a record alone, with what it gave.
format2/every-kind is from release 0.3.0: a run of each kind, an ensemble of each method, and an interrupted run.
format3 is from release 0.6.0: a calibrated run and an ensemble of it, with their tables under --scores.
format4 is from release 0.7.0: a folder of --model auto, whose probe has n-grams and two backbones.
format5 is from release 0.10.0: a probe with a hidden layer, on made-up words, and a stack that is outright in Italian.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from running import ROOT, predicted, read, trained, weight_gap

import ensemble
from polarkit.data.probabilities import read_probabilities
from polarkit.ensembling.ensembles import Ensemble
from polarkit.evaluation.intervals import estimate_splits
from polarkit.tasks import TASKS

FROZEN = Path(__file__).parent / "format1"
RUNS = ("transformer", "lora", "lstm", "probe", "tfidf", "svm", "forest")
ENSEMBLES = ("soft", "weighted", "hard", "stack", "stack-forest")


@pytest.fixture
def every_kind(tmp_path):
    return shutil.copytree(FROZEN.with_name("format2") / "every-kind", tmp_path / "copy")


@pytest.mark.parametrize("name", [*RUNS, *ENSEMBLES])
def test_every_kind_and_method_predicts_what_it_did(every_kind, name):
    table = predicted(every_kind / name, FROZEN / "posts.csv")
    pd.testing.assert_frame_equal(table, pd.read_csv(every_kind / f"{name}.csv"), check_dtype=False, atol=1e-5)


@pytest.mark.parametrize("method", ENSEMBLES[:-1])
def test_the_same_members_still_give_the_same_ensemble(every_kind, method):
    members = [str(every_kind / name) for name in ("tfidf", "svm", "forest")]
    ensemble.main([*members, "--method", method, "--output_dir", str(every_kind / "again")])
    table = predicted(every_kind / "again", FROZEN / "posts.csv")
    pd.testing.assert_frame_equal(table, pd.read_csv(every_kind / f"{method}.csv"), check_dtype=False, atol=1e-5)


def test_a_run_that_an_earlier_release_began_is_continued(every_kind, capsys):
    options = {"task": "polardetect", "data": ROOT / "examples" / "sample", "languages": "eng,spa", "max_steps": 40}
    run = trained(every_kind / "interrupted", **options, model=every_kind / "backbone", learning_rate=0.01)
    assert "Continuing from step 20 of 40" in capsys.readouterr().err
    assert weight_gap(run, every_kind / "transformer") < 1e-3


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, "run"), (1, "ensemble"), (2, "probe"), (3, "run"), (3, "ensemble"), (4, "auto"), (5, "stack")],
)
def test_it_predicts_what_it_did(tmp_path, version, name):
    folder = shutil.copytree(FROZEN.with_name(f"format{version}"), tmp_path / "copy")
    posts = (folder if version >= 5 else FROZEN) / "posts.csv"
    table = predicted(folder / name, posts, scores=version >= 3 or None)
    pd.testing.assert_frame_equal(table, pd.read_csv(folder / f"{name}.csv"), check_dtype=False, atol=1e-5)


@pytest.mark.parametrize("name", ["run", "forest", "ensemble"])
def test_its_probabilities_give_its_scores(name):
    scores = estimate_splits(TASKS["polardetect"], read_probabilities(FROZEN / name / "probabilities"))
    saved = read(FROZEN / name, "metrics")
    for split in ("train", "validation", "test"):
        assert scores[split]["polardetect"]["score"] == pytest.approx(saved[split]["polardetect"]["score"])


@pytest.mark.parametrize("member", ["run", "run/probabilities", "ensemble"])
def test_it_joins_a_new_ensemble(tmp_path, member):
    ensemble.main([str(FROZEN / member), "--thresholds", "global", "--output_dir", str(tmp_path)])
    saved = read_probabilities(FROZEN / member.split("/")[0] / "probabilities")
    assert read_probabilities(tmp_path / "probabilities")["test"].prob == pytest.approx(saved["test"].prob)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stack_for_polar_combines_as_it_did(version):
    folder = FROZEN.with_name(f"format{version}") / "polar-stack"
    saved = Ensemble.read(folder)
    assert read(folder, "ensemble")["format_version"] == version
    members = [(saved.task.labels, prob) for prob in np.linspace(0.02, 0.98, 72).reshape(12, 3, 2).T]
    combined = saved.combine(members, np.array(["eng", "spa", "und"]))
    assert combined == pytest.approx(pd.read_csv(folder / "combined.csv").to_numpy(), abs=1e-6)
