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
        self, plan: Plan, tokens: Tokens, pushes: np.ndarray, batcher: Batcher, args: argparse.Namespace
    ) -> None:
        self.plan, self.tokens, self.batcher = plan, tokens, batcher
        # One scale for all steps gives each row the same say, whatever shares its step. Processes average gradients.
        self.pushes = (pushes * plan.steps_per_epoch * process_count()).astype(np.float32)
        self.sizes = np.array([tokens.lengths[rows].sum() for rows in plan.steps])
        self.most_rows = 8 * math.ceil(max(map(len, plan.steps)) / 8)
        self.grain = SHAPE_GRAIN if args.per_device_train_batch_size else args.tokens_per_step
        # A CUDA graph replays one batch of fixed shape, with no other process to wait for.
        self.fixed = batcher.kernel and process_count() == 1 and int(self.sizes.max()) <= batcher.budget

    def batches(self, step: int) -> list[dict[str, Any]]:
        """Each has the model's "inputs" and the loss's "pushes". Their gradients add up to this process's share."""
        rows, lengths = self.plan.steps[step], self.tokens.lengths
        rows = rows[np.argsort(-lengths[rows], kind="stable")]
        own = rows[own_rows(len(rows))]
        if not len(own):
            # Every process must join in averaging the gradients, even with nothing to add.
            return [{"inputs": self.batcher.batch(self.tokens.take(rows[-1:])), "pushes": 0 * self.pushes[:1]}]
        shape = (self.most_rows, self.grain * math.ceil(self.sizes[step] / self.grain)) if self.fixed else None
        return [
            {
                "inputs": self.batcher.batch(self.tokens.take(part), shape),
                "pushes": np.pad(self.pushes[part], [(0, shape[0] - len(part) if shape else 0), (0, 0), (0, 0)]),
            }
            for part in self.batcher.cut(own, lengths)
        ]
