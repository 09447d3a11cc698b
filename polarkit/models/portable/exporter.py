"""A whole run as one graph: its networks, its head and the mean of its folds."""

from pathlib import Path

from polarkit.models.loading import stored_encoder
from polarkit.models.neural.tokens import Encoder
from polarkit.models.portable.graph import Graph, Value
from polarkit.models.portable.runtime import int8_copy
from polarkit.models.runs import Run


class Exporter:
    """A kind's `export` adds its model to `graph`, much as its `load` asks a `Loader` for networks."""

    def __init__(self, run: Run, int8: bool, scratch: Path) -> None:
        self.run, self.int8, self.scratch = run, int8, scratch
        self.graph = Graph()
        # The graph has a pair of inputs for each. Their names, and the tokenizers' files, end in the key.
        self.encoders: dict[str, Encoder] = {}
        self._inputs: dict[str, list[Value]] = {}

    def add_network(self, folder: Path, pooled: bool = False, tokenizer: int = 0) -> Value:
        """A classifier's logits or, if `pooled`, a backbone's mean states. `tokenizer` numbers the distinct ones."""
        suffix = f"_{tokenizer + 1}" if tokenizer else ""
        if suffix not in self.encoders:
            self.encoders[suffix] = stored_encoder(self.run, folder)
            self._inputs[suffix] = self._token_inputs(suffix)
        if self.int8:
            network = Graph.load(int8_copy(folder, self.encoders[suffix], pooled))
        else:
            from polarkit.models.portable.conversion import fp32_graph

            network = fp32_graph(folder, self.encoders[suffix], pooled, self.scratch).graph
        return self.graph.inline(network, self._inputs[suffix])

    def as_classes(self, logits: Value) -> Value:
        """From a column for each label to a stock model's logits, which have two for a binary task."""
        return self.graph.Pad(logits, [0, 1, 0, 0]) if self.run.task.label_type == "binary" else logits

    def finish(self, folds: list[Value]) -> None:
        """Give the graph its output: the logits of the folds' mean probability."""
        logits = folds[0] if len(folds) == 1 else self._mean(folds)
        self.graph.output(logits, "logits", len(self.run.task.classes))

    def _token_inputs(self, suffix: str) -> list[Value]:
        graph, encoder = self.graph, self.encoders[suffix]
        ids, mask = graph.token_inputs(suffix)
        if any(encoder.frame):
            return [ids, mask]
        # This tokenizer gives an empty text no token. As in `Encoder`, it is then read as one token of padding.
        lacking = graph.Max(graph.Sub(1, graph.Shape(ids, start=1)), 0)
        ids = graph.Concat(
            ids, graph.Expand([[encoder.pad_id]], graph.Concat(graph.Shape(ids, end=1), lacking, axis=0)), axis=1
        )
        firsts = graph.Expand([[1]], graph.Concat(graph.Shape(ids, end=1), [1], axis=0))
        return [ids, graph.Concat(firsts, graph.Slice(mask, [1], [encoder.limit], [1]), axis=1)]

    def _mean(self, folds: list[Value]) -> Value:
        graph = self.graph
        logits = graph.Concat(*(graph.Unsqueeze(fold, [0]) for fold in folds), axis=0)
        if self.run.task.label_type != "independent":
            return graph.ReduceLogSumExp(graph.LogSoftmax(logits, axis=-1), [0], keepdims=0)
        sides = map(graph.log_sigmoid, (logits, graph.Neg(logits)))
        return graph.Sub(*(graph.ReduceLogSumExp(side, [0], keepdims=0) for side in sides))
