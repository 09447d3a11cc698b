"""Fused AdamW with a rate for each layer, and clipping that needs no pass of its own."""

import argparse
import re
from collections import defaultdict
from typing import Any

import torch

from polarkit.models.devices import DTYPES


def make_optimizer(model: Any, args: argparse.Namespace) -> torch.optim.AdamW:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    body = {id(weight) for weight in model.base_model.parameters()}
    layers = {name: int(found[1]) for name in trained if (found := re.search(r"\.(\d+)\.", name))}
    depth = max(layers.values(), default=0)
    groups = defaultdict(list)
    for name, weight in trained.items():
        if id(weight) not in body:
            scale = args.head_lr_multiplier
        elif name in layers or re.search("embed|wte|wpe", name):
            scale = args.layer_decay ** (depth - layers.get(name, -1))
        else:
            scale = 1.0
        # As in Trainer, biases and norms never decay.
        groups[args.learning_rate * scale, args.weight_decay * (weight.ndim > 1)].append(weight)
    on_gpu = model.device.type == "cuda"
    return torch.optim.AdamW(
        [
            # A CUDA graph reads the rate from the device, where it can change between replays.
            {"params": weights, "peak": peak, "weight_decay": decay, "lr": weights[0].new_zeros(()) if on_gpu else 0.0}
            for (peak, decay), weights in groups.items()
        ],
        fused=True,
        capturable=on_gpu,
    )


def set_rates(optimizer: Any, factor: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(group["peak"] * factor)
        else:
            group["lr"] = group["peak"] * factor


def clip_gradients(accelerator: Any, model: Any, optimizer: Any, max_norm: float) -> None:
    weights = [weight for weight in model.parameters() if weight.grad is not None]
    if accelerator.scaler or accelerator.device.type not in ("cpu", "cuda"):
        accelerator.clip_grad_norm_(weights, max_norm)
    else:
        # One call for each type stays on the fused path, and a norm in bf16 would have only three digits.
        gradients = [[weight.grad for weight in weights if weight.dtype == dtype] for dtype in DTYPES.values()]
        norms = [norm for alike in gradients if alike for norm in torch._foreach_norm(alike, dtype=torch.float32)]
        # Fused AdamW divides the gradients by this as it reads them. The slot is fp16's, which is unused here.
        optimizer.optimizer.grad_scale = (torch.stack(norms).norm() / max_norm).clamp(min=1)
