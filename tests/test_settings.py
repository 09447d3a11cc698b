"""Settings: how defaults are resolved, and that a new one never strands older work."""

import dataclasses
import json
import sys

import numpy as np
import pytest
from polarkit.ensemble import ensemble
from polarkit.train import parse_args, train
from running import ROOT, read

from polarkit.errors import UserError
from polarkit.registry import MODEL_KINDS
from polarkit.settings.config import TrainConfig
from polarkit.settings.fields import from_keywords
from polarkit.tasks import TASKS
from polarkit.training import estimators
from polarkit.training.recipe import resolve_defaults

JOB = {"task": "polardetect", "data": ROOT / "examples" / "sample", "languages": "eng", "model": "tfidf"}
POLAR = np.full(70_000, 35)
NAMES = ("tokens_per_step", "num_train_epochs", "learning_rate", "layer_decay", "head_lr_multiplier", "mlm_weight")


@pytest.mark.parametrize(
    ("given", "task", "width", "lengths", "wanted"),
    [
        ({}, "polar", 1024, POLAR, (4096, 5, 7e-5, 0.93, 3, 0.1)),
        ({}, "polartype", 1024, POLAR, (4096, 4, 6e-5, 0.93, 3, 0.1)),
        ({"lora": True}, "polartype", 1024, POLAR, (4096, 4, 5e-4, 1, 1, 0)),
        # 8 rows are 280 tokens. The rate is 6e-5 * n * n * sqrt(256 / 4096), where n = 1024 / 384.
        ({}, "polartype", 384, POLAR[:200], (256, 8, 1.1e-4, 0.93, 3, 0)),
        ({"model": "lstm"}, "stereotype", 128, POLAR[:200], (256, 15, 2e-3, 1, 1, 0)),
        (
            {"model": "lstm", "learning_rate": 0.5, "layer_decay": 0},
            "stereotype",
            128,
            POLAR[:200],
            (256, 15, 0.5, 0, 1, 0),
        ),
    ],
)
def test_the_recipe_follows_from_the_user_the_kind_the_model_and_the_data(given, task, width, lengths, wanted):
    config = TrainConfig(**given)
    defaults = MODEL_KINDS[given.get("model", "transformer")].recipe_defaults
    recipe = resolve_defaults(config, defaults, TASKS[task], width, True, lengths)
    assert tuple(getattr(recipe, name) for name in NAMES) == wanted
    assert config == TrainConfig(**given)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.learning_rate = 1


def test_flags_and_keywords_make_the_same_settings():
    words = "--labels a,b --bf16 --train_on_dev --no_fast_path --no-torch_compile --folds 3 --report_to x y"
    keywords = {"labels": ["a", "b"], "bf16": True, "train_on_dev": True, "no_fast_path": True, "torch_compile": False}
    config = from_keywords(TrainConfig, keywords | {"folds": np.int64(3), "report_to": ["x", "y"]})
    assert config == from_keywords(TrainConfig, vars(parse_args(words.split())))
    assert (config.precision, config.refit, config.fast_path, config.folds) == ("bf16", True, False, 3)


def forget(path, names, key=None):
    """As if the work had been saved before these settings existed."""
    saved = json.loads(path.read_text())
    for name in names:
        del (saved[key] if key else saved)[name]
    path.write_text(json.dumps(saved))


def test_a_run_from_before_a_setting_existed_is_continued_unless_that_is_now_given(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as interrupted, pytest.raises(SystemExit):
        interrupted.setattr(estimators, "log_main", lambda message: "fold 2" in message and sys.exit(1))
        train(**JOB, folds=2, output_dir=tmp_path)
    # One has a plain default, and the other's is derived.
    forget(tmp_path / "unfinished" / "settings.json", ["seed", "loss"])
    with pytest.raises(UserError, match="--seed was None and is now 7"):
        train(**JOB, folds=2, seed=7, output_dir=tmp_path)
    train(**JOB, folds=2, output_dir=tmp_path)
    said = capsys.readouterr().err
    assert "fold 2" in said and "fold 1" not in said


def test_work_from_before_a_setting_existed_is_pushed(tmp_path, hub):
    run = train(**JOB, output_dir=tmp_path / "run")
    forget(run / "run.json", ["seed", "loss"], "flags")
    train(**JOB, output_dir=run, push_to_hub=True, hub_model_id="alice/run")
    both = ensemble(["alice/run"], output_dir=tmp_path / "both")
    forget(both / "ensemble.json", ["thresholds", "license"], "flags")
    ensemble(["alice/run"], output_dir=both, push_to_hub=True, hub_model_id="alice/both")
    assert read(ensemble(["alice/both"], output_dir=tmp_path / "again"), "ensemble")["task"] == "polardetect"


def test_a_run_whose_release_derived_other_defaults_is_pushed_but_not_under_other_flags(tmp_path, hub, capsys):
    run = train(**JOB, output_dir=tmp_path)
    record = read(run, "run")
    record["versions"]["polarkit"], record["flags"]["loss"] = "0.3.0", "bce"
    (run / "run.json").write_text(json.dumps(record))
    push = {"output_dir": run, "push_to_hub": True, "hub_model_id": "alice/run"}
    with pytest.raises(UserError, match="--loss was bce and is now focal"):
        train(**JOB, **push, loss="focal")
    train(**JOB, **push)
    assert "Pushed alice/run@" in capsys.readouterr().out
