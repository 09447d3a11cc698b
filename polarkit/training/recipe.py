"""The default recipe, and how it follows from the size of the model and of the data."""

import argparse
import math

import numpy as np

from polarkit.errors import UserError
from polarkit.tasks import Task

# The recipe was found for XLM-R-large: 1,024 wide, at 4,096 tokens a step.
WIDTH, TOKENS_PER_STEP, RATE, JOINT_RATE = 1024, 4096, 6e-5, 7e-5
LORA_RATE = 5e-4
# Naming hidden tokens was measured to help on 2 million tokens, so it is the default only near that size and above.
MLM_WEIGHT, MLM_TOKENS = 0.1, 1_000_000
# Smaller data takes smaller steps to get this many an epoch, and then more epochs to get this many in all.
STEPS_PER_EPOCH, MIN_STEPS, MAX_EPOCHS = 150, 200, 10


def derive(args: argparse.Namespace, task: Task, width: int, has_word_head: bool, lengths: np.ndarray) -> None:
    """Fill in every training flag that the user left unset. `lengths` are those of the training texts."""

    def default(name: str, value: float) -> None:
        if getattr(args, name) is None:
            setattr(args, name, value)

    lstm, total = args.model == "lstm", int(lengths.sum())
    if args.per_device_train_batch_size:
        tokens = args.per_device_train_batch_size * lengths.mean()
    else:
        # Powers of two suit the matrix units, and keep a small change in the data from changing the recipe.
        wanted = max(total / STEPS_PER_EPOCH, 8 * lengths.mean())
        default("tokens_per_step", min(TOKENS_PER_STEP, 2 ** round(math.log2(wanted))))
        tokens = args.tokens_per_step
    epochs = 15 if lstm else 5 if task.parent else 4
    default("num_train_epochs", max(epochs, min(MAX_EPOCHS, math.ceil(MIN_STEPS * tokens / total))))
    default("patience", max(2, round(args.num_train_epochs / 3)))

    # Adam's best rate grows with the square root of the step, and as the model narrows.
    step_scale, narrowness = math.sqrt(min(1, tokens / TOKENS_PER_STEP)), WIDTH / width
    rate = (JOINT_RATE if task.parent else RATE) * narrowness * min(narrowness * step_scale, 1.25)
    if args.lora:
        rate = LORA_RATE * max(1, narrowness / 2) * math.sqrt(step_scale)
    default("learning_rate", 2e-3 if lstm else float(f"{rate:.2g}"))
    default("layer_decay", 1.0 if args.lora or lstm else 0.93)
    default("mlm_weight", MLM_WEIGHT if has_word_head and total >= MLM_TOKENS and not args.lora else 0.0)
    if args.mlm_weight and not has_word_head:
        raise UserError("--mlm_weight needs a BERT or XLM-R backbone that was saved with its masked-language head.")
    default("head_lr_multiplier", 1.0 if args.lora or lstm else 3.0)


def rate_factor(step: int, total: int, warmup_ratio: float) -> float:
    """Linear warm-up and linear decay. Neither end is 0, so no step is wasted."""
    warmup = math.ceil(total * warmup_ratio)
    return (step + 1) / warmup if step < warmup else (total - step) / (total - warmup)
