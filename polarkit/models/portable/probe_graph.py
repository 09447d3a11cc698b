"""A probe's head as part of a graph. It computes what `classic/probe_head.py` and `classic/ngrams.py` do."""

import numpy as np

from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.models.classic.hidden_layer import HiddenLayer
from polarkit.models.classic.ngrams import BITS, BUCKETS, LONGEST, MULTIPLIER, SPACE
from polarkit.models.classic.probe_head import ProbeHead
from polarkit.models.portable.graph import Graph, Value
from polarkit.storage.arrays import Arrays


def head_logits(graph: Graph, heads: list[ProbeHead], states: Value) -> list[Value]:
    """Each fold's logits, a column for each label. Inputs are added for whatever else the heads read."""
    task, languages = heads[0].task, sorted({lang for head in heads for lang in head.by_language})
    counts = _ngram_counts(graph, graph.input("characters", "INT64", "texts", "characters")) if heads[0].ngrams else ()
    choice = graph.constant(np.ones((1, 1, 1)))
    if len(languages) > 1:
        numbers = graph.LabelEncoder(
            graph.input("language", "STRING", "texts"),
            keys_strings=languages,
            values_int64s=list(range(len(languages))),
            default_int64=languages.index(UNKNOWN_LANGUAGE),
        )
        choice = graph.Gather(np.eye(len(languages))[:, :, None], numbers, axis=1)

    def chosen(by_language: Value | np.ndarray) -> Value:
        """From (languages, texts or 1, labels) to the rows of each text's own language."""
        return graph.ReduceSum(graph.Mul(choice, by_language), [0], keepdims=0)

    def stacked(part: ProbeHead | HiddenLayer, *names: str) -> list[np.ndarray]:
        return [np.stack([part.of_language(lang)[name] for lang in languages]) for name in names]

    def hidden_logits(hidden: HiddenLayer) -> Value:
        bias, output, intercept = stacked(hidden, "bias", "output", "intercept")
        units = graph.Relu(graph.Add(graph.MatMul(states, hidden.weights), chosen(bias[:, None])))
        return chosen(graph.Add(graph.MatMul(units, output), intercept[:, None]))

    def logits(head: ProbeHead) -> Value:
        weights, intercept, shift = stacked(head, "weights", "intercept", "shift")
        # Heads of formats 2 and 3 read only the first of the states.
        read = graph.Slice(states, [0], [weights.shape[1]], [1])
        result = chosen(graph.Add(graph.MatMul(read, weights), intercept[:, None]))
        if head.ngrams:
            result = graph.Add(result, _ngram_logits(graph, head.ngrams, graph.Shape(states, end=1), *counts))
        if head.hidden:
            share = head.hidden.share
            result = graph.Add(graph.Mul(result, 1 - share), graph.Mul(hidden_logits(head.hidden), share))
        if task.parent:
            result = _joint(graph, result, np.array(task.labels) == task.parent)
        result = graph.Add(result, chosen(shift[:, None]))
        # Exclusive classes share out their sigmoids, which is a softmax of those sigmoids' logarithms.
        return graph.log_sigmoid(result) if task.label_type == "exclusive" else result

    return list(map(logits, heads))


def _ngram_counts(graph: Graph, characters: Value) -> tuple[Value, Value, Value]:
    """For each distinct n-gram of each text: the text's row, the bucket, and 1 + log(count)."""
    spaced = graph.Pad(characters, [0, 1, 0, LONGEST], SPACE)
    places = [graph.Slice(spaced, [offset], [offset - LONGEST], [1]) for offset in range(LONGEST)]
    is_letter = [graph.Not(graph.Equal(own, SPACE)) for own in places]
    codes = [graph.CastLike(own, MULTIPLIER) for own in places]
    rows = graph.Range(0, graph.Squeeze(graph.Shape(characters, end=1)), 1)
    firsts = graph.Unsqueeze(graph.Mul(rows, BUCKETS), [1])

    # An n-gram starts in a word or at the space before one, and only its last character may be a space again.
    keys, exists, hashes = [], graph.Or(*is_letter[:2]), graph.Mul(codes[0], MULTIPLIER)
    for last in range(LONGEST):
        if last:
            mixed = graph.BitwiseXor(hashes, graph.BitShift(hashes, np.uint64(32), direction="RIGHT"))
            hashes = graph.Mul(graph.BitwiseXor(mixed, codes[last]), MULTIPLIER)
        if last > 1:
            exists = graph.And(exists, is_letter[last - 1])
        buckets = graph.CastLike(graph.BitShift(hashes, np.uint64(64 - BITS), direction="RIGHT"), 0)
        keys.append(graph.Compress(graph.Add(firsts, buckets), graph.Reshape(exists, [-1])))
    # The first key counts for no text, and spares the operators an empty input.
    distinct, _, _, counts = graph.Unique(graph.Concat([-1], *keys, axis=0), outputs=4)
    weights = graph.Add(graph.Log(graph.CastLike(counts, 1.0)), 1.0)
    weights = graph.Where(graph.Less(distinct, 0), 0.0, weights)
    distinct = graph.Max(distinct, 0)
    return graph.Div(distinct, BUCKETS), graph.Mod(distinct, BUCKETS), weights


def _ngram_logits(graph: Graph, ngrams: Arrays, texts: Value, rows: Value, buckets: Value, counts: Value) -> Value:
    known, labels = ngrams["weights"].shape
    columns = graph.LabelEncoder(
        buckets, keys_int64s=ngrams["buckets"].tolist(), values_int64s=list(range(known)), default_int64=known
    )
    # One more row, of zeros, stands for every n-gram that the head does not know.
    idf, weights = np.pad(ngrams["idf"], (0, 1)), np.vstack([ngrams["weights"], np.zeros(labels)])
    values = graph.Unsqueeze(graph.Mul(counts, graph.Gather(idf, columns)), [1])
    terms = graph.Mul(values, graph.Concat(graph.Gather(weights, columns), values, axis=1))
    zeros = graph.ConstantOfShape(graph.Concat(texts, [labels + 1], axis=0))
    owners = graph.Expand(graph.Unsqueeze(rows, [1]), graph.Shape(terms))
    sums, squares = graph.Split(
        graph.ScatterElements(zeros, owners, terms, reduction="add"), [labels, 1], axis=1, outputs=2
    )
    return graph.Div(sums, graph.Max(graph.Sqrt(squares), 1e-12))


def _joint(graph: Graph, logits: Value, is_parent: np.ndarray) -> Value:
    """The odds against sigmoid(a) * sigmoid(b) are exp(-a) + exp(-b) + exp(-a - b)."""
    own = graph.Neg(logits)
    above = graph.Gather(own, np.full(len(is_parent), is_parent.argmax()), axis=1)
    against = graph.Concat(*(graph.Unsqueeze(term, [0]) for term in (own, above, graph.Add(own, above))), axis=0)
    return graph.Where(is_parent, logits, graph.Neg(graph.ReduceLogSumExp(against, [0], keepdims=0)))
