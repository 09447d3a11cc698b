"""Fused AdamW with a learning rate for each layer, and gradient clipping."""

import re
from collections import defaultdict
from typing import Any

import torch

from polarkit.models.fast import clipping
from polarkit.training.recipe import Recipe


def make_optimizer(model: Any, recipe: Recipe) -> torch.optim.AdamW:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    body = {id(weight) for weight in model.base_model.parameters()}
    layers = {name: int(found[1]) for name in trained if (found := re.search(r"\.(\d+)\.", name))}
    depth = max(layers.values(), default=0)
    groups = defaultdict(list)
    for name, weight in trained.items():
        if id(weight) not in body:
            scale = recipe.head_lr_multiplier
        elif name in layers or re.search("embed|wte|wpe", name):
            scale = recipe.layer_decay ** (depth - layers.get(name, -1))
        else:
            scale = 1.0
        # As in Trainer, biases and norms never decay.
        groups[recipe.learning_rate * scale, recipe.weight_decay * (weight.ndim > 1)].append(weight)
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
    if accelerator.scaler or not clipping.works(accelerator.device):
        accelerator.clip_grad_norm_(weights, max_norm)
    else:
        clipping.clip_in_step(weights, optimizer.optimizer, max_norm)
