"""A frozen backbone as a source of features: the mean of a text's token states, at three of its layers."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from polarkit.errors import UserError
from polarkit.models.neural.backend import TorchBackend, load_model
from polarkit.models.neural.devices import SCORING_REMEDY, fastest_on_cpu, memory_advice
from polarkit.models.neural.network import Network, packed_layer
from polarkit.models.neural.scoring import text_outputs
from polarkit.models.neural.tokens import Tokens


def load_body(source: Path | str, **options: Any) -> Any:
    return load_model(source, transformers.AutoModel, **options)


def pooled_depths(layers: int) -> tuple[int, ...]:
    """Stored heads depend on this order, and those of formats 2 and 3 read only the first two."""
    return layers // 2, layers, 3 * layers // 4


class MeanStates(Network):
    """The inner layers still hold a text's wording and tone, which a sentence encoder's last layer drops."""

    def _padded(self, batch: dict[str, Any], mlm_positions: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
        config, mask = self.model.config, batch["attention_mask"].bool()
        # A T5 that was saved without its decoder denies having one, yet is loaded with one.
        has_decoder = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        body = self.model.get_encoder() if has_decoder else self.model
        states = body(**batch, output_hidden_states=True).hidden_states
        layers = [states[depth] for depth in pooled_depths(len(states) - 1)]
        if any(layer.shape[:2] != mask.shape for layer in layers):
            raise UserError(f"A {config.model_type} model has no state for each token. Choose another --backbone.")
        return _means([layer[mask] for layer in layers], mask.sum(1)), None

    def _packed(self, batch: dict[str, Any], mlm_positions: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
        hidden, layout = self._embed(batch)
        layers = self.model.encoder.layer
        depths, states = pooled_depths(len(layers)), {0: hidden}
        for depth, layer in enumerate(layers, 1):
            hidden = packed_layer(layer, hidden, layout)
            if depth in depths:
                states[depth] = hidden
        firsts = batch["firsts"]
        lengths = firsts.diff(append=firsts.new_full((1,), len(hidden)))
        return _means([states[depth] for depth in depths], lengths), None


def _means(layers: list[torch.Tensor], lengths: torch.Tensor) -> torch.Tensor:
    states = torch.cat(layers, dim=1).float()
    owners = torch.repeat_interleave(lengths, output_size=len(states))
    return states.new_zeros(len(lengths), states.shape[1]).index_add_(0, owners, states) / lengths[:, None]


class Pooler:
    """From texts' tokens to their features."""

    def __init__(self, body: Any, pad_id: int, device: torch.device, precision: str | None, budget: int | None) -> None:
        if device.type == "cpu" and precision not in ("fp32", "bf16"):
            # There is no pipeline() to match, so training and prediction both take the faster type.
            precision = fastest_on_cpu(device, body.config.hidden_size)
        self.backend = TorchBackend.finished(body, pad_id, device, precision, budget, MeanStates)

    def features(self, tokens: Tokens) -> np.ndarray:
        with memory_advice(SCORING_REMEDY):
            return text_outputs(self.backend, tokens)
