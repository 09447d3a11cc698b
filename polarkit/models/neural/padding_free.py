"""Packed batches for ModernBERT and the decoders, through the hook for attention that transformers gives them.

Their own forward pass takes the texts as one row, with positions that start anew. Only attention needs the bounds.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from polarkit.models.neural.attention import EVERYTHING, Reach, attend
from polarkit.models.neural.families import text_config

IMPLEMENTATION = "polarkit"


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, width). Without a `layout` it is stock attention, so the model still reads any batch."""
    layout = options.pop("layout", None)
    if layout is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    # A window counts the token itself.
    before = options["sliding_window"] - 1 if options.get("sliding_window") else EVERYTHING
    is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    # Under autocast, the position embeddings have widened the queries and keys.
    query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
    if (sharing := query.shape[1] // key.shape[1]) > 1:
        key, value = (part[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2) for part in (key, value))
    reach = Reach(before, 0 if is_causal else before)
    return attend(query, key, value, layout, options["dropout"], reach, options["scaling"])[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])


def language_model(model: Any) -> Any:
    """The layers that read text: all but the head and any vision tower."""
    return getattr(model.base_model, "language_model", model.base_model)


def token_states(model: Any, batch: dict[str, Any], **options: Any) -> Any:
    """The stock outputs of the layers, for a batch that is one row."""
    ids, body = batch["input_ids"][None], language_model(model)
    if body.config._attn_implementation != IMPLEMENTATION:
        # This choice is not saved with the model.
        body.set_attn_implementation(IMPLEMENTATION)
    return body(
        input_ids=ids,
        position_ids=batch["position_ids"][None],
        # A mask of four dimensions counts as finished, so none of tokens by tokens is built.
        attention_mask=ids.new_ones((1, 1, 1, 1), dtype=torch.bool),
        layout=batch["layout"],
        use_cache=False,
        **options,
    )


def text_means(states: torch.Tensor, batch: dict[str, Any]) -> torch.Tensor:
    """From a row for each token to one for each text, in fp32. Filler tokens add up in a row that is dropped."""
    weights = torch.nn.functional.pad(states.float(), (0, 1), value=1.0)
    sums = weights.new_zeros(len(batch["pooled"]) + 1, weights.shape[1]).index_add(0, batch["owners"], weights)[:-1]
    return sums[:, :-1] / sums[:, -1:].clamp(min=1)


def packed_logits(model: Any, batch: dict[str, Any]) -> torch.Tensor:
    states = token_states(model, batch).last_hidden_state[0]
    if getattr(text_config(model.config), "classifier_pooling", None) == "mean":
        texts = text_means(states, batch).to(states.dtype)
    else:
        texts = states.index_select(0, batch["pooled"])
    return model.score(texts) if hasattr(model, "score") else model.classifier(model.drop(model.head(texts)))
