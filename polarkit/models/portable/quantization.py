"""Turning a graph's matrix products into products of 8-bit integers.

Each column of weights has its own scale, and so has each token's state, at the time that it is computed. Nothing is
ever clipped, and no text's result depends on another's.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from polarkit.models.portable.graph import Graph, Value

# A matrix with fewer columns is a head, which costs nothing and decides everything.
LEAST_COLUMNS = 16
# A table with fewer entries is not worth shrinking.
LEAST_ENTRIES = 1 << 20
# A GELU gives nothing below this, so its zero can lie near the bottom of the range, and leave the rest to positives.
GELU_LEAST, GELU_ZERO = -0.171, 32


def quantize(graph: Graph, sample: dict[str, np.ndarray], scratch: Path) -> None:
    """`sample` shows only which features of a state run large, which is much the same for any input."""
    products = defaultdict(list)
    for node in list(graph.nodes):
        if node.op_type == "Gather" and _is_matrix(table := node.inputs[0]) and table.const_value.size >= LEAST_ENTRIES:
            if node.attributes.get_int("axis", 0) == 0:
                _replace(node, _looked_up(graph, table.const_value.numpy(), node.inputs[1]))
        elif node.op_type == "Gelu":
            # The tanh form is nearly twice as fast, and is off by far less than the rounding that follows it.
            _replace(node, graph.FastGelu(node.inputs[0]))
    for node in graph.nodes:
        if node.op_type == "MatMul" and _is_matrix(node.inputs[1]) and _weights(node).shape[1] >= LEAST_COLUMNS:
            products[node.inputs[0]].append(node)
    if not products:
        return

    for (states, nodes), seen in zip(products.items(), graph.evaluate(list(products), sample, scratch), strict=True):
        matrices = [_weights(node) for node in nodes]
        if states.producer().op_type == "FastGelu":
            zero, step = GELU_ZERO, graph.Mul(graph.ReduceMax(states, [-1]), 1 / (255 - GELU_ZERO))
            step = graph.Max(step, -GELU_LEAST / GELU_ZERO)
        else:
            balance = _balance(seen.reshape(-1, seen.shape[-1]), np.hstack(matrices))
            states, matrices = graph.Mul(states, 1 / balance), [matrix * balance[:, None] for matrix in matrices]
            zero, step = 128, graph.Max(graph.Mul(graph.ReduceMax(graph.Abs(states), [-1]), 1 / 127), 1e-12)
        steps = graph.Reshape(step, [-1])
        zeros = graph.Expand(np.uint8(zero), graph.Shape(steps))
        rounded = graph.QuantizeLinear(graph.Reshape(states, [-1, seen.shape[-1]]), steps, zeros, axis=0)
        rounded = graph.Reshape(rounded, graph.Shape(states))
        for node, matrix in zip(nodes, matrices, strict=True):
            integers, scales = round_columns(matrix)
            _replace(node, graph.MatMulIntegerToFloat(rounded, integers, step, scales, np.uint8(zero)))


def round_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int8 weights and each column's scale, in a form that is right on every processor.

    Without VNNI, x86 adds each two neighbouring products in 16 bits. That holds if the two weights add up to no more
    than 128, which costs less precision than the usual 7 bits for each.
    """
    pairs = np.add.reduceat(matrix, np.arange(0, len(matrix), 2))
    scales = np.maximum(np.abs(matrix).max(axis=0), np.abs(pairs).max(axis=0)).clip(1e-20) / 127
    return np.rint(matrix / scales).astype(np.int8), scales


def _balance(states: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A few features are far larger than the rest, whose precision they would take. The weights carry half of that.

    The method is SmoothQuant's.
    """

    def size(values: np.ndarray) -> np.ndarray:
        own = np.sqrt(np.square(values).mean(axis=0))
        return np.maximum(own, np.median(own) / 4 + 1e-12)

    return np.sqrt(size(states) / size(weights.T))


def _looked_up(graph: Graph, table: np.ndarray, rows: Value) -> Value:
    """Embeddings are most of a multilingual model's size."""
    scales = np.maximum(table.max(axis=1), -table.min(axis=1)).clip(1e-20)[:, None] / 127
    scaled = table / scales
    integers = np.rint(scaled, out=scaled).astype(np.int8)
    return graph.Mul(graph.CastLike(graph.Gather(integers, rows), 1.0), graph.Gather(scales, rows))


def _is_matrix(value: Any) -> bool:
    constant = value.const_value
    return value.is_initializer() and len(constant.shape) == 2 and constant.dtype.is_floating_point()


def _weights(node: Any) -> np.ndarray:
    return node.inputs[1].const_value.numpy()


def _replace(node: Any, value: Value) -> None:
    """The node is left without readers, and is dropped when the graph is saved."""
    value.type, value.shape = node.outputs[0].type, node.outputs[0].shape
    node.outputs[0].replace_all_uses_with(value, replace_graph_outputs=True)
