"""From a stored stock model to an fp32 graph, which is checked against it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from polarkit.errors import UserError
from polarkit.models.neural.backend import load_model
from polarkit.models.neural.batches import Batcher
from polarkit.models.neural.devices import to_device
from polarkit.models.neural.network import Network
from polarkit.models.neural.pooling import MeanStates, load_body
from polarkit.models.neural.tokens import Encoder, Tokens
from polarkit.models.portable.encoder import EncoderWriter, can_write
from polarkit.models.portable.graph import IR_VERSION, OPSET, Graph

INPUTS = ("input_ids", "attention_mask")
SAMPLE_TEXTS, SAMPLE_TOKENS = 16, 32
# Of a traced graph's outputs from torch's, as a share of the largest.
TOLERANCE = 1e-3
# At OPSET, the exporter writes a RotaryEmbedding that fails on a batch. The later sets only add types and operators.
TRACED_OPSET = 21


class Converted(NamedTuple):
    """A stock model's graph, a batch that it accepts, and the model's configuration."""

    graph: Graph
    sample: dict[str, np.ndarray]
    config: Any


class TwoInputs(torch.nn.Module):
    """A network with the signature of an exported graph."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.network.stock_outputs({"input_ids": input_ids, "attention_mask": attention_mask})


def fp32_graph(folder: Path, encoder: Encoder, pooled: bool, scratch: Path) -> Converted:
    """A classifier's logits or, if `pooled`, a backbone's mean states."""
    model = (load_body if pooled else load_model)(folder, attn_implementation="eager").eval()
    batcher = Batcher(model.config, encoder.pad_id, SAMPLE_TEXTS * SAMPLE_TOKENS)
    sample = batcher.batch(_random_texts(encoder, model.get_input_embeddings().num_embeddings))
    refusal = UserError(
        f"A {model.config.model_type} model can't be converted to ONNX. Train and predict without --int8."
    )
    if tuple(sample) != INPUTS:
        raise refusal
    if can_write(model.config):
        graph = Graph()
        writer = EncoderWriter(graph, model, *graph.token_inputs())
        width = 3 * model.config.hidden_size if pooled else model.config.num_labels
        graph.output(writer.mean_states() if pooled else writer.logits(), "outputs", width)
        return Converted(graph, sample, model.config)

    network = TwoInputs((MeanStates if pooled else Network)(model)).eval()
    tensors = to_device(sample, model.device)
    with torch.no_grad():
        wanted = network(**tensors).numpy()
    try:
        # Traced on another shape than the sample's, so that a size which the trace took for a constant shows.
        width = int(sample["attention_mask"][1].sum())
        graph = _traced(network, {name: values[:2, :width].clone() for name, values in tensors.items()})
        (outputs,) = graph.evaluate(graph.nodes.outputs, sample, scratch)
    except Exception as error:  # Neither torch's exporter nor ONNX Runtime has one class of error for this.
        raise refusal from error
    if not np.abs(outputs - wanted).max() <= TOLERANCE * np.abs(wanted).max():
        raise refusal
    return Converted(graph, sample, model.config)


def _random_texts(encoder: Encoder, vocabulary: int) -> Tokens:
    """A run holds no text, so these stand in for some. The first two are the shortest."""
    opening, closing = encoder.frame
    words = np.setdiff1d(np.arange(vocabulary), [*opening, *closing, encoder.pad_id])
    room = min(SAMPLE_TOKENS, encoder.limit) - len(opening) - len(closing)
    random, sizes = np.random.default_rng(0), [room // 2, room // 2 + 1, *[room] * (SAMPLE_TEXTS - 2)]
    return Tokens.of([[*opening, *random.choice(words, size), *closing] for size in sizes])


def _traced(network: TwoInputs, example: dict[str, Any]) -> Graph:
    shapes = dict.fromkeys(example, (torch.export.Dim.DYNAMIC,) * 2)
    with _silence():
        program = torch.onnx.export(
            network, (), kwargs=example, dynamic_shapes=shapes, opset_version=TRACED_OPSET, verbose=False
        )
    program.model.opset_imports[""], program.model.ir_version = OPSET, IR_VERSION
    return Graph(program.model)


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The exporter narrates every step, on standard output too, where a table may be going."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
