"""scripts/best_polar.sh at small scale, with its steps run in this process."""

import importlib

import numpy as np
import pandas as pd
import pytest
from running import predicted, probabilities, read
from test_recipes import run, score_of, steps_of
from tiny import polar_folder, tiny_backbone

import predict


@pytest.fixture
def argv(tmp_path):
    data, backbone = polar_folder(tmp_path / "my data", (40, 12, 10)), tiny_backbone(tmp_path / "my model")
    return ["--small", "--data", data, "--output_dir", tmp_path / "runs", "--backbones", backbone]


def test_it_runs_to_the_submissions_and_the_student_and_skips_what_is_finished(tmp_path, argv):
    table, out = run("best_polar.sh", tmp_path, *argv), tmp_path / "runs"
    scores = [score_of(out / "student", "test", task) for task in ("polardetect", "polartype", "polarmanifest")]
    assert ["Student", *scores] in [row[:4] for row in table]
    assert sorted(file.name for file in (out / "submissions").iterdir()) == [f"subtask_{n}.zip" for n in (1, 2, 3)]
    assert read(out / "student", "run")["flags"]["teacher"] == "ensemble"
    assert (out / "ensemble" / "report.html").exists()


def test_it_pushes_an_ensemble_that_others_can_apply(tmp_path, argv, hub):
    # The second round finds everything finished and pushed.
    for _ in range(2):
        for script, words in steps_of("best_polar.sh", tmp_path, *argv, "--hub", "alice/best"):
            importlib.import_module(script).main(words)
    names = {f"alice/best{end}" for end in ("", "-ensemble", "-tfidf", "-probe", "-encoder-0")}
    assert {name for kind, name in hub.repos if kind == "model"} == names
    assert all(repo.private for repo in hub.repos.values())

    hub.empty_cache()
    wanted = predicted(tmp_path / "runs" / "ensemble", tmp_path / "my data" / "test")
    output = tmp_path / "test.parquet"
    predict.main(["--model", "alice/best-ensemble", "--input", str(tmp_path / "my data/test"), "--output", str(output)])
    np.testing.assert_allclose(probabilities(pd.read_parquet(output)), probabilities(wanted), atol=1e-5)
