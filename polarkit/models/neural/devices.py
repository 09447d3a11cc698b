"""What the hardware can do, and how batches reach it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from polarkit.errors import UserError
from polarkit.models.fast import cpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SCORING_REMEDY = "Lower --max_tokens_per_batch (try 2048)."


def own_device() -> torch.device:
    """The device that this process has been put on. Asking Accelerate would join, or wait for, the other processes."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu.has_bf16()


def training_precision(device: torch.device, width: int) -> str:
    # A bare `accelerate launch` also says "no", so only a positive choice counts.
    configured = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if configured in DTYPES:
        return configured
    if device.type == "cuda":
        return "bf16" if has_bf16(device) else "fp16"
    return fastest_on_cpu(device, width)


def fastest_on_cpu(device: torch.device, width: int) -> str:
    # Narrow matrices gain less than the casts cost.
    return "bf16" if has_bf16(device) and width >= 256 else "fp32"


def to_device(value: Any, device: torch.device) -> Any:
    """Turn nested arrays into tensors. Pinned memory lets the host go on while a GPU copies."""
    if isinstance(value, np.ndarray):
        tensor = torch.from_numpy(value)
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
    if isinstance(value, dict):
        return {name: to_device(item, device) for name, item in value.items()}
    return [to_device(item, device) for item in value]


@contextlib.contextmanager
def memory_advice(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # The CPU allocator raises a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise UserError(f"Out of memory. {remedy}") from None
        raise
