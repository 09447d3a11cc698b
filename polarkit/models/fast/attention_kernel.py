"""Attention over packed texts on a GPU, in Triton.

Flash attention gives every text a tile of 128 tokens, and a post has about 35. Here a tile runs across neighbouring
texts, and a mask keeps them apart. `bounds` holds the start and the end of each token's text. Within it, a token
sees at most `before` tokens on its left and `after` on its right, as causal attention and sliding windows need.

The kernels' arguments have no annotations that Triton could read as types.
"""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 64


@triton.jit
def _tile(base, tokens, head, size, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to one head's vectors for some tokens, and which of them exist."""
    return base + (tokens[:, None] * HEADS + head) * WIDTH + tl.arange(0, WIDTH)[None, :], tokens[:, None] < size


@triton.jit
def _load(base, tokens, head, size, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    pointers, exists = _tile(base, tokens, head, size, HEADS, WIDTH)
    return tl.load(pointers, exists, 0.0)


@triton.jit
def _store(base, values, tokens, head, size, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    pointers, exists = _tile(base, tokens, head, size, HEADS, WIDTH)
    tl.store(pointers, values.to(base.dtype.element_ty), exists)


@triton.jit
def _reach(bounds, size, before, after, TILE: tl.constexpr):
    """This program's tokens, the span that each one reaches, and the span that they reach together."""
    own = tl.program_id(0) * TILE + tl.arange(0, TILE)
    starts = tl.maximum(tl.load(bounds + own, own < size, size), own - before)
    ends = tl.minimum(tl.load(bounds + size + own, own < size, 0), own + after + 1)
    return own, starts[:, None], ends[:, None], tl.min(starts), tl.max(ends)


@triton.jit
def _dropped(values, seed, queries, keys, head, HEADS: tl.constexpr, DROPOUT: tl.constexpr):
    """Dropout that the backward pass can repeat. Philox would cost more than the attention, so this is a hash."""
    if DROPOUT > 0:
        bits = ((queries * HEADS + head).to(tl.uint32) * 0x2C9277B5 + tl.load(seed).to(tl.uint32)) ^ (
            keys.to(tl.uint32) * 0x61C88647
        )
        bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
        bits = (bits ^ (bits >> 15)) * 0x735A2D97
        values = tl.where((bits >> 8).to(tl.float32) >= DROPOUT * 16777216, values * (1 / (1 - DROPOUT)), 0.0)
    return values


@triton.jit(do_not_specialize=["size", "before", "after"])
def _forward(
    query, key, value, bounds, seed, output, log_sums, size, before, after,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    own, starts, ends, first, last = _reach(bounds, size, before, after, TILE)
    q = _load(query, own, head, size, HEADS, WIDTH)
    top = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(first, last, TILE):
        other = start + tl.arange(0, TILE)
        scores = tl.dot(q, tl.trans(_load(key, other, head, size, HEADS, WIDTH))) * SCALE
        scores = tl.where((other[None, :] >= starts) & (other[None, :] < ends), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - new_top[:, None])
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        weights = _dropped(weights, seed, own[:, None], other[None, :], head, HEADS, DROPOUT)
        mixed = tl.dot(weights.to(q.dtype), _load(value, other, head, size, HEADS, WIDTH), mixed * shrink[:, None])
        top = new_top
    total = tl.where(own < size, total, 1.0)
    _store(output, mixed / total[:, None], own, head, size, HEADS, WIDTH)
    tl.store(log_sums + head * size + own, top + tl.log(total), own < size)


@triton.jit(do_not_specialize=["size", "before", "after"])
def _backward(
    query, key, value, bounds, seed, log_sums, d_output, drifts, d_query, d_key, d_value, size, before, after,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program takes its tokens first as keys and then as queries, so no two programs write to one place."""
    head = tl.program_id(1)
    # A key is seen from the side opposite to the one that a query sees.
    own, starts, ends, first, last = _reach(bounds, size, after, before, TILE)
    k = _load(key, own, head, size, HEADS, WIDTH)
    v = _load(value, own, head, size, HEADS, WIDTH)
    dk = tl.zeros([TILE, WIDTH], tl.float32)
    dv = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(first, last, TILE):
        other = start + tl.arange(0, TILE)
        q = _load(query, other, head, size, HEADS, WIDTH)
        do = _load(d_output, other, head, size, HEADS, WIDTH)
        scores = tl.dot(k, tl.trans(q)) * SCALE - tl.load(log_sums + head * size + other, other < size, 0.0)[None, :]
        weights = tl.exp(tl.where((other[None, :] >= starts) & (other[None, :] < ends), scores, float("-inf")))
        kept = _dropped(weights, seed, other[None, :], own[:, None], head, HEADS, DROPOUT)
        dv = tl.dot(kept.to(q.dtype), do, dv)
        drift = tl.load(drifts + head * size + other, other < size, 0.0)
        dk = tl.dot((kept * tl.dot(v, tl.trans(do)) - weights * drift[None, :]).to(q.dtype), q, dk)
    _store(d_key, dk * SCALE, own, head, size, HEADS, WIDTH)
    _store(d_value, dv, own, head, size, HEADS, WIDTH)

    own, starts, ends, first, last = _reach(bounds, size, before, after, TILE)
    q = _load(query, own, head, size, HEADS, WIDTH)
    do = _load(d_output, own, head, size, HEADS, WIDTH)
    log_sum = tl.load(log_sums + head * size + own, own < size, 0.0)[:, None]
    own_drift = tl.load(drifts + head * size + own, own < size, 0.0)[:, None]
    dq = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(first, last, TILE):
        other = start + tl.arange(0, TILE)
        k = _load(key, other, head, size, HEADS, WIDTH)
        v = _load(value, other, head, size, HEADS, WIDTH)
        scores = tl.dot(q, tl.trans(k)) * SCALE - log_sum
        weights = tl.exp(tl.where((other[None, :] >= starts) & (other[None, :] < ends), scores, float("-inf")))
        kept = _dropped(weights, seed, own[:, None], other[None, :], head, HEADS, DROPOUT)
        dq = tl.dot((kept * tl.dot(do, tl.trans(v)) - weights * own_drift).to(q.dtype), k, dq)
    _store(d_query, dq * SCALE, own, head, size, HEADS, WIDTH)


def _launch(kernel: Any, dropout: float, scale: float, before: int, after: int, *tensors: torch.Tensor) -> None:
    size, heads, width = tensors[0].shape
    inputs = [tensor.contiguous() for tensor in tensors]
    # Triton is changing its default for fusion, and warns of that unless it is stated.
    kernel[triton.cdiv(size, TILE), heads](
        *inputs, size, before, after, heads, width, scale, dropout, TILE, num_stages=1, enable_fp_fusion=True
    )


def _outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)


def _gradients(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape), query.new_empty(query.shape)


@torch.library.custom_op("polarkit::attend", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, seed: Tensor,
    dropout: float, scale: float, before: int, after: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    outputs = _outputs(query)
    _launch(_forward, dropout, scale, before, after, query, key, value, bounds, seed, *outputs)
    return outputs


@torch.library.custom_op("polarkit::attend_backward", mutates_args=())
def _attend_backward(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, seed: Tensor,
    log_sums: Tensor, d_output: Tensor, drifts: Tensor, dropout: float, scale: float, before: int, after: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    gradients = _gradients(query)
    tensors = (query, key, value, bounds, seed, log_sums, d_output, drifts, *gradients)
    _launch(_backward, dropout, scale, before, after, *tensors)
    return gradients


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.settings = inputs[:5], inputs[5:]
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, output, log_sums = ctx.saved_tensors
    # The share of each query's gradient that the softmax's normalisation takes back.
    drifts = (output.float() * d_output.float()).sum(-1).T.contiguous()
    return *_attend_backward(*inputs, log_sums, d_output, drifts, *ctx.settings), *[None] * 6


_attend.register_fake(_outputs)
_attend_backward.register_fake(_gradients)
_attend.register_autograd(_differentiate, setup_context=_remember)


def attend(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, dropout: float, scale: float, before: int, after: int
) -> Tensor:
    """Takes and returns (tokens, heads, width)."""
    # The seed is drawn on the device, so that a replayed CUDA graph gets a new one. Without dropout it is never read.
    seed = torch.randint(2**31 - 1, (1,), device=query.device, dtype=torch.int32) if dropout else bounds
    return _attend(query, key, value, bounds, seed, dropout, scale, before, after)[0]
