"""What polarkit knows about each family of architectures, from a model's configuration alone."""

from typing import Any

# Only architectures with a parity test are packed: DeBERTa, for one, accepts packed input and is silently wrong.
ROBERTA_FAMILY = ("roberta", "xlm-roberta", "camembert")
BERT_FAMILY = ("bert", *ROBERTA_FAMILY)
# Qwen3.5 is not among them, since its linear attention would carry each text's state into the next.
PACKED_DECODERS = ("llama", "mistral", "qwen2", "qwen3", "phi", "phi3", "gemma3_text", "gemma3")
PACKABLE = (*BERT_FAMILY, "modernbert", *PACKED_DECODERS)


def text_config(config: Any) -> Any:
    """A model that also reads images keeps the settings of its language model apart."""
    return getattr(config, "text_config", config)


def is_bert(config: Any) -> bool:
    """Whether its layers are BERT's, which polarkit runs, fuses and exports step by step."""
    return config.model_type in BERT_FAMILY and not getattr(config, "is_decoder", False)


def is_packable(config: Any) -> bool:
    return is_bert(config) if config.model_type in BERT_FAMILY else config.model_type in PACKABLE


def most_tokens(config: Any) -> int | None:
    """How many positions it has for a text, unless they are unlimited."""
    positions = getattr(text_config(config), "max_position_embeddings", None) or 0
    if config.model_type in (*ROBERTA_FAMILY, "mpnet", "xlm-roberta-xl", "longformer"):
        positions -= config.pad_token_id + 1
    for rotary in rotary_settings(config):
        if rotary["rope_type"] == "longrope":
            # One longer text would switch its whole batch to other frequencies, and so change the others' scores.
            positions = min(positions, rotary["original_max_position_embeddings"])
    return positions if positions > 0 else None


def layer_weights(config: Any) -> int:
    """About how many weights each token passes through. A layer has 12 for each square of its width."""
    return 12 * text_config(config).hidden_size * depth_times_width(config)


def depth_times_width(config: Any) -> int:
    return text_config(config).hidden_size * getattr(text_config(config), "num_hidden_layers", 1)


def rotary_settings(config: Any) -> list[dict[str, Any]]:
    """Those of its rotary position embeddings: none, one, or one for each type of layer."""
    settings = getattr(text_config(config), "rope_parameters", None) or {}
    return [settings] if "rope_type" in settings else [own for own in settings.values() if own]
