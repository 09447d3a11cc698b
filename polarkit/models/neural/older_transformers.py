"""Saving a stock model so that transformers 4 reads it as transformers 5 does, or else refuses it.

Left to itself, version 4 fails on version 5's tokenizers, and silently replaces its rotary position embeddings.
"""

import copy
import inspect
from pathlib import Path
from typing import Any

from polarkit.models.neural.families import PACKABLE, PACKED_DECODERS, text_config
from polarkit.storage.files import read_json, write_json

OLDEST = "4.57"
# The families whose scores the tests compare between the two versions.
COMPARED = (*PACKABLE, "deberta-v2", "distilbert", "electra", "albert", "mpnet", "gpt2", "xlnet", "bart", "t5")
# In every family, version 4 reads these keys as numbers, and so stops with these words. Version 5 ignores it.
REFUSAL: dict[str, Any] = {"pruned_heads": {"This model needs transformers 5": []}}
SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKENIZER_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "split_special_tokens")


def make_readable(folder: Path, model: Any, tokenizer: Any) -> None:
    """`folder` holds this model and this tokenizer, as version 5 saved them."""
    stored = read_json(folder / "config.json")
    text, config = stored.get("text_config", stored), text_config(model.config)
    # Version 4 ignores this setting, with which a decoder reads in both directions.
    reads_alike = getattr(config, "is_causal", True) or model.config.model_type not in PACKED_DECODERS
    if text.get("rope_parameters"):
        older = _older_rotary_settings(text)
        # Other families may have had names of their own for these settings, as GPT-NeoX did.
        reads_alike = reads_alike and stored["model_type"] in COMPARED and _mean_the_same(older, text, config)
        text |= older if reads_alike else {}
    write_json(folder / "config.json", stored if reads_alike else stored | REFUSAL)
    if tokenizer.is_fast:
        write_json(folder / "tokenizer_config.json", _plain_tokenizer(tokenizer, model))


def oldest_version(folder: Path) -> str:
    """The oldest transformers that is known to give the scores of the model in `folder`."""
    stored = read_json(folder / "config.json")
    refuses = REFUSAL.items() <= stored.items()
    if stored["model_type"] in COMPARED and not refuses and (folder / "tokenizer.json").exists():
        return OLDEST
    return stored["transformers_version"].rsplit(".", 1)[0]


def _plain_tokenizer(tokenizer: Any, model: Any) -> dict[str, Any]:
    """This class takes tokenizer.json as it is. Each family's own rebuilds parts of it, in each version differently."""
    settings = {name: getattr(tokenizer, name) for name in TOKENIZER_SETTINGS}
    settings |= {name: str(token) for name in SPECIAL_TOKENS if (token := getattr(tokenizer, name))}
    arguments = inspect.signature(type(model).forward).parameters
    return settings | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # Version 4 fails on an input that the model has no use for, such as DistilBERT's token types.
        "model_input_names": [name for name in tokenizer.model_input_names if name in arguments],
        "additional_special_tokens": [str(token) for token in tokenizer.extra_special_tokens],
        # Version 4 overwrites the file's own value with this one.
        "add_prefix_space": getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", False),
    }


def _older_rotary_settings(stored: dict[str, Any]) -> dict[str, Any]:
    rotary = stored["rope_parameters"]
    scaling, sliding = dict(rotary.get("full_attention") or rotary), rotary.get("sliding_attention") or {}
    older = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    if stored["model_type"] == "modernbert":
        layers = [*stored["layer_types"], "full_attention"]
        return {
            "global_rope_theta": older.get("rope_theta"),
            "local_rope_theta": sliding.get("rope_theta"),
            "global_attn_every_n_layers": layers.index("full_attention", 1),
        }
    if sliding:
        older["rope_local_base_freq"] = sliding.get("rope_theta")
    if stored["model_type"] == "phi3" and scaling["rope_type"] == "longrope":
        # Version 4 refuses any other key.
        older["rope_scaling"] = {"type": "longrope"} | {name: scaling[name] for name in ("short_factor", "long_factor")}
    elif scaling.get("rope_type") != "default":
        older["rope_scaling"] = scaling
    return older


def _mean_the_same(older: dict[str, Any], stored: dict[str, Any], config: Any) -> bool:
    """Version 5 still reads version 4's settings, so it can tell what they stand for."""
    unknown_to_older = ["rope_parameters", "layer_types"] if config.model_type == "modernbert" else ["rope_parameters"]
    settings = {name: value for name, value in stored.items() if name not in unknown_to_older} | older
    try:
        read = type(config)(**copy.deepcopy(settings))
    except Exception:  # Each family checks its settings with errors of its own.
        return False
    return _meaning(read) == _meaning(config)


def _meaning(config: Any) -> tuple[Any, Any]:
    # "type" is an older name for "rope_type", which stands beside it.
    rotary = {name: value for name, value in config.rope_parameters.items() if name != "type"}
    return rotary, getattr(config, "layer_types", None)
