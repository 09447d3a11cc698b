"""Replaying a whole training step as a CUDA graph. On short posts, launching its kernels takes longer than they do."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from polarkit.models.fast import clipping
from polarkit.models.fast.self_check import noise, noisy_linear, passes, relative_error

Step = Callable[[list[dict[str, Any]]], torch.Tensor]


@contextlib.contextmanager
def replaying(step: Step, body: Any, optimizer: Any) -> Iterator[Step]:
    from polarkit.models.fast.bf16_adamw import shadowed

    with shadowed(body, optimizer.optimizer):
        yield Replayed(step)


@functools.cache
def works(device: torch.device) -> bool:
    """The graphs are torch's public interface. The optimizer's kernel, which they replay, is what needs a check."""
    return clipping.works(device) and passes("The AdamW kernel", lambda: adamw_error(device), tolerance=0.02)


@torch.enable_grad()
def adamw_error(device: torch.device) -> float:
    """How far two steps of the kernel end from two of the stock optimizer, on one layer."""
    from polarkit.models.fast.bf16_adamw import shadowed

    start, inputs = noisy_linear(64, 48).to(device), noise(32, 64).to(device)
    results = []
    for fast in (True, False):
        layer = copy.deepcopy(start)
        group = {"params": list(layer.parameters()), "lr": torch.tensor(0.01, device=device)}
        optimizer = torch.optim.AdamW([group], fused=True, capturable=device.type == "cuda")
        with shadowed(layer, optimizer) if fast else contextlib.nullcontext():
            for _ in range(2):
                with torch.autocast(device.type, torch.bfloat16):
                    loss = layer(inputs).float().square().sum()
                loss.backward()
                weights = [weight for weight in layer.parameters() if weight.grad is not None]
                clipping.clip_in_step(weights, optimizer, 1.0)
                optimizer.step()
                optimizer.zero_grad()
        results.append([layer.weight.detach() - start.weight.detach(), optimizer.state[layer.weight]["exp_avg"]])
    return relative_error(*results)


class Replayed:
    """Runs each shape of batch once as it is, which compiles and allocates what it needs, and then from a graph."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.stream = torch.cuda.Stream()
        # Nothing outlives a step but its loss, so all shapes can share their memory.
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[tuple[Any, ...], tuple[Any, Any, torch.Tensor] | None] = {}

    def __call__(self, batches: list[dict[str, Any]]) -> torch.Tensor:
        shape = tuple(tensor.shape for tensor in _tensors(batches))
        if shape not in self.graphs:
            self.graphs[shape] = None
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                loss = self.step(batches)
            torch.cuda.current_stream().wait_stream(self.stream)
            return loss
        graph, inputs, loss = self.graphs[shape] = self.graphs[shape] or self._capture(batches)
        for fixed, new in zip(_tensors(inputs), _tensors(batches), strict=True):
            fixed.copy_(new)
        graph.replay()
        return loss

    def _capture(self, batches: list[dict[str, Any]]) -> tuple[Any, Any, torch.Tensor]:
        graph, inputs = torch.cuda.CUDAGraph(), copy.deepcopy(batches)
        # By default, any other thread's use of the GPU would spoil the capture.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            loss = self.step(inputs)
        return graph, inputs, loss


def _tensors(nested: Any) -> list[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        return [nested]
    return [tensor for item in (nested.values() if isinstance(nested, dict) else nested) for tensor in _tensors(item)]
