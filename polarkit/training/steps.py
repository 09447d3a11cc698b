"""Which rows make up each step, and this process's batches for it.

The plan follows from the seed alone. So a resumed run, and a run on any number of processes, take the same steps.
"""

import argparse
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from polarkit.models.batches import Batcher, cut_by_tokens
from polarkit.models.tokens import Tokens
from polarkit.processes import own_rows, process_count
from polarkit.training.masking import NOT_ASKED, Masking

# Length-grouped steps are drawn from pools of this many rows: alike in length, yet different in every epoch.
POOL = 4096
# Steps of a set number of rows differ in tokens. Rounding up to this keeps their shapes few.
SHAPE_GRAIN = 128


def plan_epoch(lengths: np.ndarray, args: argparse.Namespace, grouped: bool, seed: list[int]) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    order = random.permutation(len(lengths))
    if grouped:
        order = order[np.lexsort((-lengths[order], np.arange(len(order)) // POOL))]
    if rows := args.per_device_train_batch_size:
        steps = np.split(order, range(rows, len(order), rows))
    else:
        steps = cut_by_tokens(order, lengths, args.tokens_per_step)
    return [steps[index] for index in random.permutation(len(steps))]


@dataclass(frozen=True)
class Plan:
    steps: list[np.ndarray]
    # The number of steps taken when each epoch ends. The last epoch may be cut short.
    epoch_ends: list[int]
    # In a whole epoch.
    steps_per_epoch: int


def plan_steps(lengths: np.ndarray, args: argparse.Namespace, grouped: bool, seed: int, epochs: float) -> Plan:
    steps: list[np.ndarray] = []
    ends: list[int] = []
    while len(steps) < args.max_steps if args.max_steps else len(ends) < epochs:
        epoch = plan_epoch(lengths, args, grouped, [seed, len(ends)])
        steps += epoch[
            : args.max_steps - len(steps) if args.max_steps else math.ceil((epochs - len(ends)) * len(epoch))
        ]
        ends.append(len(steps))
    return Plan(steps, ends, len(epoch))


class Feed:
    def __init__(
        self,
        plan: Plan,
        tokens: Tokens,
        pushes: np.ndarray,
        batcher: Batcher,
        masking: Masking | None,
        args: argparse.Namespace,
    ) -> None:
        self.plan, self.tokens, self.batcher, self.masking = plan, tokens, batcher, masking
        # One scale for all steps gives each row the same say, whatever shares its step. Processes average gradients.
        self.scale = plan.steps_per_epoch * process_count()
        self.pushes = (pushes * self.scale).astype(np.float32)
        self.sizes = np.array([tokens.lengths[rows].sum() for rows in plan.steps])
        self.most_rows = 8 * math.ceil(max(map(len, plan.steps)) / 8)
        self.grain = SHAPE_GRAIN if args.per_device_train_batch_size else args.tokens_per_step
        # A CUDA graph replays one batch of fixed shape, with no other process to wait for.
        self.fixed = batcher.kernel and process_count() == 1 and int(self.sizes.max()) <= batcher.budget

    def batches(self, step: int) -> list[dict[str, Any]]:
        """Each has the model's "inputs", and what the loss needs. Their gradients add up to this process's share."""
        rows = self.plan.steps[step]
        rows = rows[np.argsort(-self.tokens.lengths[rows], kind="stable")]
        tokens, pushes, answers = self.tokens.take(rows), self.pushes[rows], None
        if self.masking:
            tokens, answers = self.masking.hide(tokens, step)
        own = own_rows(len(rows))
        if not len(own):
            # Every process must join in averaging the gradients, even with nothing to add.
            own, pushes, answers = np.array([len(rows) - 1]), 0 * pushes, None
        shape = (self.most_rows, self.grain * math.ceil(self.sizes[step] / self.grain)) if self.fixed else None
        batches = []
        for part in self.batcher.cut(own, tokens.lengths):
            batch: dict[str, Any] = {"inputs": self.batcher.batch(tokens.take(part), shape)}
            batch["pushes"] = _filled(pushes[part], shape and shape[0], 0)
            if answers:
                wanted = answers.take(part).ids
                asked, size = np.flatnonzero(wanted != NOT_ASKED), shape and Masking.most_asked(shape[1])
                batch["inputs"]["asked"] = _filled(asked, size, 0)
                batch["answers"] = _filled(wanted[asked], size, NOT_ASKED)
            batches.append(batch)
        return batches


def _filled(values: np.ndarray, size: int | None, filler: int) -> np.ndarray:
    return np.concatenate(
        [values, np.full(((size or len(values)) - len(values), *values.shape[1:]), filler, values.dtype)]
    )
