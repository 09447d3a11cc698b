"""A run that is stopped, however and whenever, continues to the same weights."""

import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from running import trained
from tiny import polar_folder, tiny_backbone

from polarkit.training import checkpoint, workspace
from polarkit.training.monitor import Monitor
from polarkit.training.trainer import NetworkTrainer

# The full check is POLARKIT_KILLS=20.
KILLS = int(os.environ.get("POLARKIT_KILLS", "3"))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    data, model = polar_folder(folder / "data", rows=(60, 11, 5)), tiny_backbone(folder / "model", mlm_head=True)
    return {"task": "polar", "data": data, "model": model, "num_train_epochs": 3, "mlm_weight": 0.1, "save_steps": 3}


@pytest.fixture(scope="module")
def whole(job, tmp_path_factory):
    """What an undisturbed run writes, and how long it takes in a process like the disturbed ones."""
    run = tmp_path_factory.mktemp("whole") / "run"
    assert apart(run, job, "never") == 0
    return contents(run), float((run.parent / "seconds").read_text())


def contents(run):
    return {file.relative_to(run): file.read_bytes() for file in [*run.rglob("*.safetensors"), *run.rglob("*.parquet")]}


def disturbed(run, job, moment, number):
    """Runs in the child. `moment` is a step, a delay in seconds, or a place in the code."""
    torch.set_num_threads(1)

    def strike():
        os.kill(os.getpid(), number)

    check, save, replace = Monitor.record, checkpoint.save_file, Path.replace

    def at_step(monitor, step, *rest):
        # The loop has read the signals for this step already, so this one arrives in the next.
        due = check(monitor, step, *rest)
        if step + 1 == moment and isinstance(moment, int):
            strike()
        return due

    def in_checkpoint(tensors, path, notes):
        save(tensors, path, notes)
        if moment == "checkpoint" and '"step": 24' in notes["history"][:20]:
            os.truncate(path, 1000)
            strike()

    def in_publishing(path, target):
        replace(path, target)
        if moment == "publishing" and target == run / "metrics.json":
            strike()

    Monitor.record, checkpoint.save_file, Path.replace = at_step, in_checkpoint, in_publishing
    if isinstance(moment, float):
        threading.Timer(moment, strike).start()
    start = time.perf_counter()
    with (run.parent / "said").open("w") as said, contextlib.redirect_stderr(said):
        trained(run, **job)
    (run.parent / "seconds").write_text(str(time.perf_counter() - start))


def apart(run, job, moment, number=signal.SIGKILL):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "polarkit.training.trainer", "transformers.models.xlm_roberta.modeling_xlm_roberta"]
    )
    process = context.Process(target=disturbed, args=(run, job, moment, number))
    process.start()
    process.join(120)
    return process.exitcode


@pytest.mark.parametrize("moment", [20, "checkpoint", "publishing", *(f"random {seed}" for seed in range(KILLS))])
def test_a_killed_run_continues_bit_for_bit(job, whole, tmp_path, moment):
    run = tmp_path / "run"
    if str(moment).startswith("random"):
        moment = whole[1] * random.Random(moment).uniform(0.1, 1)
    assert apart(run, job, moment) == -signal.SIGKILL
    if not (run / "run.json").exists():
        assert apart(run, job, "never") == 0
        assert not (run / "unfinished").exists()
    assert contents(run) == whole[0]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_step_that_it_arrives_in(job, whole, tmp_path, number):
    job = job | {"save_steps": None}
    assert apart(tmp_path / "run", job, 22, number) == 128 + number
    assert apart(tmp_path / "run", job, "never") == 0
    assert "Continuing from step 22" in (tmp_path / "said").read_text()
    assert contents(tmp_path / "run") == whole[0]


def fill_the_disk_at(monkeypatch, count):
    save, calls = checkpoint.save_file, []

    def filling(tensors, path, notes):
        calls.append(path)
        save(tensors, path, notes)
        if len(calls) == count:
            os.truncate(path, 100)
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoint, "save_file", filling)


@pytest.mark.parametrize("options", [{"folds": 2}, {"refit": True}, {"lora": True}], ids=" ".join)
def test_a_full_disk_leaves_the_last_checkpoint_usable(job, tmp_path, monkeypatch, capsys, options):
    job = job | options | {"num_train_epochs": None, "max_steps": 20}
    wanted = contents(trained(tmp_path / "whole", **job))
    fill_the_disk_at(monkeypatch, 3 if "lora" in options else 9)
    with pytest.raises(SystemExit, match=r"No space left.*same command"):
        trained(tmp_path / "run", **job)
    assert contents(trained(tmp_path / "run", **job)) == wanted
    assert "Continuing from step 6" in capsys.readouterr().err


def test_changed_settings_and_data_are_refused_by_name(job, tmp_path, monkeypatch):
    fill_the_disk_at(monkeypatch, 2)
    with pytest.raises(SystemExit):
        trained(tmp_path / "run", **job)
    with pytest.raises(SystemExit, match="--seed was 42 and is now 1"):
        trained(tmp_path / "run", **job, seed=1)
    with pytest.raises(SystemExit, match="the data has changed"):
        trained(tmp_path / "run", **job | {"data": polar_folder(tmp_path / "data", rows=(60, 11, 5), seed=1)})
    assert list(tmp_path.rglob("*.checkpoint"))
    assert (trained(tmp_path / "run", **job, seed=1, overwrite_output_dir=True) / "run.json").exists()


def test_a_backbone_may_move_but_not_change(job, whole, tmp_path, monkeypatch, capsys):
    fill_the_disk_at(monkeypatch, 2)
    with pytest.raises(SystemExit):
        trained(tmp_path / "run", **job)
    other = tiny_backbone(tmp_path / "other" / "model", mlm_head=True, initializer_range=0.1)
    with pytest.raises(SystemExit, match=r"--model was model .* and is now model"):
        trained(tmp_path / "run", **job | {"model": other})
    trained(tmp_path / "run", **job | {"model": shutil.copytree(job["model"], tmp_path / "moved" / "model")})
    assert "Continuing from step 3" in capsys.readouterr().err


def test_a_kill_before_the_tidying_up_does_not_cost_the_next_run_its_weights(job, tmp_path, monkeypatch):
    job = job | {"max_steps": 2, "folds": 2, "overwrite_output_dir": True}
    with monkeypatch.context() as killed:
        killed.setattr(workspace.Workspace, "_release", lambda own: own._lock.release())
        wanted = contents(trained(tmp_path / "run", **job))
    assert contents(trained(tmp_path / "run", **job)) == wanted


def test_a_stop_during_the_last_scoring_costs_no_training(job, tmp_path, monkeypatch, capsys):
    job = job | {"max_steps": 5, "save_steps": None}
    wanted = contents(trained(tmp_path / "whole", **job))
    with monkeypatch.context() as stopped, pytest.raises(SystemExit):
        stopped.setattr("polarkit.training.monitor.LAST_CHECKPOINT_SECONDS", 0)
        stopped.setattr(NetworkTrainer, "finish", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        trained(tmp_path / "run", **job)
    assert contents(trained(tmp_path / "run", **job)) == wanted
    assert "Continuing from step 5 of 5" in capsys.readouterr().err
