"""Replaying a whole training step as a CUDA graph. On short posts, launching its kernels takes longer than they do."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

Step = Callable[[list[dict[str, Any]]], torch.Tensor]


@contextlib.contextmanager
def replaying(step: Step, model: Any, optimizer: Any) -> Iterator[Step]:
    from polarkit.training.shadows import shadowed

    with shadowed(model.base_model.encoder, optimizer.optimizer):
        yield Replayed(step)


class Replayed:
    """Runs each shape of batch once as it is, which compiles and allocates what it needs, and then from a graph."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.stream = torch.cuda.Stream()
        # Nothing outlives a step but its loss, so all shapes can share their memory.
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[tuple[Any, ...], tuple[Any, Any, torch.Tensor] | None] = {}

    def __call__(self, batches: list[dict[str, Any]]) -> torch.Tensor:
        shape = tuple(tensor.shape for tensor in tree_leaves(batches))
        if shape not in self.graphs:
            self.graphs[shape] = None
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                loss = self.step(batches)
            torch.cuda.current_stream().wait_stream(self.stream)
            return loss
        graph, inputs, loss = self.graphs[shape] = self.graphs[shape] or self._capture(batches)
        for fixed, new in zip(tree_leaves(inputs), tree_leaves(batches), strict=True):
            fixed.copy_(new)
        graph.replay()
        return loss

    def _capture(self, batches: list[dict[str, Any]]) -> tuple[Any, Any, torch.Tensor]:
        graph, inputs = torch.cuda.CUDAGraph(), tree_map(torch.clone, batches)
        with torch.cuda.graph(graph, self.pool, self.stream):
            loss = self.step(inputs)
        return graph, inputs, loss
