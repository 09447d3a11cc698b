"""Which rows make up each step, and this process's batches for it.

The schedule follows from the seed alone. So a resumed run, and a run on any number of processes, take the same steps.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from polarkit.distributed import process_count, shard_indices
from polarkit.models.neural.batches import Batcher, split_by_tokens
from polarkit.models.neural.tokens import Tokens
from polarkit.training.mlm import IGNORED, MlmMasking
from polarkit.training.recipe import Recipe

# Length-grouped steps are drawn from pools of this many rows: alike in length, yet different in every epoch.
POOL = 4096
# Steps of a set number of rows differ in tokens. Rounding up to this keeps their shapes few.
SHAPE_GRAIN = 128


def schedule_epoch(lengths: np.ndarray, recipe: Recipe, grouped: bool, seed: list[int]) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    order = random.permutation(len(lengths))
    if grouped:
        order = order[np.lexsort((-lengths[order], np.arange(len(order)) // POOL))]
    if rows := recipe.per_device_train_batch_size:
        steps = np.split(order, range(rows, len(order), rows))
    else:
        assert recipe.tokens_per_step
        steps = split_by_tokens(order, lengths, recipe.tokens_per_step)
    return [steps[index] for index in random.permutation(len(steps))]


@dataclass(frozen=True)
class StepSchedule:
    """The rows of every step of one model's training."""

    steps: list[np.ndarray]
    # The number of steps taken when each epoch ends. The last epoch may be cut short.
    epoch_ends: list[int]
    # In a whole epoch.
    steps_per_epoch: int


def schedule_steps(lengths: np.ndarray, recipe: Recipe, grouped: bool, seed: int, epochs: float) -> StepSchedule:
    steps: list[np.ndarray] = []
    ends: list[int] = []
    while len(steps) < recipe.max_steps if recipe.max_steps else len(ends) < epochs:
        epoch = schedule_epoch(lengths, recipe, grouped, [seed, len(ends)])
        steps += epoch[
            : recipe.max_steps - len(steps) if recipe.max_steps else math.ceil((epochs - len(ends)) * len(epoch))
        ]
        ends.append(len(steps))
    return StepSchedule(steps, ends, len(epoch))


class BatchSource:
    """Makes the batches of any step, when it is due."""

    def __init__(
        self,
        schedule: StepSchedule,
        tokens: Tokens,
        loss_weights: np.ndarray,
        batcher: Batcher,
        masking: MlmMasking | None,
        recipe: Recipe,
    ) -> None:
        self.schedule, self.tokens, self.batcher, self.masking = schedule, tokens, batcher, masking
        # One scale for all steps gives each row the same say, whatever shares its step. Processes average gradients.
        self.scale = schedule.steps_per_epoch * process_count()
        self.loss_weights = (loss_weights * self.scale).astype(np.float32)
        self.sizes = np.array([tokens.lengths[rows].sum() for rows in schedule.steps])
        self.most_rows = 8 * math.ceil(max(map(len, schedule.steps)) / 8)
        self.grain = recipe.tokens_per_step or SHAPE_GRAIN
        # A CUDA graph replays one batch of fixed shape, with no other process to wait for.
        self.static_shapes = batcher.kernel and process_count() == 1 and int(self.sizes.max()) <= batcher.budget

    def batches(self, step: int) -> list[dict[str, Any]]:
        """Each has the model's "inputs", and what the loss needs. Their gradients add up to this process's share."""
        rows = self.schedule.steps[step]
        rows = rows[np.argsort(-self.tokens.lengths[rows], kind="stable")]
        tokens, loss_weights, mlm_labels = self.tokens.take(rows), self.loss_weights[rows], None
        if self.masking:
            tokens, mlm_labels = self.masking.mask(tokens, step)
        own = shard_indices(len(rows))
        if not len(own):
            # Every process must join in averaging the gradients, even with nothing to add.
            own, loss_weights, mlm_labels = np.array([len(rows) - 1]), 0 * loss_weights, None
        shape = (self.most_rows, self.grain * math.ceil(self.sizes[step] / self.grain)) if self.static_shapes else None
        batches = []
        for part in self.batcher.split(own, tokens.lengths):
            batch: dict[str, Any] = {"inputs": self.batcher.batch(tokens.take(part), shape)}
            batch["loss_weights"] = _filled(loss_weights[part], shape and shape[0], 0)
            if mlm_labels:
                wanted = mlm_labels.take(part).ids
                mlm_positions, size = np.flatnonzero(wanted != IGNORED), shape and MlmMasking.most_selected(shape[1])
                batch["inputs"]["mlm_positions"] = _filled(mlm_positions, size, 0)
                batch["mlm_labels"] = _filled(wanted[mlm_positions], size, IGNORED)
            batches.append(batch)
        return batches


def _filled(values: np.ndarray, size: int | None, filler: int) -> np.ndarray:
    return np.concatenate(
        [values, np.full(((size or len(values)) - len(values), *values.shape[1:]), filler, values.dtype)]
    )
