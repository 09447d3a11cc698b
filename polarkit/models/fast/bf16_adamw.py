"""bf16 copies of the layers' matrices, kept up to date by the optimizer itself.

Autocast rounds every matrix to bf16 in each step, and widens every gradient again. Here the step that updates an fp32
matrix also writes its rounded copy, and reads the gradient as it comes. The arithmetic is the same.
"""

# Triton would read annotations as types.
# mypy: allow-untyped-defs

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 2048


@triton.jit
def _adamw(
    weights, shadows, gradients, means, squares, step, rate, divisor, size,
    BETA1: tl.constexpr, BETA2: tl.constexpr, EPS: tl.constexpr, DECAY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists, count, lr = own < size, tl.load(step), tl.load(rate)
    gradient = tl.load(gradients + own, exists).to(tl.float32) * (1 / tl.load(divisor))
    mean = BETA1 * tl.load(means + own, exists) + (1 - BETA1) * gradient
    square = BETA2 * tl.load(squares + own, exists) + (1 - BETA2) * gradient * gradient
    spread = tl.sqrt(square * (1 / (1 - tl.exp(count * tl.log(BETA2))))) + EPS
    stride = lr / (1 - tl.exp(count * tl.log(BETA1)))
    weight = tl.load(weights + own, exists) * (1 - lr * DECAY) - stride * mean / spread
    tl.store(weights + own, weight, exists)
    tl.store(shadows + own, weight.to(shadows.dtype.element_ty), exists)
    tl.store(means + own, mean, exists)
    tl.store(squares + own, square, exists)


class ShadowedLinear(nn.Linear):
    """Multiplies by `shadow`, the bf16 copy of its matrix."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(inputs, self.shadow, self.bias)


@contextlib.contextmanager
def shadowed(layers: nn.Module, optimizer: Any) -> Iterator[None]:
    """Meanwhile the copies get the gradients. Those would add up in bf16, so a step must be one pass."""
    # LoRA's matrices are too small to repay a kernel each.
    own = [module for name, module in layers.named_modules() if "lora_" not in name]
    modules = [module for module in own if type(module) is nn.Linear and module.weight.requires_grad]
    groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    for module in modules:
        weight = module.weight
        module.__class__, module.shadow = ShadowedLinear, nn.Parameter(weight.detach().bfloat16())
        # In the stock optimizer's own form, so that either can continue the other's checkpoint.
        optimizer.state[weight] = optimizer.state[weight] or {
            "step": weight.new_zeros(()),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }

    def update(*_: Any) -> None:
        if modules:
            torch._foreach_add_([optimizer.state[module.weight]["step"] for module in modules], 1)
        for module in modules:
            weight, shadow = module.weight, module.shadow
            state, group = optimizer.state[weight], groups[weight]
            _adamw[(triton.cdiv(weight.numel(), BLOCK),)](
                *(weight, shadow, shadow.grad.contiguous(), state["exp_avg"], state["exp_avg_sq"], state["step"]),
                *(group["lr"], optimizer.grad_scale, weight.numel()),
                *(*group["betas"], group["eps"], group["weight_decay"], BLOCK),
                num_warps=8,
                enable_fp_fusion=True,
            )
            shadow.grad = None

    # The stock step passes over these matrices, since they have no gradient of their own.
    with optimizer.register_step_post_hook(update):
        yield
    for module in modules:
        module.__class__ = nn.Linear
        del module.shadow
