"""Attention that keeps packed texts apart on any device, and the test that admits the GPU kernel in its place."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from polarkit.models.fast import cpu
from polarkit.models.fast.self_check import passes, relative_error
from polarkit.models.neural.batches import Batcher
from polarkit.models.neural.devices import to_device
from polarkit.models.neural.families import is_bert, text_config
from polarkit.models.neural.tokens import Tokens

EVERYTHING = 2**30
# Before Ampere, Triton compiles the kernel without tensor cores. It would be right, and slow.
KERNEL_CAPABILITY = (8, 0)


class Reach(NamedTuple):
    """How many tokens of its own text a token sees on each side."""

    before: int = EVERYTHING
    after: int = EVERYTHING


WHOLE_TEXT = Reach()


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Any,
    dropout: float = 0.0,
    reach: Reach = WHOLE_TEXT,
    scale: float | None = None,
) -> torch.Tensor:
    """Takes and returns (tokens, heads, width). `layout` is a packed batch's: groups, or bounds for the kernel."""
    scale = scale or query.shape[-1] ** -0.5
    if isinstance(layout, dict):
        return _attend_in_groups(query, key, value, layout, dropout, reach, scale)
    from polarkit.models.fast import attention_kernel

    return attention_kernel.attend(query, key, value, layout, dropout, scale, *reach)


def _attend_in_groups(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    groups: dict[str, Any],
    dropout: float,
    reach: Reach,
    scale: float,
) -> torch.Tensor:
    sizes = [mask.numel() for mask in groups["masks"]]
    spread = (part.index_select(0, groups["spread"]).split(sizes) for part in (query, key, value))
    outputs = []
    for mask, *parts in zip(groups["masks"], *spread, strict=True):
        q, k, v = (part.unflatten(0, mask.shape).transpose(1, 2) for part in parts)
        visible = mask[:, None, None]
        if reach != WHOLE_TEXT:
            in_reach = mask.new_ones(mask.shape[1], mask.shape[1]).triu(-reach.before).tril(reach.after)
            # Padding sees the text whatever the reach, since a token that sees nothing has no finite gradient.
            visible = visible & (in_reach | ~visible.mT)
        if not q.is_cuda and (q.dtype == torch.bfloat16 or dropout):
            # The CPU's fused attention is slow on short texts in bf16, and has no dropout.
            scores = (q * scale) @ k.mT + torch.where(visible, 0.0, -torch.inf).to(q.dtype)
            output = cpu.dropout(scores.softmax(-1), dropout) @ v
        else:
            output = functional.scaled_dot_product_attention(q, k, v, visible, dropout, scale=scale)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, groups["collect"])


def kernel_error(batcher: Batcher, device: torch.device, dtype: torch.dtype, gradients: bool = True) -> float:
    """The kernel's largest relative distance from attention in groups, on texts that cross its tiles."""
    config = text_config(batcher.config)
    lengths = np.array([150, 64, 37, 30, 9, 1])
    tokens = Tokens(np.zeros(lengths.sum(), np.int32), lengths)
    bounds, groups = (to_device(replace(batcher, kernel=own).batch(tokens)["layout"], device) for own in (True, False))
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shape = (4, len(tokens.ids), config.num_attention_heads, width)
    *inputs, slope = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    query, key, value = (part.requires_grad_(gradients) for part in inputs)
    reach = WHOLE_TEXT if is_bert(config) else Reach(70, 3)
    fast = [attend(query.to(dtype), key.to(dtype), value.to(dtype), bounds, reach=reach).float()]
    plain = [attend(query, key, value, groups, reach=reach)]
    if gradients:
        for results in (fast, plain):
            results += torch.autograd.grad(results[0], inputs, slope)
    return relative_error(fast, plain)


def kernel_works(batcher: Batcher, device: torch.device, dtype: torch.dtype, gradients: bool) -> bool:
    """Odd head widths, and machines without Triton or a C compiler, each fail in their own way."""
    suits = dtype != torch.float32 and torch.cuda.get_device_capability(device) >= KERNEL_CAPABILITY
    return suits and passes(
        "The attention kernel", lambda: kernel_error(batcher, device, dtype, gradients), tolerance=0.02
    )
