"""Where one of torch's internals is gone, or has changed its meaning, the plain computation gives the same result."""

import numpy as np
import pytest
import torch
from running import predicted, probabilities, python, trained, weight_gap
from tiny import polar_folder, tiny_backbone

from polarkit.models.fast import clipping, cpu, cuda_graphs, self_check

CPU = torch.device("cpu")


def gone(*_, **__):
    raise AttributeError("renamed")


@pytest.fixture(autouse=True)
def forget_checks():
    def forget():
        for check in (cpu.onednn_works, clipping.works, cuda_graphs.works, self_check._decline):
            check.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    data, model = polar_folder(folder / "data", rows=(40, 8, 8)), tiny_backbone(folder / "model", hidden_size=128)
    # Every step is clipped at this norm.
    return {"task": "polartype", "data": data, "model": model, "max_steps": 6, "max_grad_norm": 0.01, "fp32": True}


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("run") / "run", **job)


@pytest.mark.parametrize("product", [gone, lambda inputs, weight, *_: inputs @ weight.T], ids=["gone", "wrong"])
def test_prediction_does_without_onednn(job, run, monkeypatch, capsys, forget_checks, onednn, product):
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("oneDNN is used only on x86")
    assert cpu.onednn_works(torch.float32)
    fast = probabilities(predicted(run, job["data"] / "test"))
    forget_checks()
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", product)
    np.testing.assert_allclose(probabilities(predicted(run, job["data"] / "test")), fast, atol=1e-5)
    assert capsys.readouterr().err.count("oneDNN's matrix product does not work here") == 1


@pytest.mark.parametrize("clip", [gone, lambda *_: None], ids=["gone", "ignored"])
def test_training_does_without_fused_clipping(job, run, tmp_path, monkeypatch, capsys, forget_checks, clip):
    assert clipping.works(CPU)
    forget_checks()
    monkeypatch.setattr(clipping, "clip_in_step", clip)
    assert weight_gap(trained(tmp_path, **job), run) < 1e-4
    assert capsys.readouterr().err.count("Fused gradient clipping does not work here") == 1


def test_without_a_gpu_the_triton_optimizer_is_declined(capsys):
    assert not cuda_graphs.works(CPU)
    assert "The AdamW kernel does not work here" in capsys.readouterr().err


def test_a_processor_that_cannot_be_asked_has_no_bf16(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert cpu.has_bf16() is False


def test_a_check_draws_none_of_a_runs_random_numbers(onednn):
    before = torch.get_rng_state()
    cpu.onednn_works(torch.float32)
    assert clipping.works(CPU)
    assert torch.equal(torch.get_rng_state(), before)


INTERPRETED = """
import torch, transformers
from polarkit.models.neural import attention, batches
for family in ("bert", "llama"):
    config = transformers.AutoConfig.for_model(family, hidden_size=32, num_attention_heads=2)
    print(attention.kernel_error(batches.Batcher(config, 0, 4096, packed=True), torch.device("cpu"), torch.float16))
"""


def test_the_gpu_kernel_matches_plain_attention_in_tritons_interpreter():
    pytest.importorskip("triton")
    errors = python("-c", INTERPRETED, TRITON_INTERPRET="1").stdout.split()
    assert len(errors) == 2 and max(map(float, errors)) < 0.002
