"""Admitting a fast path only after it has given the plain computation's answer on this machine."""

import functools
from collections.abc import Callable, Sequence

import torch

from polarkit.distributed import log_main


def passes(what: str, measure_error: Callable[[], float], tolerance: float) -> bool:
    """An internal function of torch can be renamed, refuse its arguments or change its meaning in any release."""
    try:
        error = measure_error()
    except Exception as failure:
        return _decline(what, type(failure).__name__)
    return error < tolerance or _decline(what, f"it was off by {error:.2g}")


def noise(*shape: int) -> torch.Tensor:
    """From a generator of its own, since a check must not change the numbers that a seeded run goes on to draw."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def noisy_linear(inputs: int, outputs: int) -> torch.nn.Linear:
    linear = torch.nn.Linear(inputs, outputs, device="meta")
    linear.weight, linear.bias = map(torch.nn.Parameter, (noise(outputs, inputs) / inputs**0.5, noise(outputs)))
    return linear


def relative_error(fast: Sequence[torch.Tensor], plain: Sequence[torch.Tensor]) -> float:
    """The largest among pairs of results."""
    pairs = zip(fast, plain, strict=True)
    return (
        torch.stack([(ours.float() - stock.float()).norm() / stock.float().norm() for ours, stock in pairs])
        .max()
        .item()
    )


@functools.cache
def _decline(what: str, reason: str) -> bool:
    log_main(f"{what} does not work here ({reason}), so a slower way is used.")
    return False
