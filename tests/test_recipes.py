"""The shell recipes. Starting Python for each step takes minutes, so steps are recorded and run in this process."""

import importlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT
from sklearn.metrics import confusion_matrix
from tiny import polar_folder, tiny_backbone

import train
from polarkit.data.probabilities import read_probabilities
from polarkit.models.classic import grid_search
from polarkit.models.kinds import forest
from scripts import results_table


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my work").mkdir()
    return tmp_path / "my work"


def shell(recipe, *argv, python=sys.executable, launch="false"):
    environment = {**os.environ, "PYTHON": str(python), "LAUNCH": launch}
    return subprocess.run([ROOT / "scripts" / recipe, *argv], env=environment, capture_output=True, text=True)


def steps_of(recipe, folder, *argv):
    """The commands that a recipe would run now, as (script, arguments)."""
    recorder, log = folder / "record.sh", folder / "record.sh.log"
    recorder.write_text('#!/bin/sh\nprintf \'%s\\t\' "$@" >>"$0.log"; echo >>"$0.log"\n')
    recorder.chmod(0o755)
    log.write_text("")
    done = shell(recipe, *argv, python=recorder, launch=f"'{recorder}'")
    assert done.returncode == 0, done.stderr
    commands = [line.split("\t")[:-1] for line in log.read_text().splitlines()]
    return [(Path(script).stem, words) for script, *words in commands if Path(script).stem != "results_table"]


def run(recipe, folder, *argv):
    """Run every step, and then the recipe itself, which has only its tables left to print."""
    for script, words in steps_of(recipe, folder, *argv):
        importlib.import_module(script).main(words)
    assert steps_of(recipe, folder, *argv) == []
    done = shell(recipe, *argv)
    assert done.returncode == 0, done.stderr
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()]


def trainings(steps):
    parsed = [train.parse_args(words) for script, words in steps if script == "train"]
    return {args.output_dir.name: args for args in parsed}


def score_of(run_folder, split, task):
    score = json.loads((run_folder / "metrics.json").read_text())[split][task]
    return "{:.3f} [{:.3f}, {:.3f}]".format(score["score"], *score["interval"])


def test_yeze_runs_to_its_submissions_and_resumes(folder):
    data, out = polar_folder(folder / "data", (24, 10, 10), ("hin", "zho")), folder / "runs"
    backbones = ["--xlmr", tiny_backbone(folder / "a"), "--mdeberta", tiny_backbone(folder / "b", "deberta-v2")]
    argv = ["--small", "--data", data, f"--output_dir={out}", *backbones]
    table = run("reproduce_yeze.sh", folder, *argv)
    tasks = ("polardetect", "polartype", "polarmanifest")
    scores = [score_of(out / f"ensemble-{task}", "test", task) for task in tasks]
    assert ["Ensemble, 0.7 and 0.3", *scores, ".796 / .575 / .484"] in table
    assert [row[3] for row in table if row[:1] == ["Focal"]] == [score_of(out / "loss-focal", "validation", tasks[1])]
    for number, task in enumerate(tasks, 1):
        names = zipfile.ZipFile(out / f"submissions/{task}.zip").namelist()
        assert names == [f"subtask_{number}/pred_{lang}.csv" for lang in ("hin", "zho")]

    # What was made from a run that has since been trained again is made again, and nothing else.
    os.utime(out / "xlmr-polartype/run.json", (2**32, 2**32))
    assert [script for script, _ in steps_of("reproduce_yeze.sh", folder, *argv)] == ["ensemble"] * 3
    refused = shell("reproduce_yeze.sh", *argv[1:])
    assert refused.returncode == 1
    assert "xlmr-polardetect was made with other settings" in refused.stderr


def test_detests_runs_on_the_sample_through_every_ensemble(folder, monkeypatch):
    monkeypatch.setattr(forest, "TREES", 5)
    monkeypatch.setattr(grid_search, "FOLDS", 2)
    out = folder / "runs"
    argv = ["--small", "--output_dir", out, "--backbone", tiny_backbone(folder / "a")]
    table = run("reproduce_detests.sh", folder, *argv)
    assert {"svm, raw text", "forest, clean text", "lstm, raw text", "xlmr, context text"} < {r[0] for r in table if r}
    test = read_probabilities(out / "stack/probabilities")["test"]
    printed = [list(map(int, row[3:])) for row in table if row[:2] == ["Stacking, logistic regression", "test"]]
    assert printed == confusion_matrix(test.gold[:, 0], test.pred[:, 0]).tolist()
    with zipfile.ZipFile(out / "submissions/soft.zip") as archive:
        assert {item["id"] for item in json.loads(archive.read("polarkit_t1_hard_run1.json"))} == set(test.ids)


def test_the_full_recipes_have_the_papers_settings(folder):
    where = ["--data", folder, "--output_dir", folder / "runs"]
    runs = trainings(steps_of("reproduce_yeze.sh", folder, *where, "--translated", "de.jsonl"))
    runs |= trainings(steps_of("reproduce_detests.sh", folder, *where))
    assert len(runs) == 10 + 25
    for name, expected in {
        "xlmr-polartype": ("FacebookAI/xlm-roberta-large", 1e-5, 4, 32, "weighted", True),
        "mdeberta-polarmanifest": ("microsoft/mdeberta-v3-base", 2e-5, 5, 64, "weighted", True),
        "beto-clean": ("dccuchile/bert-base-spanish-wwm-cased", 5e-5, 10, 16, "bce", False),
        "adapter-raw": ("cardiffnlp/twitter-xlm-roberta-base-hate-spanish", 3e-5, 10, 32, "bce", False),
    }.items():
        args = runs[name]
        steps = args.learning_rate, args.num_train_epochs, args.per_device_train_batch_size
        assert (args.model, *steps, args.loss, args.refit) == expected
        assert args.layer_decay == args.head_lr_multiplier == 1


def test_the_stand_ins_cover_every_kind_and_contrast(folder):
    inputs = ["--polar", folder, "--convabuse", folder, "--word_vectors", "es.txt", "--backbones", "a b,c"]
    runs = trainings(steps_of("detests_standins.sh", folder, *inputs, "--output_dir", folder / "runs")).values()
    assert [args.model for args in runs if args.languages] == ["tfidf", "svm", "forest", "lstm", "a b", "c", "a b"]
    assert len({(args.task, args.targets, args.text_preparation, args.seed) for args in runs if args.targets}) == 18


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["--dat", "x"], "unknown option --dat"), (["--data"], "--data needs a value"), ([], "pass --data")],
)
def test_a_mistaken_option_gets_one_message(argv, message):
    done = shell("reproduce_detests.sh", *argv)
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: {message}")


def test_runs_of_one_task_give_a_mean_and_deviation(tmp_path, capsys):
    for seed, score in enumerate((0.5, 0.6, 0.7)):
        (tmp_path / f"seed{seed}").mkdir()
        scores = {"score": score, "metric": "F1", "by_language": {}}
        (tmp_path / f"seed{seed}/metrics.json").write_text(json.dumps({"test": {"stereotype": scores}}))
    results_table.main([str(tmp_path), "--row", "a|b", "seed*"])
    assert capsys.readouterr().out.splitlines()[2] == r"| a\|b | 0.600 ± 0.100 |"
    with pytest.raises(SystemExit, match="no finished run"):
        results_table.main([str(tmp_path), "--row", "a", "other*"])
