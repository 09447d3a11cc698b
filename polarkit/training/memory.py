"""Fitting a model's training into its device's memory."""

import math
from typing import Any

import torch

from polarkit.models.neural.families import depth_times_width, layer_weights

# The most tokens in one forward and backward pass. A larger step accumulates.
GPU_BUDGET, CPU_BUDGET, SMALLEST_BUDGET = 8192, 2048, 256
# From this many weights, a frozen backbone is kept, and saved, in half precision.
LARGE = 5e8
# What a token leaves for the backward pass, for each unit of a model's width in each layer.
ACTIVATION_BYTES, CHECKPOINTED_BYTES = 80, 8
# A gradient and AdamW's two moments in fp32, and a copy in half precision.
TRAINING_BYTES = 14
# The rest is for CUDA itself, and for the gaps between blocks.
USABLE = 0.85


def base_dtype(config: Any, precision: torch.dtype, frozen: bool) -> torch.dtype:
    """The products round a frozen matrix to `precision` in any case, so nothing is lost by holding it so."""
    return precision if frozen and layer_weights(config) > LARGE else torch.float32


def pass_budget(model: Any, device: torch.device, checkpointing: bool) -> int:
    """It follows from the size of the card, and not from what is free, so that a run can be repeated."""
    if device.type != "cuda":
        return CPU_BUDGET
    fixed = sum(weight.nbytes + TRAINING_BYTES * weight.numel() * weight.requires_grad for weight in model.parameters())
    room = USABLE * torch.cuda.get_device_properties(device).total_memory - fixed
    tokens = room / ((CHECKPOINTED_BYTES if checkpointing else ACTIVATION_BYTES) * depth_times_width(model.config))
    return min(GPU_BUDGET, 2 ** int(math.log2(max(tokens, SMALLEST_BUDGET))))
