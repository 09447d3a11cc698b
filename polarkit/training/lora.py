"""LoRA through PEFT, for encoders and decoders alike."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from polarkit.models.neural.backend import cast_weights
from polarkit.storage.files import read_json, write_json

ADAPTER = "default"


def add_adapter(model: Any, rank: int) -> Any:
    """Changes `model` in place, so that it still runs as a stock model. Returns PEFT's handle on it."""
    import peft

    inside = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and re.search(r"\.\d+\.", name) and module.weight.requires_grad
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
    adapted = peft.get_peft_model(model, config, ADAPTER)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return adapted


def speed_up(model: Any) -> None:
    """PEFT widens each input to fp32, and makes three more passes over each output than the products need."""
    from peft.tuners import lora

    for module in model.modules():
        if type(module) is lora.Linear:
            module.forward = partial(_add_in_place, module)


def _add_in_place(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    rows, device = inputs.flatten(0, -2), inputs.device.type
    if torch.is_autocast_enabled(device):
        # Otherwise each product would cast, and keep, a copy of its own.
        rows = rows.to(torch.get_autocast_dtype(device))
    outputs, up = layer.base_layer(rows), layer.lora_B[ADAPTER].weight
    outputs.addmm_(layer.lora_A[ADAPTER](rows), up.to(outputs.dtype).T, alpha=layer.scaling[ADAPTER])
    return outputs.unflatten(0, inputs.shape[:-1])


def save_adapter(adapted: Any, folder: Path, base_name: str, revision: str | None) -> None:
    adapted.save_pretrained(folder, save_embedding_layers=False)
    # PEFT writes the backbone's local path into both files.
    (folder / "README.md").unlink(missing_ok=True)
    config = folder / "adapter_config.json"
    write_json(config, {**read_json(config), "base_model_name_or_path": base_name, "revision": revision})


def merge_adapter(adapted: Any, dtype: torch.dtype) -> Any:
    """A stock model, since `pipeline()` can't use an adapter alone. Matrices are merged one at a time, in place."""
    return cast_weights(adapted.merge_and_unload(), dtype)
