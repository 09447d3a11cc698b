"""What users saved in a released format must keep opening and predicting the same. Never make tests/format* again.

They hold runs on examples/sample, which is model-written and model-labelled, a stacked ensemble, and the tables that
predict.py wrote for posts.csv. The HTML pages are left out. Each polar-stack is a record alone, with what it gave.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from running import predicted, read

import ensemble
from polarkit.combining.ensembles import Ensemble
from polarkit.intervals import estimate_splits
from polarkit.probabilities import read_probabilities
from polarkit.tasks import TASKS

FROZEN = Path(__file__).parent / "format1"


@pytest.mark.parametrize(("version", "name"), [(1, "run"), (1, "ensemble"), (2, "probe")])
def test_it_predicts_what_it_did(tmp_path, version, name):
    folder = shutil.copytree(FROZEN.with_name(f"format{version}"), tmp_path / "copy")
    table = predicted(folder / name, FROZEN / "posts.csv")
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
def test_a_stack_for_polar_combines_as_it_did(tmp_path, version):
    folder = FROZEN.with_name(f"format{version}") / "polar-stack"
    saved = Ensemble.read(folder)
    assert saved.save(tmp_path)["format_version"] == version
    members = [(saved.task.labels, prob) for prob in np.linspace(0.02, 0.98, 72).reshape(12, 3, 2).T]
    combined = saved.combine(members, np.array(["eng", "spa", "und"]))
    assert combined == pytest.approx(pd.read_csv(folder / "combined.csv").to_numpy(), abs=1e-6)
