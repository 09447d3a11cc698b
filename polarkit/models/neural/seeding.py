"""torch's random generators belong to the whole process, and polarkit leaves them as it found them."""

import contextlib
import threading
from collections.abc import Iterator

import torch

CPU = torch.device("cpu")
_IN_USE = threading.RLock()


@contextlib.contextmanager
def own_generators(device: torch.device = CPU) -> Iterator[None]:
    """Meanwhile the CPU's generator and the device's may be seeded and drawn from. Threads take turns."""
    with _IN_USE, torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield


def seed_device(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would also reseed GPUs that the caller is using for something else."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)
