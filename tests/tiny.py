"""Tiny real architectures, and a tiny corpus that they can learn in seconds."""

import copy
import csv
from pathlib import Path

import numpy as np

from polarkit.tasks import TASKS

LABELS = TASKS["polar"].labels
FILLER = [
    f"{first}{second}" for first in ("ba", "ko", "mi", "tu", "ze") for second in ("l", "n", "ra", "so", "vi", "d")
]
# A post has a label exactly when it has that label's word.
CUES = {label: f"cue{chr(97 + number)}" for number, label in enumerate(LABELS)}
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
# No family has this as its default, so a reader that overlooks it gives other scores.
THETA = 123.0
DECODER = {"max_position_embeddings": 64, "num_key_value_heads": 1, "rope_theta": THETA}
GEMMA = DECODER | {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_local_base_freq": 45.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
QWEN3_5 = DECODER | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
# For the families that also read images.
VISION = {
    "gemma3": SHAPE | {"image_size": 28, "patch_size": 14},
    "qwen3_5": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32},
}
FAMILIES = {
    "xlm-roberta": {"max_position_embeddings": 66, "type_vocab_size": 1},
    "roberta": {"max_position_embeddings": 66},
    "camembert": {"max_position_embeddings": 66},
    "bert": {"max_position_embeddings": 64},
    "deberta-v2": {
        "max_position_embeddings": 64,
        "relative_attention": True,
        "position_buckets": 16,
        "pos_att_type": ["p2c", "c2p"],
        "pooler_hidden_size": 32,
    },
    "modernbert": {
        "max_position_embeddings": 64,
        "local_attention": 8,
        "cls_token_id": 0,
        "sep_token_id": 2,
        "global_rope_theta": THETA,
        "local_rope_theta": 45.0,
    },
    "llama": DECODER | {"pad_token_id": None},
    "mistral": DECODER | {"sliding_window": 7},
    "qwen2": DECODER,
    "qwen3": DECODER | {"head_dim": 32},
    "phi": DECODER | {"partial_rotary_factor": 0.5},
    "phi3": DECODER | {"sliding_window": 7},
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": QWEN3_5,
    "gpt_neox": {"max_position_embeddings": 64, "rotary_pct": 0.5},
    "gpt2": {"max_position_embeddings": 64, "pad_token_id": None},
    "distilbert": {"max_position_embeddings": 64, "hidden_dim": 64},
    "electra": {"max_position_embeddings": 64, "embedding_size": 16},
    "albert": {"max_position_embeddings": 64, "embedding_size": 16},
    "mpnet": {"max_position_embeddings": 66},
    "bart": {
        "max_position_embeddings": 64,
        "decoder_layers": 1,
        "decoder_attention_heads": 2,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
    },
    "t5": {"d_ff": 64, "d_kv": 16, "decoder_start_token_id": 1},
    "xlnet": {"d_head": 16, "d_inner": 64},
}


def tiny_backbone(folder, family="xlm-roberta", dropout=0.1, dtype=None, mlm_head=False, **changes):
    """A pretrained-looking folder: a body without a head, and a tokenizer that knows words and single characters."""
    import tokenizers
    import torch
    import transformers

    letters = [chr(code) for code in range(33, 127)] + list("áéíóúñü¿¡")
    # The rows after the last word are never used, as most of a real vocabulary's are not.
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *letters, *(f"##{letter}" for letter in letters)]
    pieces += [*FILLER, *CUES.values(), "<mask>"]
    words = tokenizers.Tokenizer(tokenizers.models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    if family not in ("llama", "gpt2"):
        words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 2)])
        special |= {"pad_token": "<pad>", "mask_token": "<mask>"}
    if family == "xlnet":
        template = "$A:0 </s>:0 <s>:2"
        words.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 0), ("</s>", 2)])
        special |= {"padding_side": "left", "model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    if family == "distilbert":
        # As its real tokenizer has them, though the model takes no token types.
        special["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)

    ids = {"vocab_size": len(pieces) + 50, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    settings = copy.deepcopy({**SHAPE, **ids, **FAMILIES[family], **changes})
    if "layer_types" in settings:
        settings["layer_types"] = (settings["layer_types"] * 2)[: settings["num_hidden_layers"]]
    if family in VISION:
        settings = {"text_config": settings, "vision_config": dict(VISION[family]), "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(family, **settings)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, dropout)
    torch.manual_seed(0)
    auto = transformers.AutoModelForMaskedLM if mlm_head else transformers.AutoModel
    # As they are published, with other names for their weights than a classifier's.
    auto = transformers.AutoModelForImageTextToText if family in VISION else auto
    auto.from_config(config).to(dtype or torch.float32).save_pretrained(folder)
    return Path(folder)


def polar_folder(folder, rows=(160, 41, 30), languages=("eng", "spa"), seed=0):
    """Train, dev and test in POLAR's layout, with this many rows of each language."""
    random = np.random.default_rng(seed)
    for split, count in zip(("train", "dev", "test"), rows, strict=True):
        Path(folder, split).mkdir(parents=True, exist_ok=True)
        for lang in languages:
            with Path(folder, split, f"{lang}.csv").open("w", newline="", encoding="utf-8") as file:
                table = csv.writer(file)
                table.writerow(["id", "text", *LABELS])
                for row in range(count):
                    polarized = random.random() < 0.6
                    gold = [polarized, *(polarized & (random.random(len(LABELS) - 1) < 0.4))]
                    words = [*random.choice(FILLER, random.integers(4, 14))]
                    words += [CUES[label] for label, holds in zip(LABELS, gold, strict=True) if holds]
                    table.writerow([f"{lang}-{split}-{row}", " ".join(random.permutation(words)), *map(int, gold)])
    return Path(folder)
