"""The layer that gives the logits. What is folded into it reaches `pipeline()` users too."""

from typing import Any

import numpy as np
import torch
from torch import nn

from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.ensembling.calibration import fit_calibration
from polarkit.ensembling.fit_data import Languages
from polarkit.models.neural.scoring import Backend, text_outputs
from polarkit.models.neural.tokens import Tokens
from polarkit.tasks import Task

TYPICAL_TEXTS = 256


def output_layer(model: Any) -> nn.Linear:
    """The last such layer, which under LoRA is the trained copy."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return [layer for layer in layers if layer.out_features == model.config.num_labels][-1]


@torch.no_grad()
def start_at_base_rates(model: Any, task: Task, loss_weights: np.ndarray) -> None:
    """Replace the output layer, which a backbone may bring along. It starts from the best constant answer."""
    layer = output_layer(model)
    nn.init.normal_(layer.weight, std=0.02)
    if layer.bias is not None:
        up, down = loss_weights.sum(axis=0) + 1e-4
        odds = np.log(up if task.label_type == "exclusive" else up / down)
        layer.bias.copy_(torch.from_numpy(np.r_[0, odds] if task.label_type == "binary" else odds))


@torch.no_grad()
def fold_in_calibration(model: Any, task: Task, prob: np.ndarray, votes: np.ndarray) -> None:
    """Rescale the logits so that the probabilities match annotators' mean votes."""
    layer = output_layer(model)
    anywhere = Languages.of(np.full(len(prob), UNKNOWN_LANGUAGE))
    for label, fit in fit_calibration(task, prob, votes, anywhere).items():
        shift, slope = (0, 1 / fit["temperature"]) if task.label_type == "exclusive" else fit["weights"]
        own = task.classes.index(label)
        rows = slice(None) if task.label_type == "binary" else own
        if layer.bias is not None:
            layer.bias[rows] *= slope
            layer.bias[own] += shift
        # Without a bias, as in decoders, a slope that was fitted along with a shift would be wrong.
        if layer.bias is not None or task.label_type == "exclusive":
            layer.weight[rows] *= slope


@torch.no_grad()
def add_to_logits(model: Any, task: Task, shift: list[float], backend: Backend, tokens: Tokens) -> None:
    """`backend` runs this model, and `tokens` are some typical texts. Only a decoder needs them."""
    layer = output_layer(model)
    added = layer.weight.new_tensor([0, *shift] if task.label_type == "binary" else shift)
    if layer.bias is not None:
        layer.bias += added
        return
    # Without a bias, the shift goes along a direction in which every text's last state measures about 1.
    states = _last_states(layer, backend, tokens)
    products = states @ states.T
    ridge = 1e-3 * products.diagonal().mean() * torch.eye(len(states))
    direction = torch.linalg.solve(products + ridge, states.new_ones(len(states))) @ states
    layer.weight += torch.outer(added, direction.to(added))


def _last_states(layer: nn.Linear, backend: Backend, tokens: Tokens) -> torch.Tensor:
    """What a decoder's output layer is given at each text's last token."""
    given: list[torch.Tensor] = []
    states = []
    with layer.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])):
        for row in np.unique(np.linspace(0, len(tokens) - 1, TYPICAL_TEXTS).astype(int)):
            text_outputs(backend, tokens.take(np.array([row])))
            # A packed batch gives it no other token.
            last = given.pop()[0] if backend.batcher.packed else given.pop()[0, tokens.lengths[row] - 1]
            states.append(last.cpu().double())
    return torch.stack(states)
