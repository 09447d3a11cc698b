"""The GPU's fast path against the plain one."""

import numpy as np
import pytest
import torch
from running import flags, losses, predicted, probabilities, python, read, stored, trained, weight_gap
from tiny import polar_folder, tiny_backbone

from polarkit.errors import UserError
from polarkit.models.fast import clipping, cuda_graphs
from polarkit.models.neural import attention
from polarkit.models.neural.batches import Batcher
from polarkit.training.monitor import Monitor

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = torch.device("cuda")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    model = tiny_backbone(folder / "model", dropout=0.0, mlm_head=True, hidden_size=128)
    options = {"task": "polar", "data": polar_folder(folder / "data"), "model": model, "learning_rate": 3e-4}
    return {**options, "max_steps": 40, "logging_steps": 1, "tokens_per_step": 256}


@pytest.mark.parametrize(("family", "width"), [("bert", 32), ("bert", 64), ("llama", 128), ("gemma3_text", 256)])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.01), (torch.float16, 0.002)])
def test_the_kernel_matches_attention_in_fp32(family, width, dtype, limit):
    from transformers import AutoConfig

    config = AutoConfig.for_model(family, hidden_size=2 * width, num_attention_heads=2)
    batcher = Batcher(config, 0, 4096, packed=True)
    assert attention.kernel_error(batcher, CUDA, dtype) < limit


def test_the_kernels_dropout_is_fair_and_repeats_in_the_backward_pass():
    attend = attention.attend
    bounds = torch.tensor([[0] * 40 + [40] * 24, [40] * 40 + [64] * 24], dtype=torch.int32, device=CUDA)
    together = bounds[0, :, None] == bounds[0]
    *inputs, slope = torch.randn(4, 64, 16, 64, device=CUDA, dtype=torch.float16)
    # With the identity for values, the output is the attention matrix itself.
    identity = torch.eye(64, device=CUDA, dtype=torch.float16)[:, None].expand(64, 16, 64)
    torch.manual_seed(0)
    kept = attend(0 * slope, slope, identity, bounds, 0.25).transpose(0, 1) > 0
    assert kept[:, together].float().mean().item() == pytest.approx(0.75, abs=0.01)
    query, key, value = (part.requires_grad_() for part in inputs)
    torch.manual_seed(0)
    fast = attend(query, key, value, bounds, 0.25)
    weights = (torch.einsum("qhd,khd->hqk", query, key) / 8).masked_fill(~together, -torch.inf).softmax(-1)
    plain = torch.einsum("hqk,khd->qhd", weights * kept / 0.75, value)
    got, wanted = ([output, *torch.autograd.grad(output, inputs, slope)] for output in (fast, plain))
    torch.testing.assert_close(got, wanted, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mlm_weight": 0.1},
        {"lora": True},
        {"fp16": True},
        {"gradient_checkpointing": True},
        {"tokens_per_step": None, "per_device_train_batch_size": 16},
        {"tokens_per_step": None, "per_device_train_batch_size": 16, "torch_compile": True},
    ],
    ids=" ".join,
)
def test_the_fast_path_follows_the_plain_loss_curve(job, tmp_path, capsys, options):
    fast = trained(tmp_path / "fast", **job | options)
    assert ("CUDA graphs" in capsys.readouterr().err) == (not {"fp16", "gradient_checkpointing"} & set(options))
    plain = trained(tmp_path / "plain", **job | options | {"fp16": None}, no_fast_path=True, fp32=True)
    np.testing.assert_allclose(losses(fast), losses(plain), rtol=0.02)


