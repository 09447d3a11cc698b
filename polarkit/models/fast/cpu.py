"""Faster equivalents of stock modules on a CPU."""

import functools
from typing import Any

import torch
from torch import nn

from polarkit.models.fast.self_check import noise, noisy_linear, passes, relative_error

# oneDNN builds a kernel for each size of batch, which a narrower product does not repay.
ONEDNN_WIDTH = 128
# With only AVX2, MKL is a fifth faster.
ONEDNN_PROCESSORS = ("AVX512",)


class OneDnnLinear(nn.Linear):
    """torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD processors, and so runs at half speed."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or inputs.dtype != torch.float32:
            return super().forward(inputs)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


class FusedLinear(nn.Module):
    """For scoring alone: it can apply the GELU too, and holds a bf16 matrix in oneDNN's own layout."""

    def __init__(self, linear: nn.Linear, rows: int, gelu: bool = False) -> None:
        super().__init__()
        self.matrix = linear.weight.detach()
        # An fp32 matrix is mapped from its file, and a copy would double the memory in use.
        if self.matrix.dtype == torch.bfloat16:
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(self.matrix, rows)
        self.bias = linear.bias
        self.then: tuple[str, list, str] = ("gelu", [], "none") if gelu else ("none", [], "")

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.matrix, self.bias, *self.then)


class FastDropout(nn.Dropout):
    """Stands in for stock dropout, which on a CPU rivals the products in cost."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return dropout(inputs, self.p * self.training)


def dropout(inputs: torch.Tensor, share: float) -> torch.Tensor:
    """Spends 16 random bits on an element. Stock dropout spends 64, on one thread."""
    if not (0 < share < 1 and inputs.is_cpu):
        return nn.functional.dropout(inputs, share)
    words = torch.empty(inputs.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    bits = words.view(torch.int16)[: inputs.numel()].view(inputs.shape)
    kept = torch.ge(bits, round(share * 2**16) - 2**15, out=torch.empty(inputs.shape, dtype=inputs.dtype))
    return (inputs * kept).mul_(1 / (1 - share))


def has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


@functools.cache
def onednn_works(dtype: torch.dtype) -> bool:
    available = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ONEDNN_PROCESSORS
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    return available and passes("oneDNN's matrix product", lambda: _onednn_error(dtype), tolerance)


@torch.no_grad()
def _onednn_error(dtype: torch.dtype) -> float:
    linear, inputs = noisy_linear(ONEDNN_WIDTH, 48).to(dtype), noise(20, ONEDNN_WIDTH).to(dtype)
    with torch.autocast("cpu", enabled=False):
        fast = [FusedLinear(linear, len(inputs), gelu)(inputs) for gelu in (False, True)]
        return relative_error(fast, [linear(inputs), nn.functional.gelu(linear(inputs))])


def speed_up(model: nn.Module) -> None:
    """The new modules hold the same weights, so the model can still be trained, and saved as a stock one."""
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = FastDropout
        elif type(module) is nn.Linear and module.in_features >= ONEDNN_WIDTH and onednn_works(torch.float32):
            module.__class__ = OneDnnLinear


def fuse_for_inference(model: Any, rows: int) -> None:
    """Leave a model of BERT's family good only for scoring, in batches of about this many tokens."""
    suits = model.dtype == torch.float32 or (model.dtype == torch.bfloat16 and has_bf16())
    if not (suits and model.config.hidden_size >= ONEDNN_WIDTH and onednn_works(model.dtype)):
        return
    gelu = model.config.hidden_act == "gelu"
    for layer in model.base_model.encoder.layer:
        for name, module in list(layer.named_modules()):
            if isinstance(module, nn.Linear):
                layer.set_submodule(name, FusedLinear(module, rows, gelu and module is layer.intermediate.dense))
        if gelu:
            layer.intermediate.intermediate_act_fn = nn.Identity()
