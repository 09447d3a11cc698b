"""Gradient clipping that needs no pass of its own: fused AdamW divides each gradient as it reads it."""

import functools
from collections.abc import Sequence

import torch

from polarkit.models.fast.self_check import noise, passes, relative_error


def clip_in_step(weights: Sequence[torch.Tensor], optimizer: torch.optim.AdamW, max_norm: float) -> None:
    # One call for each type stays on the fused path, and a norm in bf16 would have only three digits.
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    gradients = [[weight.grad for weight in weights if weight.dtype == dtype] for dtype in dtypes]
    norms = [norm for alike in gradients if alike for norm in torch._foreach_norm(alike, dtype=torch.float32)]
    # The slot is meant for fp16's loss scale, which is not in use here.
    optimizer.grad_scale = (torch.stack(norms).norm() / max_norm).clamp(min=1)


@functools.cache
def works(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and passes("Fused gradient clipping", lambda: _error(device), 1e-4)


def _error(device: torch.device) -> float:
    """Adam's step hardly depends on the gradient's scale, so its running mean is compared."""
    gradient, means = noise(64).to(device), []
    for fused in (True, False):
        weight = torch.nn.Parameter(torch.zeros_like(gradient))
        weight.grad, optimizer = gradient.clone(), torch.optim.AdamW([weight], fused=True)
        if fused:
            clip_in_step([weight], optimizer, 1.0)
        else:
            torch.nn.utils.clip_grad_norm_([weight], 1.0)
        optimizer.step()
        means.append(optimizer.state[weight]["exp_avg"])
    return relative_error(means[:1], means[1:])
