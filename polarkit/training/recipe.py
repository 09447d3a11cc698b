"""The default recipe, and how it follows from the size of the model and of the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from polarkit.errors import UserError
from polarkit.settings.config import RecipeOptions, TrainConfig
from polarkit.settings.fields import settings_of
from polarkit.tasks import Task

# The recipe was found for XLM-R-large: 1,024 wide, at 4,096 tokens a step.
WIDTH, TOKENS_PER_STEP, RATE, JOINT_RATE = 1024, 4096, 6e-5, 7e-5
EPOCHS, JOINT_EPOCHS, LAYER_DECAY, HEAD_LR_MULTIPLIER = 4, 5, 0.93, 3.0
LORA_RATE = 5e-4
# Masked-language training was measured to help on 2 million tokens, so it is the default only from near that size.
MLM_WEIGHT, MLM_TOKENS = 0.1, 1_000_000
# Smaller data takes smaller steps to get this many an epoch, and then more epochs to get this many in all.
STEPS_PER_EPOCH, MIN_STEPS, MAX_EPOCHS = 150, 200, 10


@dataclass(frozen=True, kw_only=True)
class Recipe(RecipeOptions):
    """A network's hyperparameters, with every choice made."""

    num_train_epochs: float
    learning_rate: float
    layer_decay: float
    head_lr_multiplier: float
    mlm_weight: float
    patience: int


def resolve_targets(options: RecipeOptions, has_soft_labels: bool) -> tuple[str, str]:
    """--targets and --loss, which every kind has."""
    if options.targets == "soft" and not has_soft_labels:
        raise UserError("--targets soft needs annotators' votes or labels between 0 and 1, and this data has none.")
    targets = options.targets or ("soft" if has_soft_labels else "hard")
    # A weighted loss would push the probabilities away from the votes.
    return targets, options.loss or ("bce" if targets == "soft" else "balanced")


def resolve_defaults(
    config: TrainConfig,
    kind_defaults: Mapping[str, float],
    task: Task,
    width: int,
    has_mlm_head: bool,
    lengths: np.ndarray,
) -> Recipe:
    """The user's values, then the kind's, then what follows from the model's width and the texts' `lengths`."""
    values = {name: getattr(config, name) for name in settings_of(RecipeOptions)}

    def default(name: str, derived: float) -> float:
        if values[name] is None:
            values[name] = kind_defaults.get(name, derived)
        return values[name]

    total = int(lengths.sum())
    if config.per_device_train_batch_size:
        tokens = config.per_device_train_batch_size * lengths.mean()
    else:
        # Powers of two suit the matrix units, and keep a small change in the data from changing the recipe.
        wanted = max(total / STEPS_PER_EPOCH, 8 * lengths.mean())
        tokens = default("tokens_per_step", min(TOKENS_PER_STEP, 2 ** round(math.log2(wanted))))
    enough_epochs = min(MAX_EPOCHS, math.ceil(MIN_STEPS * tokens / total))
    epochs = default("num_train_epochs", max(JOINT_EPOCHS if task.parent else EPOCHS, enough_epochs))
    default("patience", max(2, round(epochs / 3)))

    # Adam's best rate grows with the square root of the step, and as the model narrows.
    step_scale, narrowness = math.sqrt(min(1, tokens / TOKENS_PER_STEP)), WIDTH / width
    rate = (JOINT_RATE if task.parent else RATE) * narrowness * min(narrowness * step_scale, 1.25)
    if config.lora:
        rate = LORA_RATE * max(1, narrowness / 2) * math.sqrt(step_scale)
    default("learning_rate", float(f"{rate:.2g}"))
    default("layer_decay", 1.0 if config.lora else LAYER_DECAY)
    default("head_lr_multiplier", 1.0 if config.lora else HEAD_LR_MULTIPLIER)
    mlm_helps = has_mlm_head and total >= MLM_TOKENS and not config.lora
    if default("mlm_weight", MLM_WEIGHT if mlm_helps else 0.0) and not has_mlm_head:
        raise UserError("--mlm_weight needs a BERT or XLM-R backbone with all its layers and its masked-language head.")
    return Recipe(**values)


def rate_factor(step: int, total: int, warmup_ratio: float) -> float:
    """Linear warm-up and linear decay. Neither end is 0, so no step is wasted."""
    warmup = math.ceil(total * warmup_ratio)
    return (step + 1) / warmup if step < warmup else (total - step) / (total - warmup)
