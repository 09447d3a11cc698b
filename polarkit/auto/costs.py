"""How long a member will take on this machine, before its weights are downloaded."""

import functools
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

import torch

from polarkit.models.classic.probe_head import ROWS_FOR_HIDDEN_LAYER
from polarkit.models.neural.devices import DTYPES, own_device, training_precision
from polarkit.models.neural.families import layer_weights
from polarkit.training.folds import scored_posts
from polarkit.training.plan import TrainingPlan

# The share of a plain matrix product's speed that a model reaches. A GPU's figures are cautious guesses.
SCORING_EFFICIENCY, TRAINING_EFFICIENCY, GPU_EFFICIENCY = 0.7, 0.4, 0.2
# Of scoring in int8, over the fastest floating-point type that the CPU has.
INT8_GAIN = 1.6
# The least that a training step takes, however few rows it has.
STEP_SECONDS = 0.05
# Loading, saving and hashing weights, for each unit of a backbone's width.
STORAGE_SECONDS = 0.008
# Converting them to int8, likewise.
CONVERSION_SECONDS = 0.03
# All the fits of a probe's head: for each state of each row, and for each label of each token, whose n-grams it reads.
STATE_SECONDS, NGRAM_SECONDS = 3e-6, 3e-6
# All the fits of its hidden layer, for each state of each row, however few the labels.
HIDDEN_LAYER_SECONDS = 1.5e-6


class Cost(NamedTuple):
    """In seconds."""

    # The work that a deadline can stop, and the saving that follows it.
    computing: float
    finishing: float


def gpu_memory() -> int:
    """In bytes, or 0 without a CUDA device."""
    device = own_device()
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def cost_of(plan: TrainingPlan) -> Cost:
    on_cpu, precision = own_device().type == "cpu", plan.config.precision
    scoring, training = (SCORING_EFFICIENCY, TRAINING_EFFICIENCY) if on_cpu else (GPU_EFFICIENCY, GPU_EFFICIENCY)
    in_int8 = precision == "int8" and on_cpu
    speed = operations_a_second(None if precision == "int8" else precision)
    computing = finishing = 0.0
    for backbone, store in plan.backbones.items():
        # Each weight takes a product and a sum.
        token_seconds = 2 * layer_weights(backbone.config) / speed
        storing = STORAGE_SECONDS * backbone.width
        finishing += storing
        if not plan.recipe:
            reading = store.tokens.lengths.sum() * token_seconds / scoring
            computing += reading / INT8_GAIN + CONVERSION_SECONDS * backbone.width if in_int8 else reading
            lengths, labels = store.of(plan.folds[0].train).lengths, len(plan.task.labels)
            computing += STATE_SECONDS * len(lengths) * backbone.width * (1 + labels / 10)
            computing += NGRAM_SECONDS * lengths.sum() * labels / len(plan.backbones)
            if plan.most_texts >= ROWS_FOR_HIDDEN_LAYER:
                computing += HIDDEN_LAYER_SECONDS * len(lengths) * backbone.width
            continue
        for fold in plan.folds:
            lengths, recipe = store.of(fold.train).lengths, plan.recipe
            step_tokens = recipe.tokens_per_step or lengths.mean() * (recipe.per_device_train_batch_size or 1)
            steps = recipe.max_steps or lengths.sum() * recipe.num_train_epochs / step_tokens
            scored = sum(store.of(posts).lengths.sum() for posts in scored_posts(plan.corpus, fold).values())
            # The backward pass takes twice the forward one.
            computing += steps * max(3 * step_tokens * token_seconds / training, STEP_SECONDS)
            computing += scored * token_seconds / scoring + storing
    return Cost(float(computing), finishing)


@functools.cache
def operations_a_second(precision: str | None) -> float:
    """The best of several products. A busy moment must not cost a member, and one that stays slow is stopped later."""
    device = own_device()
    size = 1024 if device.type == "cpu" else 4096
    if precision is None or (precision, device.type) == ("fp16", "cpu"):
        precision = training_precision(device, size)
    matrix = torch.ones(size, size, device=device, dtype=DTYPES[precision])
    moments = [perf_counter()]
    # The first product also starts the library.
    while len(moments) < 4 or moments[-1] - moments[1] < 0.3:
        (matrix @ matrix)[0, 0].item()
        moments.append(perf_counter())
    return 2 * size**3 / min(end - start for start, end in pairwise(moments))
