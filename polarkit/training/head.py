"""The layer that gives the logits. What is folded into it reaches `pipeline()` users too."""

from typing import Any

import numpy as np
import torch
from torch import nn

from polarkit.combining.calibration import fit_calibration
from polarkit.combining.rows import Languages
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.tasks import Task


def output_layer(model: Any) -> nn.Linear:
    """The last such layer, which under LoRA is the trained copy."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return [layer for layer in layers if layer.out_features == model.config.num_labels][-1]


@torch.no_grad()
def start_at_base_rates(model: Any, task: Task, pushes: np.ndarray) -> None:
    """Replace the output layer, which a backbone may bring along. It starts from the best constant answer."""
    layer = output_layer(model)
    nn.init.normal_(layer.weight, std=0.02)
    if layer.bias is not None:
        up, down = pushes.sum(axis=0) + 1e-4
        odds = np.log(up if task.kind == "exclusive" else up / down)
        layer.bias.copy_(torch.from_numpy(np.r_[0, odds] if task.kind == "binary" else odds))


@torch.no_grad()
def calibrate(model: Any, task: Task, prob: np.ndarray, votes: np.ndarray) -> None:
    """Rescale the logits so that the probabilities match annotators' mean votes."""
    layer = output_layer(model)
    anywhere = Languages.of(np.full(len(prob), UNKNOWN_LANGUAGE))
    for label, fit in fit_calibration(task, prob, votes, anywhere).items():
        shift, slope = (0, 1 / fit["temperature"]) if task.kind == "exclusive" else fit["weights"]
        own = task.classes.index(label)
        rows = slice(None) if task.kind == "binary" else own
        if layer.bias is not None:
            layer.bias[rows] *= slope
            layer.bias[own] += shift
        # Without a bias, as in decoders, a slope that was fitted along with a shift would be wrong.
        if layer.bias is not None or task.kind == "exclusive":
            layer.weight[rows] *= slope


@torch.no_grad()
def add_to_logits(model: Any, task: Task, shift: list[float]) -> None:
    """A decoder's output layer has no bias to take it."""
    layer = output_layer(model)
    if layer.bias is not None:
        layer.bias += layer.bias.new_tensor([0, *shift] if task.kind == "binary" else shift)
