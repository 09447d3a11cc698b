"""From tokens to probabilities. Validation, prediction and distillation all come through here."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from polarkit.models.batches import Batcher
from polarkit.models.tokens import Tokens
from polarkit.tasks import Task


class Backend(Protocol):
    batcher: Batcher

    def logits(self, batches: Iterable[dict[str, Any]]) -> np.ndarray:
        """The stock logits of all the batches, one after another."""


def label_logits(task: Task, logits: Any) -> Any:
    """A column for each label, from an array or a tensor. A softmax over two classes is a sigmoid of their gap."""
    return logits[:, 1:] - logits[:, :1] if task.kind == "binary" else logits


def score_tokens(backend: Backend, task: Task, tokens: Tokens) -> np.ndarray:
    prob = np.empty((len(tokens), len(task.labels)), np.float32)
    parts = backend.batcher.cut(np.arange(len(tokens)), tokens.lengths)
    if parts:
        logits = label_logits(task, backend.logits(backend.batcher.batch(tokens.take(rows)) for rows in parts))
        with np.errstate(invalid="ignore"):
            if task.kind == "exclusive":
                log_prob = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            else:
                log_prob = -np.logaddexp(0, -logits)
        prob[np.concatenate(parts)] = np.exp(log_prob)
    return prob
