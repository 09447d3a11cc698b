"""The graph of a BERT or RoBERTa encoder, written out from its weights. A traced one is slower to make and to run."""

from typing import Any

import numpy as np

from polarkit.models.neural.families import ROBERTA_FAMILY, is_bert
from polarkit.models.neural.pooling import pooled_depths
from polarkit.models.portable.graph import Graph, Value


def can_write(config: Any) -> bool:
    return is_bert(config) and config.hidden_act == "gelu"


class EncoderWriter:
    """Adds a stock model's computation to a graph. States are shaped (texts, tokens, width) throughout."""

    def __init__(self, graph: Graph, model: Any, ids: Value, mask: Value) -> None:
        self.graph, self.model, self.config, self.ids, self.mask = graph, model, model.config, ids, mask
        self.heads = self.config.num_attention_heads
        self.layers = model.base_model.encoder.layer
        self.visible = self._visible(graph.Shape(ids, start=1))

    def logits(self) -> Value:
        graph, hidden = self.graph, self._embed()
        for layer in self.layers[:-1]:
            hidden = self._finish(layer, self._attend(layer, hidden), hidden)
        # The head reads only the first token, so the last layer finishes no other.
        first, last = graph.Gather(hidden, [0], axis=1), self.layers[-1]
        first = graph.Flatten(self._finish(last, self._attend_from_first(last, first, hidden), first))
        head = self.model.classifier
        is_roberta = self.config.model_type in ROBERTA_FAMILY
        pooler, output = (head.dense, head.out_proj) if is_roberta else (self.model.base_model.pooler.dense, head)
        # As Gemm and not MatMul, the head is left in fp32 by the quantization.
        pooled = graph.Tanh(graph.Gemm(first, _array(pooler.weight), _array(pooler.bias), transB=1))
        return graph.Gemm(pooled, _array(output.weight), _array(output.bias), transB=1)

    def mean_states(self) -> Value:
        graph, states = self.graph, [self._embed()]
        for layer in self.layers:
            states.append(self._finish(layer, self._attend(layer, states[-1]), states[-1]))
        counted = graph.Unsqueeze(graph.CastLike(self.mask, 1.0), [1])
        shares = graph.Div(counted, graph.ReduceSum(counted, [-1]))
        means = [graph.MatMul(shares, states[depth]) for depth in pooled_depths(len(self.layers))]
        return graph.Flatten(graph.Concat(*means, axis=-1))

    def _embed(self) -> Value:
        graph, tables = self.graph, self.model.base_model.embeddings
        if self.config.model_type in ROBERTA_FAMILY:
            # RoBERTa counts on from its padding id, and skips padding.
            counted = graph.CastLike(graph.Not(graph.Equal(self.ids, self.config.pad_token_id)), 1)
            positions = graph.Add(graph.Mul(graph.CumSum(counted, 1), counted), self.config.pad_token_id)
        else:
            positions = graph.Range(0, graph.Squeeze(graph.Shape(self.ids, start=1)), 1)
        # Every token is of the first type.
        places = _array(tables.position_embeddings.weight) + _array(tables.token_type_embeddings.weight)[0]
        words = graph.Gather(_array(tables.word_embeddings.weight), self.ids)
        return self._normalise(tables.LayerNorm, graph.Add(words, graph.Gather(places, positions)))

    def _attend(self, layer: Any, hidden: Value) -> Value:
        """Without the keys' bias, which a softmax cancels, or the values', which `_finish` adds."""
        graph, own = self.graph, layer.attention.self
        query, key, value = (self._product(linear, hidden) for linear in (own.query, own.key, own.value))
        query = graph.Add(query, _array(own.query.bias))
        return graph.Attention(query, key, value, self.visible, q_num_heads=self.heads, kv_num_heads=self.heads)

    def _attend_from_first(self, layer: Any, first: Value, hidden: Value) -> Value:
        """With one query, it is cheaper to take the keys' matrix to it, and the values' to the result."""
        graph, own, width = self.graph, layer.attention.self, self.config.hidden_size
        keys, values = (_array(linear.weight).reshape(self.heads, -1, width) for linear in (own.key, own.value))

        def by_head(rows: Value, matrices: np.ndarray) -> Value:
            # A product for each text. One for the whole batch would round differently for each size of batch.
            return graph.Squeeze(graph.MatMul(graph.Unsqueeze(rows, [2]), matrices), [2])

        query = graph.Add(self._product(own.query, first), _array(own.query.bias))
        queries = by_head(graph.Reshape(query, [0, self.heads, -1]), keys * keys.shape[1] ** -0.5)
        visible = self._visible([self.heads])
        mixed = graph.Attention(queries, hidden, hidden, visible, q_num_heads=1, kv_num_heads=1, scale=1.0)
        return graph.Reshape(by_head(mixed, values.transpose(0, 2, 1)), [0, 1, -1])

    def _finish(self, layer: Any, mixed: Value, hidden: Value) -> Value:
        """All of a layer that follows its attention."""
        graph, output, widening = self.graph, layer.attention.output, layer.intermediate.dense
        bias = _array(output.dense.bias) + _array(output.dense.weight) @ _array(layer.attention.self.value.bias)
        hidden = self._add_and_normalise(output, mixed, bias, hidden)
        wide = graph.Gelu(graph.Add(self._product(widening, hidden), _array(widening.bias)))
        return self._add_and_normalise(layer.output, wide, _array(layer.output.dense.bias), hidden)

    def _add_and_normalise(self, output: Any, inputs: Value, bias: np.ndarray, hidden: Value) -> Value:
        # In a Sum, ONNX Runtime does not see the pattern of its SkipLayerNormalization, which is several times slower.
        total = self.graph.Sum(self._product(output.dense, inputs), hidden, bias)
        return self._normalise(output.LayerNorm, total)

    def _product(self, linear: Any, inputs: Value) -> Value:
        return self.graph.MatMul(inputs, _array(linear.weight).T)

    def _normalise(self, norm: Any, inputs: Value) -> Value:
        return self.graph.LayerNormalization(inputs, _array(norm.weight), _array(norm.bias), epsilon=norm.eps)

    def _visible(self, queries: Any) -> Value:
        """What attention adds to its scores, shaped (texts, 1, queries, tokens)."""
        graph = self.graph
        hidden = graph.Where(graph.Equal(graph.Unsqueeze(self.mask, [1, 2]), 0), -1e30, 0.0)
        return graph.Expand(hidden, graph.Concat([1, 1], queries, [1], axis=0))


def _array(weights: Any) -> np.ndarray:
    return weights.detach().numpy()
