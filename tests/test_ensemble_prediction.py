"""predict.py with a saved ensemble of trained runs gives the rows that ensemble.py computed."""

import shutil

import numpy as np
import pandas as pd
import pytest
from members import METHODS, by_id, combine
from tiny import polar_folder

import predict
import train
from polarkit.tasks import TASKS

POLAR = TASKS["polar"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A joint run and a run for one subtask, on so few rows that they disagree."""
    folder = tmp_path_factory.mktemp("trained")
    data = polar_folder(folder / "data", rows=(30, 41, 20))
    for name, flags in {"joint": "--task polar", "type": "--task polartype --max_train_samples 30"}.items():
        train.main([*flags.split(), "--model", "tfidf", "--data", str(data), "--output_dir", str(folder / name)])
    return folder


@pytest.mark.parametrize("method", METHODS)
def test_predict_repeats_a_nested_ensemble_after_a_move(trained, tmp_path, method):
    old = shutil.copytree(trained, tmp_path / "old")
    combine(old / "inner", old / "type")
    test = combine(old / "out", old / "joint", old / "inner", "--method", method)[2]["test"]
    new = old.rename(tmp_path / "new")
    command = ["--model", str(new / "out"), "--input", str(new / "data/test"), "--output", str(new / "scored.csv")]
    predict.main(command)
    table = pd.read_csv(new / "scored.csv")
    test = by_id(test, table["id"])
    assert table[[f"prob_{label}" for label in POLAR.labels]].to_numpy() == pytest.approx(test.prob, abs=1e-5)
    assert np.array_equal(table[list(POLAR.labels)], POLAR.gate(test.pred))

    with next((new / "type").glob("*.safetensors")).open("ab") as weights:
        weights.write(b" ")
    with pytest.raises(SystemExit, match=r"member type .* has changed"):
        predict.main(command)
