"""Writing an ONNX graph as a sequence of calls."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from polarkit.models.neural.streams import core_count
from polarkit.models.portable.sessions import MODEL_FILE, open_session

type Value = ir.Value
# The first with a fused Attention. ONNX Runtime runs it from 1.23.
OPSET, IR_VERSION = 23, 11
# Operators outside the standard set: ONNX Runtime's own, and the standard ones for classical models.
# Release 1.23 has its own QuantizeLinear, but not that of this set.
DOMAINS = dict.fromkeys(("FastGelu", "MatMulIntegerToFloat", "QuantizeLinear"), "com.microsoft") | {
    "LabelEncoder": "ai.onnx.ml"
}
DOMAIN_VERSIONS = {"com.microsoft": 1, "ai.onnx.ml": 4}
# One file can hold 2 GiB, graph included.
MOST_BYTES_INSIDE = 2_000_000_000


class Graph:
    """Each ONNX operator is a method, as in `graph.Add(x, 1.0)`. Arrays and numbers become the graph's constants."""

    def __init__(self, model: ir.Model | None = None) -> None:
        self.model = model or ir.Model(
            ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="polarkit"), ir_version=IR_VERSION
        )
        self.nodes = self.model.graph
        self._numbers = itertools.count()

    @classmethod
    def load(cls, path: Path) -> "Graph":
        return cls(ir.load(path))

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self._add, operator)

    def input(self, name: str, dtype: str, *shape: str) -> Value:
        value = ir.Value(name=name, type=ir.TensorType(ir.DataType[dtype]), shape=ir.Shape(shape))
        self.nodes.inputs.append(value)
        return value

    def token_inputs(self, suffix: str = "") -> list[Value]:
        return [
            self.input(name + suffix, "INT64", "texts", f"tokens{suffix}") for name in ("input_ids", "attention_mask")
        ]

    def output(self, value: Value, name: str, width: int) -> None:
        result = self.Identity(value)
        result.name, result.dtype, result.shape = name, ir.DataType.FLOAT, ir.Shape(["texts", width])
        self.nodes.outputs.append(result)

    def constant(self, values: Any) -> Value:
        array = np.asarray(values, order="C")
        array = array.astype(np.float32) if array.dtype.kind == "f" and array.dtype != np.float32 else array
        name = self._new_name()
        value = ir.Value(name=name, const_value=ir.Tensor(array, name=name))
        self.nodes.register_initializer(value)
        return value

    def log_sigmoid(self, logits: Value) -> Value:
        return self.Neg(self.Softplus(self.Neg(logits)))

    def inline(self, other: "Graph", inputs: Sequence[Value]) -> Value:
        """Take over another graph's nodes, fed from `inputs`, and return its output."""
        for own, given in zip(other.nodes.inputs, inputs, strict=True):
            own.replace_all_uses_with(given)
        nodes, constants, result = list(other.nodes), list(other.nodes.initializers.values()), other.nodes.outputs.pop()
        other.nodes.initializers.clear()
        other.nodes.remove(nodes)
        for value in [*constants, *(value for node in nodes for value in node.outputs)]:
            # Two graphs may use one name for different values, or for different lengths.
            value.name, value.shape = self._new_name(), None
        for value in constants:
            self.nodes.register_initializer(value)
        self.nodes.extend(nodes)
        self.nodes.opset_imports.update(other.nodes.opset_imports)
        return result

    def save(self, path: Path, weights_apart: bool = False) -> None:
        self.nodes.sort()
        # A traced graph's metadata holds stack traces, with the paths of the machine that made it.
        for tidy in (passes.RemoveUnusedNodesPass(), passes.ClearMetadataAndDocStringPass(), passes.NameFixPass()):
            tidy(self.model)
        constants = self.nodes.initializers.values()
        is_large = sum(value.const_value.nbytes for value in constants) > MOST_BYTES_INSIDE
        for value in constants:
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = ir.Tensor(value.const_value.numpy())
        path.parent.mkdir(parents=True, exist_ok=True)
        ir.save(self.model, path, external_data=f"{path.name}_data" if weights_apart or is_large else None)

    def evaluate(self, values: Sequence[Value], batch: dict[str, np.ndarray], scratch: Path) -> list[np.ndarray]:
        """What some of its float values are on a batch."""
        shown = [self.Identity(value) for value in values]
        for value in shown:
            value.dtype = ir.DataType.FLOAT
        self.nodes.outputs.extend(shown)
        self.save(scratch / MODEL_FILE, weights_apart=True)
        results = open_session(scratch / MODEL_FILE, core_count()).run([value.name for value in shown], batch)
        for value in shown:
            self.nodes.outputs.remove(value)
        return results

    def _add(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        values = [own if own is None or isinstance(own, ir.Value) else self.constant(own) for own in inputs]
        if domain := DOMAINS.get(operator, ""):
            self.nodes.opset_imports[domain] = DOMAIN_VERSIONS[domain]
        results = [ir.Value(name=self._new_name()) for _ in range(outputs)]
        self.nodes.append(ir.node(operator, values, attributes, domain=domain, outputs=results))
        return results[0] if outputs == 1 else results

    def _new_name(self) -> str:
        return f"v{next(self._numbers)}"
