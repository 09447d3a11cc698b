"""A stock classifier's forward pass over our batches."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from polarkit.models.neural.attention import attend, kernel_works
from polarkit.models.neural.batches import LIKENESS, Batcher
from polarkit.models.neural.families import ROBERTA_FAMILY, is_bert, is_packable
from polarkit.models.neural.padding_free import packed_logits


def choose_batcher(
    config: Any, pad_id: int, device: torch.device, dtype: torch.dtype, budget: int, *, fast: bool, training: bool
) -> Batcher:
    if device.type == "mps":
        # Its memory grows with each new shape, and nearly every packed batch has one.
        return Batcher(config, pad_id, budget, few_shapes=True)
    on_gpu = device.type == "cuda"
    batcher = Batcher(config, pad_id, budget, fast and is_packable(config), likeness=0 if on_gpu else LIKENESS)
    return replace(batcher, kernel=batcher.packed and on_gpu and kernel_works(batcher, device, dtype, training))


def packed_layer(layer: Any, hidden: torch.Tensor, layout: Any, keep: torch.Tensor | None = None) -> torch.Tensor:
    """One stock layer of BERT's family, on (tokens, hidden)."""
    attention = layer.attention.self
    query, key, value = (
        project(hidden).unflatten(-1, (attention.num_attention_heads, -1))
        for project in (attention.query, attention.key, attention.value)
    )
    mixed = attend(query, key, value, layout, attention.dropout.p if attention.training else 0.0)
    if keep is not None:
        mixed, hidden = mixed.index_select(0, keep), hidden.index_select(0, keep)
    hidden = layer.attention.output(mixed.flatten(1), hidden)
    return layer.output(layer.intermediate(hidden), hidden)


@functools.cache
def compiled_layer() -> Callable[..., torch.Tensor]:
    """The layer is an argument, so one compilation serves every layer and every fold."""
    return torch.compile(packed_layer)


class Network(torch.nn.Module):
    """Wraps a stock model, whose own modules it calls on a packed or a padded batch."""

    def __init__(self, model: Any, compiled: bool = False, mlm_head: Any = None) -> None:
        super().__init__()
        self.model = model
        self.compiled = compiled
        self.mlm_head = mlm_head

    def forward(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        """The stock "logits", a row for each text, and "mlm_logits", a row for each of any "mlm_positions"."""
        inputs = {name: value for name, value in batch.items() if name != "mlm_positions"}
        logits, states = (self._padded if "attention_mask" in batch else self._packed)(
            inputs, batch.get("mlm_positions")
        )
        return (
            {"logits": logits, "mlm_logits": self.mlm_head(states)} if "mlm_positions" in batch else {"logits": logits}
        )

    def stock_outputs(self, batch: dict[str, Any]) -> torch.Tensor:
        """For a padded batch, with no step that depends on its values, so that it can be traced."""
        return self.model(**batch).logits

    def _padded(self, batch: dict[str, Any], mlm_positions: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
        config, ids = self.model.config, batch["input_ids"]
        if config.is_encoder_decoder and (ids == config.eos_token_id).sum(1).unique().numel() > 1:
            # BART and T5 refuse a batch in which only some texts spell out the end token, as HTML's </s> does.
            rows = [{name: value[row, None] for name, value in batch.items()} for row in range(len(ids))]
            return torch.cat([self.model(**row).logits for row in rows]), None
        if mlm_positions is None:
            return self.stock_outputs(batch), None
        outputs = self.model(**batch, output_hidden_states=True)
        return outputs.logits, outputs.hidden_states[-1][batch["attention_mask"].bool()][mlm_positions]

    def _embed(self, batch: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        """What BERT's first layer takes from a packed batch."""
        inputs = {name: batch[name][None] for name in ("input_ids", "position_ids")}
        return self.model.base_model.embeddings(**inputs)[0], batch["layout"]

    def _packed(self, batch: dict[str, Any], mlm_positions: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
        if not is_bert(self.model.config):
            return packed_logits(self.model, batch), None
        body, firsts = self.model.base_model, batch["pooled"]
        hidden, layout = self._embed(batch)
        run = compiled_layer() if self.compiled and self.training else packed_layer
        if self.training and getattr(body, "gradient_checkpointing", False):
            run = functools.partial(checkpoint, run, use_reentrant=False)
        *layers, last = body.encoder.layer
        for layer in layers:
            hidden = run(layer, hidden, layout)
        # The heads read only these tokens, so the last layer finishes no other.
        hidden = packed_layer(
            last, hidden, layout, firsts if mlm_positions is None else torch.cat([firsts, mlm_positions])
        )
        texts = hidden[: len(firsts), None]
        if self.model.config.model_type not in ROBERTA_FAMILY:
            texts = self.model.dropout(body.pooler(texts))
        return self.model.classifier(texts), hidden[len(firsts) :]
