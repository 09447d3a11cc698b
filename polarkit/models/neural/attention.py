"""Attention that keeps packed texts apart on any device, and the test that admits the GPU kernel in its place."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from polarkit.models.fast.self_check import passes, relative_error
from polarkit.models.neural.batches import Batcher
from polarkit.models.neural.devices import to_device
from polarkit.models.neural.tokens import Tokens


def attend_in_groups(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, groups: dict[str, Any], dropout: torch.nn.Dropout
) -> torch.Tensor:
    """Takes and returns (tokens, heads, width)."""
    sizes = [mask.numel() for mask in groups["masks"]]
    spread = (part.index_select(0, groups["spread"]).split(sizes) for part in (query, key, value))
    outputs = []
    for mask, *parts in zip(groups["masks"], *spread, strict=True):
        q, k, v = (part.unflatten(0, mask.shape).transpose(1, 2) for part in parts)
        visible = mask[:, None, None]
        if not q.is_cuda and (q.dtype == torch.bfloat16 or (dropout.training and dropout.p)):
            # The CPU's fused attention is slow on short texts in bf16, and has no dropout.
            scores = (q * q.shape[-1] ** -0.5) @ k.mT + torch.where(visible, 0.0, -torch.inf).to(q.dtype)
            output = dropout(scores.softmax(-1)) @ v
        else:
            output = functional.scaled_dot_product_attention(q, k, v, visible, dropout.p * dropout.training)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, groups["collect"])


def kernel_error(batcher: Batcher, device: torch.device, dtype: torch.dtype, gradients: bool = True) -> float:
    """The kernel's largest relative distance from `attend_in_groups`, on texts that cross its tiles."""
    from polarkit.models.fast.attention_kernel import attend

    config = batcher.config
    lengths = np.array([150, 64, 37, 30, 9, 1])
    tokens = Tokens(np.zeros(lengths.sum(), np.int32), lengths)
    bounds = to_device(replace(batcher, kernel=True).batch(tokens)["bounds"], device)
    groups = to_device(replace(batcher, kernel=False).batch(tokens)["groups"], device)
    shape = (4, len(tokens.ids), config.num_attention_heads, config.hidden_size // config.num_attention_heads)
    *inputs, slope = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    query, key, value = (part.requires_grad_(gradients) for part in inputs)
    fast = [attend(query.to(dtype), key.to(dtype), value.to(dtype), bounds, 0.0).float()]
    plain = [attend_in_groups(query, key, value, groups, torch.nn.Dropout(0.0))]
    if gradients:
        for results in (fast, plain):
            results += torch.autograd.grad(results[0], inputs, slope)
    return relative_error(fast, plain)


def kernel_works(batcher: Batcher, device: torch.device, dtype: torch.dtype, gradients: bool) -> bool:
    """Older cards, odd head widths and machines without Triton or a C compiler each fail in their own way."""
    return dtype != torch.float32 and passes(
        "The attention kernel", lambda: kernel_error(batcher, device, dtype, gradients), tolerance=0.02
    )
