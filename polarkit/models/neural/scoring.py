"""From tokens to probabilities. Validation, prediction and distillation all come through here."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from polarkit.models.neural.batches import Batcher
from polarkit.models.neural.tokens import Tokens
from polarkit.tasks import Task


class Backend(Protocol):
    """Something that runs a model: torch, or ONNX Runtime."""

    batcher: Batcher

    def logits(self, batches: Iterable[dict[str, Any]]) -> np.ndarray:
        """The stock logits of all the batches, one after another."""


def label_logits(task: Task, logits: Any) -> Any:
    """A column for each label, from an array or a tensor. A softmax over two classes is a sigmoid of their gap."""
    return logits[:, 1:] - logits[:, :1] if task.label_type == "binary" else logits


def text_outputs(backend: Backend, tokens: Tokens) -> np.ndarray:
    """A row for each of one or more texts, in their order."""
    parts = backend.batcher.split(np.arange(len(tokens)), tokens.lengths)
    outputs = backend.logits(backend.batcher.batch(tokens.take(rows)) for rows in parts)
    return outputs[np.argsort(np.concatenate(parts))]


def score_tokens(backend: Backend, task: Task, tokens: Tokens) -> np.ndarray:
    if not len(tokens):
        return np.empty((0, len(task.labels)), np.float32)
    logits = label_logits(task, text_outputs(backend, tokens))
    with np.errstate(invalid="ignore"):
        if task.label_type == "exclusive":
            return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        return np.exp(-np.logaddexp(0, -logits))