@pytest.mark.parametrize(
    ("family", "lora"), [("modernbert", None), ("gemma3", None), ("gemma3", True), ("qwen3", True), ("phi3", True)]
)
def test_modernbert_and_the_decoders_follow_the_plain_loss_curve(job, tmp_path, capsys, family, lora):
    options = job | {"model": tiny_backbone(tmp_path / "model", family, dropout=0.0), "lora": lora, "max_steps": 20}
    fast = trained(tmp_path / "fast", **options)
    assert "with packed batches." in capsys.readouterr().err
    plain = trained(tmp_path / "plain", **options, no_fast_path=True, fp32=True)
    np.testing.assert_allclose(losses(fast), losses(plain), rtol=0.02)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_large_model_is_predicted_in_the_precision_that_it_was_saved_in(job, tmp_path, monkeypatch, precision):
    monkeypatch.setattr("polarkit.training.memory.LARGE", 0)
    options = job | {"model": tiny_backbone(tmp_path / "model", "qwen3"), "lora": True, precision: True}
    run = trained(tmp_path / "run", **options)
    assert read(run, "config")["dtype"] == {"bf16": "bfloat16", "fp16": "float16"}[precision]
    np.testing.assert_allclose(
        probabilities(predicted(run, job["data"] / "test")), probabilities(stored(run)), atol=1e-6
    )


def test_the_config_for_cpu_processes_leaves_the_gpu_alone(job, tmp_path):
    launch = ["-m", "accelerate.commands.launch", "--config_file", "accelerate_configs/multi_cpu.yaml", "train.py"]
    assert "on 2 x cpu" in python(*launch, *flags(**job | {"max_steps": 2}, output_dir=tmp_path / "run")).stderr


def test_the_fused_optimizer_steps_pass_their_checks():
    assert clipping.works(CUDA) and cuda_graphs.adamw_error(CUDA) < 0.02


def test_a_run_continues_from_a_checkpoint_taken_between_replays(job, tmp_path, monkeypatch):
    job = job | {"model": tiny_backbone(tmp_path / "model", hidden_size=128), "save_steps": 10}
    whole = trained(tmp_path / "whole", **job)
    record = Monitor.record

    def fail_late(monitor, step, *rest):
        if step == 25:
            raise UserError("pre-empted")
        return record(monitor, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="pre-empted"):
        patch.setattr(Monitor, "record", fail_late)
        trained(tmp_path / "cut", **job)
    assert weight_gap(whole, trained(tmp_path / "cut", **job)) < 1e-4


@pytest.mark.parametrize("family", ["xlm-roberta", "bert", "deberta-v2", "llama"])
def test_prediction_repeats_the_stored_probabilities_and_is_near_fp32(job, tmp_path, family):
    run = trained(tmp_path / "run", **job | {"model": tiny_backbone(tmp_path / "model", family, hidden_size=32)})
    assert read(run, "run")["flags"]["precision"] in ("bf16", "fp16")
    half, exact = (probabilities(predicted(run, job["data"] / "test", fp32=fp32)) for fp32 in (None, True))
    np.testing.assert_allclose(half, probabilities(stored(run)), atol=1e-6)
    np.testing.assert_allclose(half, exact, atol=0.01)


def test_shadowed_matrices_take_the_stock_optimizers_steps():
    from polarkit.models.fast.bf16_adamw import shadowed

    layer, twin = torch.nn.Linear(70, 50, bias=False, device=CUDA), torch.nn.Linear(70, 50, bias=False, device=CUDA)
    twin.load_state_dict(layer.state_dict())
    ours, stock = (
        torch.optim.AdamW(own.parameters(), torch.tensor(1e-2, device=CUDA), fused=True, capturable=True)
        for own in (layer, twin)
    )
    ours.grad_scale = torch.tensor(2.0, device=CUDA)
    with shadowed(layer, ours):
        for _ in range(20):
            layer.shadow.grad = torch.randn_like(layer.shadow)
            twin.weight.grad = layer.shadow.grad.float() / 2
            ours.step()
            stock.step()
        assert torch.equal(layer.shadow, layer.weight.bfloat16())
    torch.testing.assert_close(layer.state_dict(), twin.state_dict(), atol=2e-5, rtol=0)


def test_a_probe_gives_on_the_fast_path_what_it_gives_in_fp32(job, tmp_path):
    options = {"task": "polar", "data": job["data"], "model": "probe", "backbone": job["model"]}
    fast, plain = trained(tmp_path / "fast", **options), trained(tmp_path / "plain", **options, fp32=True)
    np.testing.assert_allclose(probabilities(stored(fast)), probabilities(stored(plain)), atol=0.03)
    table = predicted(fast, job["data"] / "test")
    np.testing.assert_allclose(probabilities(table), probabilities(stored(fast)), atol=0.01)
