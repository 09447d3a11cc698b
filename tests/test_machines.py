"""Hardware and systems that the tests do not run on, as torch and the shell would report them."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from running import ROOT
from tiny import tiny_backbone

from polarkit import distributed
from polarkit.errors import UserError
from polarkit.models.neural import attention, devices
from polarkit.models.neural.backend import TorchBackend, load_model
from polarkit.models.neural.network import Network, choose_batcher
from polarkit.models.neural.scoring import text_outputs
from polarkit.models.neural.tokens import Tokens
from polarkit.training.memory import pass_budget

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
CAPABILITIES = {"V100": (7, 0), "T4": (7, 5), "A100": (8, 0)}


@pytest.fixture
def card(monkeypatch):
    def insert(name, gigabytes=16):
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_device_name": name,
            "get_device_capability": CAPABILITIES[name],
            "get_device_properties": SimpleNamespace(total_memory=gigabytes * 2**30),
            "get_arch_list": ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"],
            "is_bf16_supported": name == "A100",
        }
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
        monkeypatch.setattr(torch.version, "cuda", "13.0")

    return insert


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize("configured", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["T4", "A100"])
def test_bf16_is_chosen_only_for_a_card_that_has_it(card, monkeypatch, name, configured):
    card(name)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", configured)
    assert devices.training_precision(CUDA, 1024) == ("bf16" if name == "A100" and configured != "fp16" else "fp16")


@pytest.mark.parametrize("name", ["T4", "A100"])
def test_the_kernel_is_kept_off_a_card_before_ampere_even_if_it_is_right_there(card, monkeypatch, name):
    card(name)
    monkeypatch.setattr(attention, "kernel_error", lambda *_: 0.0)
    batcher = choose_batcher(transformers.BertConfig(), 0, CUDA, torch.float16, 512, fast=True, training=True)
    assert batcher.packed and batcher.kernel == (name == "A100")


def test_a_card_that_torch_has_no_code_for_is_refused_by_name(card):
    card("T4")
    devices.check_gpu.__wrapped__(CUDA)
    card("V100")
    with pytest.raises(UserError, match=r"no code for a V100\. Install a build"):
        devices.check_gpu.__wrapped__(CUDA)


@pytest.mark.parametrize(
    ("listed", "settings", "is_said"),
    [
        ("GPU 0: Tesla T4", {}, True),
        ("No devices found.", {}, False),
        ("GPU 0: Tesla T4", {"CUDA_VISIBLE_DEVICES": ""}, False),
        ("GPU 0: Tesla T4", {"CUDA_VISIBLE_DEVICES": "-1,-1"}, False),
        ("GPU 0: Tesla T4", {"ACCELERATE_USE_CPU": "True"}, False),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_mentioned(tmp_path, monkeypatch, capsys, listed, settings, is_said):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, value in {"PATH": program(tmp_path, "nvidia-smi", f"echo {listed}"), **settings}.items():
        monkeypatch.setenv(name, value)
    devices.check_gpu.__wrapped__(CPU)
    assert ("though there is a GPU" in capsys.readouterr().err) == is_said


def test_more_processes_than_gpus_are_refused(card, monkeypatch):
    card("T4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match=r"2 processes can't share 1 GPU\."):
        distributed.init_distributed()


def test_a_pass_is_smaller_on_a_smaller_card_and_larger_with_checkpointing(card):
    with torch.device("meta"):
        model = transformers.LlamaModel(transformers.LlamaConfig()).bfloat16().requires_grad_(False)
    budgets = []
    for gigabytes, checkpointing in [(8, False), (24, False), (80, False), (80, True)]:
        card("A100", gigabytes)
        budgets.append(pass_budget(model, CUDA, checkpointing))
    assert budgets == sorted(set(budgets)) and (budgets[0], budgets[-1]) == (256, 8192)


def test_apples_out_of_memory_error_gets_the_advice():
    with pytest.raises(UserError, match=r"Out of memory\. Do this\."), devices.memory_advice("Do this."):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB, other allocations: 1.1 MB)")


@pytest.mark.parametrize("family", ["xlm-roberta", "bert", "llama", "xlnet"])
def test_batches_for_apples_gpus_have_few_shapes_and_the_same_logits(tmp_path, family):
    model = load_model(tiny_backbone(tmp_path, family, pad_token_id=1, initializer_range=0.2)).eval()
    random = np.random.default_rng(0)
    tokens = Tokens.of([random.integers(3, 99, size) for size in random.integers(1, 65, 150)])
    few, any_shape = (
        choose_batcher(model.config, 1, torch.device(device), torch.float32, 512, fast=False, training=False)
        for device in ("mps", "cpu")
    )
    parts = few.split(np.arange(len(tokens)), tokens.lengths)
    rows, widths = map(set, zip(*(few.batch(tokens.take(part))["input_ids"].shape for part in parts), strict=True))
    assert rows <= {1, 2, 4, 8, 16, 32} and widths <= {32, 64}
    got, wanted = (text_outputs(TorchBackend(Network(model), batcher), tokens) for batcher in (few, any_shape))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.fixture
def checkout(tmp_path):
    """With nothing to install."""
    (tmp_path / "scripts").mkdir()
    (tmp_path / "requirements.txt").touch()
    shutil.copy(ROOT / ".python-version", tmp_path)
    return shutil.copy(ROOT / "scripts" / "install.sh", tmp_path / "scripts")


@pytest.mark.parametrize(
    ("system", "version"), [("Darwin x86_64", 15), ("Darwin arm64", 13), ("MINGW64_NT x86_64", "")]
)
def test_the_install_names_the_platforms_on_one_that_has_no_wheels(checkout, tmp_path, system, version):
    program(tmp_path, "sw_vers", f"echo {version}.1")
    path = program(tmp_path, "uname", f"echo {system}")
    done = subprocess.run([checkout], env={"PATH": path}, capture_output=True, text=True)
    assert done.returncode and "macOS 14 or later" in done.stderr and not (tmp_path / ".venv").exists()


def test_the_install_needs_no_ensurepip(checkout, tmp_path):
    import ensurepip

    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "ensurepip.py").write_text("raise SystemExit('No module named ensurepip')")
    # The wheel of pip that Python brings stands in for the package index.
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{ensurepip.__path__[0]}/_bundled", "PIP_NO_COMPILE": "0"}
    settings = {**os.environ, **offline, "PYTHON": sys.executable, "PYTHONPATH": str(tmp_path / "hidden")}
    subprocess.run([checkout], env=settings, check=True)
    assert (tmp_path / ".venv" / "installed-requirements.txt").exists()
