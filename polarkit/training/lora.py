"""LoRA through PEFT, for encoders and decoders alike."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from polarkit.storage.files import read_json, write_json


def add_adapter(model: Any, rank: int) -> Any:
    """Changes `model` in place, so that it still runs as a stock model. Returns PEFT's handle on it."""
    import peft

    inside = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and re.search(r"\.\d+\.", name)
    ]
    # A pooler may be newly initialised. Unless it is saved, each load would draw another.
    head = {name for name, part in model.named_children() if part is not model.base_model and list(part.parameters())}
    if getattr(model.base_model, "pooler", None) is not None:
        head.add("pooler")
    config = peft.LoraConfig(
        task_type="SEQ_CLS",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[name for name, _ in inside],
        fan_in_fan_out=isinstance(inside[0][1], Conv1D),
        modules_to_save=sorted(head),
    )
    adapted = peft.get_peft_model(model, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return adapted


def save_adapter(adapted: Any, folder: Path, base_name: str, revision: str | None) -> None:
    adapted.save_pretrained(folder, save_embedding_layers=False)
    # PEFT writes the backbone's local path into both files.
    (folder / "README.md").unlink(missing_ok=True)
    config = folder / "adapter_config.json"
    write_json(config, {**read_json(config), "base_model_name_or_path": base_name, "revision": revision})


def merge_adapter(adapted: Any) -> Any:
    """A stock model, since `pipeline()` can't use an adapter alone. In bf16 the adapter's part would round away."""
    return adapted.float().merge_and_unload()
