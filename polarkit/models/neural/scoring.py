"""From tokens to probabilities. Validation, prediction and distillation all come through here."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from polarkit.deadline import require_time
from polarkit.models.neural.batches import Batcher
from polarkit.models.neural.families import layer_weights
from polarkit.models.neural.tokens import Tokens
from polarkit.tasks import Task

_REPORT: ContextVar[Callable[[int], None] | None] = ContextVar("report", default=None)


class Backend(Protocol):
    """Something that runs a model: torch, or ONNX Runtime."""

    batcher: Batcher

    def logits(self, batches: Iterable[dict[str, Any]]) -> np.ndarray:
        """The stock logits of all the batches, one after another."""


def label_logits(task: Task, logits: Any) -> Any:
    """A column for each label, from an array or a tensor. A softmax over two classes is a sigmoid of their gap."""
    return logits[:, 1:] - logits[:, :1] if task.label_type == "binary" else logits


@contextlib.contextmanager
def counting_work(report: Callable[[int], None]) -> Iterator[None]:
    """Meanwhile, `report` is given the `work_of` each batch as it is begun."""
    token = _REPORT.set(report)
    try:
        yield
    finally:
        _REPORT.reset(token)


def work_of(backend: Backend, tokens: Tokens) -> int:
    return len(tokens.ids) * layer_weights(backend.batcher.config)


def text_outputs(backend: Backend, tokens: Tokens) -> np.ndarray:
    """A row for each of one or more texts, in their order."""
    parts = backend.batcher.split(np.arange(len(tokens)), tokens.lengths)

    def batches() -> Iterator[dict[str, Any]]:
        for own in map(tokens.take, parts):
            require_time()
            if report := _REPORT.get():
                report(work_of(backend, own))
            yield backend.batcher.batch(own)

    return backend.logits(batches())[np.argsort(np.concatenate(parts))]


def score_tokens(backend: Backend, task: Task, tokens: Tokens) -> np.ndarray:
    if not len(tokens):
        return np.empty((0, len(task.labels)), np.float32)
    logits = label_logits(task, text_outputs(backend, tokens))
    with np.errstate(invalid="ignore"):
        if task.label_type == "exclusive":
            return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        return np.exp(-np.logaddexp(0, -logits))


def strongest(task: Task, prob: np.ndarray, windows: np.ndarray, rates: Sequence[float] | None = None) -> np.ndarray:
    """From a row for each window to one for each text, which has that many `windows`.

    Each label takes its highest score. Exclusive classes must add up to 1, so they take one window whole: that whose
    class is furthest above its rate. The surest would nearly always be one of the commonest class, such as "neutral".
    """
    if len(prob) == len(windows):
        return prob
    firsts = np.cumsum(windows) - windows
    if task.label_type != "exclusive":
        return np.maximum.reduceat(prob, firsts)
    strength = prob.max(axis=1) / (np.maximum(rates, 1e-6)[prob.argmax(axis=1)] if rates else 1)
    return prob[np.lexsort((-strength, np.repeat(firsts, windows)))[firsts]]
