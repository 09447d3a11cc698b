"""What the hardware can do, and how batches reach it."""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from polarkit.distributed import log_main
from polarkit.errors import UserError
from polarkit.models.fast import cpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SCORING_REMEDY = "Lower --max_tokens_per_batch (try 2048)."
OTHER_BUILD = "Install a build that suits the card and its driver, from https://pytorch.org/get-started/locally."
# The allocators of the CPU and of Apple's GPUs raise a plain RuntimeError.
OUT_OF_MEMORY = ("can't allocate memory", "MPS backend out of memory", "Invalid buffer size")


def own_device() -> torch.device:
    """The device that this process has been put on. Asking Accelerate would join, or wait for, the other processes."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device("cpu")
    if accelerator and not _wants_cpu():
        device = torch.device(accelerator.type, torch.accelerator.current_device_index())
    check_gpu(device)
    return device


def _wants_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")


@functools.cache
def check_gpu(device: torch.device) -> None:
    """Say so, once, if this machine has an NVIDIA card that this build of torch can't use."""
    if device.type == "cuda" and torch.version.cuda:
        oldest = min(int(name.partition("_")[2].rstrip("af")) for name in torch.cuda.get_arch_list())
        if torch.cuda.get_device_capability(device) < divmod(oldest, 10):
            raise UserError(
                f"torch {torch.__version__} has no code for a {torch.cuda.get_device_name(device)}. {OTHER_BUILD} "
                "To use the CPU, set CUDA_VISIBLE_DEVICES=-1."
            )
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0] in ("", "-1")
    if device.type == "cpu" and not (hidden or _wants_cpu() or torch.cuda.is_available()) and _has_nvidia_card():
        cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "was built without CUDA"
        log_main(f"note: this runs on the CPU, though there is a GPU: torch {torch.__version__} {cause}. {OTHER_BUILD}")


def _has_nvidia_card() -> bool:
    program = shutil.which("nvidia-smi")
    return program is not None and b"GPU 0" in subprocess.run([program, "--list-gpus"], capture_output=True).stdout


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu.has_bf16()


def training_precision(device: torch.device, width: int) -> str:
    # A bare `accelerate launch` also says "no", so only a positive choice counts.
    configured = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if device.type == "cuda" and configured != "fp16":
        # A config that asks for bf16 may be meant for other cards. A T4 would emulate it, silently and slowly.
        return "bf16" if has_bf16(device) else "fp16"
    return configured if configured in DTYPES else fastest_on_cpu(device, width)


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
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(own in str(error) for own in OUT_OF_MEMORY):
            raise UserError(f"Out of memory. {remedy}") from None
        raise
