"""Several real processes, through Accelerate's launcher, against one."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from running import ROOT, flags, losses, predicted, probabilities, python, read, stored, trained, weight_gap
from tiny import polar_folder, tiny_backbone

CONFIGS = ROOT / "accelerate_configs"
WATCHED_EXIT = """
import atexit, pathlib, train
threads = lambda: [name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")]
atexit.register(lambda: print(f"gloo threads left: {sum('gloo' in name for name in threads())}"))
train.main()
"""
FAILING_ALONE = """
import os, accelerate, torch, train
from polarkit.training.trainer import NetworkTrainer

def fail(*_):
    # From here on, the group behaves as NCCL's does.
    accelerate.PartialState().backend = "nccl"
    torch.distributed.destroy_process_group = lambda: print("rank 1 waits")
    raise torch.OutOfMemoryError

if os.environ["RANK"] == "1":
    NetworkTrainer.seed_step = fail
train.main()
"""


def launcher(config, *words):
    return ["-m", "accelerate.commands.launch", "--config_file", CONFIGS / f"{config}.yaml", *words]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def two_ranks(*words, **options):
    return python(*launcher("multi_cpu", "--main_process_port", free_port(), *words), **options)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    # A prime number of validation rows, fewer test rows than processes, and an epoch whose last step is one row.
    data = polar_folder(folder / "data", rows=(65, 37, 1), languages=["eng"])
    model = tiny_backbone(folder / "model", dropout=0.0, mlm_head=True)
    options = {"task": "polar", "data": data, "model": model, "mlm_weight": 0.1, "logging_steps": 1, "fp32": True}
    return {**options, "num_train_epochs": 2, "per_device_train_batch_size": 16, "max_tokens_per_batch": 50}


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("alone") / "run", **job)


def assert_same_run(run, alone):
    assert weight_gap(run, alone) < 1e-4
    np.testing.assert_allclose(losses(run), losses(alone), rtol=1e-4)
    for split in ("validation", "test"):
        assert stored(run, split).id.tolist() == stored(alone, split).id.tolist()
        np.testing.assert_allclose(probabilities(stored(run, split)), probabilities(stored(alone, split)), atol=1e-4)


def test_two_ranks_train_as_one_process_does(job, alone, tmp_path):
    done = two_ranks("train.py", *flags(**job, output_dir=tmp_path / "run"))
    assert "on 2 x cpu" in done.stderr
    assert_same_run(tmp_path / "run", alone)


@pytest.mark.parametrize("family", ["xlnet", "gemma3"])
def test_two_ranks_train_a_model_that_has_weights_which_no_text_reaches(job, tmp_path, family):
    options = job | {"model": tiny_backbone(tmp_path / "model", family, 0.0), "mlm_weight": None, "max_steps": 3}
    two_ranks("train.py", *flags(**options, output_dir=tmp_path / "run"))
    np.testing.assert_allclose(losses(tmp_path / "run"), losses(trained(tmp_path / "alone", **options)), rtol=1e-4)


def test_one_ranks_error_ends_the_job_though_leaving_the_group_would_wait_for_the_other(job, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_ALONE)
    done = two_ranks(
        tmp_path / "failing.py", *flags(**job, output_dir=tmp_path / "run"), check=False, PYTHONPATH=str(ROOT)
    )
    assert done.returncode and "error: Out of memory" in done.stderr and "rank 1 waits" not in done.stdout


def test_two_machines_train_as_one_process_does(job, alone, tmp_path):
    meeting = ["--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    nodes = []
    for rank in (0, 1):
        words = launcher("multi_node", *meeting, "--machine_rank", rank, "train.py")
        command = [sys.executable, *map(str, words), *flags(**job, output_dir=tmp_path / "run")]
        nodes.append(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
    said = [node.communicate(timeout=240)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], said
    assert "on 2 x cpu" in said[0]
    assert_same_run(tmp_path / "run", alone)


def test_early_stopping_ends_both_ranks_cleanly(job, tmp_path):
    # At this rate nothing changes, so no epoch beats the first.
    options = job | {"learning_rate": 1e-30, "num_train_epochs": 9, "patience": 1}
    (tmp_path / "watched.py").write_text(WATCHED_EXIT)
    done = two_ranks(tmp_path / "watched.py", *flags(**options, output_dir=tmp_path / "run"), PYTHONPATH=str(ROOT))
    # A thread of the process group that outlives the interpreter aborts the process, now and then.
    assert done.stdout.count("gloo threads left: 0") == 2
    assert len(read(tmp_path / "run", "history")["model"]["epochs"]) == 2


def test_a_loss_that_is_not_finite_ends_both_ranks(job, tmp_path):
    done = two_ranks("train.py", *flags(**job, learning_rate=1e30, output_dir=tmp_path / "run"), check=False)
    assert done.returncode
    assert "Training diverged" in done.stderr
    assert not list(tmp_path.rglob("*.safetensors"))


def test_two_ranks_predict_each_row_once_and_in_order(job, alone, tmp_path):
    source = job["data"] / "dev"
    done = two_ranks("predict.py", *flags(model=alone, input=source, output=tmp_path / "out.csv"))
    assert "among 2 processes" in done.stderr
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "out.csv"), predicted(alone, source), check_dtype=False, atol=1e-5
    )


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_signal_to_the_launcher_leaves_a_checkpoint(job, tmp_path, monkeypatch, send, number):
    monkeypatch.setenv("MKL_NUM_THREADS", "1")
    options = job | {"num_train_epochs": 999, "patience": 999, "output_dir": tmp_path}
    command = [sys.executable, *map(str, launcher("cpu", "train.py")), *flags(**options)]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True) as launched:
        assert any("Epoch 1:" in line for line in launched.stderr)
        send(launched.pid, number)
        assert "Stopped and saved" in launched.stderr.read()
    assert (tmp_path / "unfinished" / "progress" / "model.checkpoint").exists()


def test_a_bare_launch_uses_every_core():
    code = "from polarkit import distributed; distributed.use_all_cores(); import torch; print(torch.get_num_threads())"
    launched = python("-c", code, ACCELERATE_DYNAMO_BACKEND="NO")
    unlimited = python(
        "-c", "import os; del os.environ['OMP_NUM_THREADS']; import torch; print(torch.get_num_threads())"
    )
    assert launched.stdout == unlimited.stdout


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_config_as_its_name_says(path):
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(str(path))
    assert (config.distributed_type != "NO") == path.stem.startswith("multi")
    assert (config.num_machines > 1) == (path.stem == "multi_node")
    assert config.use_cpu == (path.stem == "cpu")
    assert config.mixed_precision == ("fp16" if path.stem == "t4" else None)
    assert config.gpu_ids == ("-1,-1" if path.stem == "multi_cpu" else None)


def test_a_probe_trains_in_the_main_process_and_predicts_in_all(job, tmp_path):
    options = {"task": "polar", "data": job["data"], "model": "probe", "backbone": job["model"]}
    two_ranks("train.py", *flags(**options, output_dir=tmp_path / "run"))
    scored = tmp_path / "scored.parquet"
    two_ranks("predict.py", *flags(model=tmp_path / "run", input=job["data"] / "dev", output=scored))
    wanted = probabilities(stored(trained(tmp_path / "alone", **options), "validation"))
    np.testing.assert_allclose(probabilities(pd.read_parquet(scored)), wanted, atol=1e-3)
