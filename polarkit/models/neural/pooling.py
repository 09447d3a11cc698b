"""A frozen backbone as a source of features: the mean of a text's token states, at three of its layers."""

from pathlib import Path
from typing import Any

import torch
import transformers

from polarkit.errors import UserError
from polarkit.models.neural.backend import load_model
from polarkit.models.neural.families import is_bert
from polarkit.models.neural.network import Network, packed_layer
from polarkit.models.neural.padding_free import text_means, token_states


def load_body(source: Path | str, **options: Any) -> Any:
    return load_model(source, transformers.AutoModel, **options)


def pooled_depths(layers: int) -> tuple[int, ...]:
    """Stored heads depend on this order, and those of formats 2 and 3 read only the first two."""
    return layers // 2, layers, 3 * layers // 4


class MeanStates(Network):
    """The inner layers still hold a text's wording and tone, which a sentence encoder's last layer drops."""

    def stock_outputs(self, batch: dict[str, Any]) -> torch.Tensor:
        config, mask = self.model.config, batch["attention_mask"].bool()
        # A T5 that was saved without its decoder denies having one, yet is loaded with one.
        has_decoder = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        body = self.model.get_encoder() if has_decoder else self.model
        states = body(**batch, output_hidden_states=True).hidden_states
        layers = [states[depth] for depth in pooled_depths(len(states) - 1)]
        if any(layer.shape[:2] != mask.shape for layer in layers):
            raise UserError(f"A {config.model_type} model has no state for each token. Choose another --backbone.")
        return torch.cat(layers, dim=2).float().masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)

    def _padded(self, batch: dict[str, Any], mlm_positions: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
        return self.stock_outputs(batch), None

    def _packed(self, batch: dict[str, Any], mlm_positions: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
        if not is_bert(self.model.config):
            every = token_states(self.model, batch, output_hidden_states=True).hidden_states
            return text_means(torch.cat([every[depth][0] for depth in pooled_depths(len(every) - 1)], 1), batch), None
        hidden, layout = self._embed(batch)
        layers = self.model.encoder.layer
        depths, states = pooled_depths(len(layers)), {0: hidden}
        for depth, layer in enumerate(layers, 1):
            hidden = packed_layer(layer, hidden, layout)
            if depth in depths:
                states[depth] = hidden
        return text_means(torch.cat([states[depth] for depth in depths], 1), batch), None
