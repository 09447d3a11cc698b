"""scripts/best_polar.sh at small scale, with its steps run in this process."""

import importlib

import numpy as np
import pandas as pd
import pytest
from running import predicted, probabilities, read, trained
from test_recipes import run, score_of, shell, steps_of
from tiny import polar_folder, tiny_backbone

import predict
from scripts import results_table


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


def test_seeds_and_a_decoder_join_the_ensemble(tmp_path, argv):
    decoder, out = tiny_backbone(tmp_path / "decoder", "qwen3"), tmp_path / "runs"
    run("best_polar.sh", tmp_path, *argv, "--seeds", "2", "--decoders", decoder, "--probe", "none")
    names = [member["name"] for member in read(out / "ensemble", "ensemble")["members"]]
    flags = {folder.parent.name: read(folder.parent, "run")["flags"] for folder in out.glob("*coder-*/run.json")}
    wanted = {"encoder-0": (42, False), "encoder-0-seed-142": (142, False), "decoder-0": (42, True)}
    assert {name: (own["seed"], own["lora"]) for name, own in flags.items()} == wanted
    # A member that has collapsed on so few rows is left out, but must be named.
    notes = " ".join(read(out / "ensemble", "ensemble")["notes"])
    assert all(name in names or name in notes for name in wanted)
    assert "--seeds takes a count" in shell("best_polar.sh", *argv, "--seeds", "1,2").stderr


def test_a_table_without_a_language_has_the_mean_of_the_others(tmp_path, capsys):
    data = polar_folder(tmp_path / "data", (30, 10, 10), ("eng", "ita", "spa"))
    by_language = read(trained(tmp_path / "run", task="polartype", data=data, model="tfidf"), "metrics")["test"]
    by_language = by_language["polartype"]["by_language"]
    capsys.readouterr()
    results_table.main([str(tmp_path), "--row", "Ours", "run", "--splits", "test", "--without", "ita"])
    assert f"| {(by_language['eng'] + by_language['spa']) / 2:.3f} [" in capsys.readouterr().out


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
