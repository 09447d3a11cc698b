"""Admitting a fast path only after it has given the plain computation's answer on this machine."""

import functools
from collections.abc import Callable, Sequence

import torch

from polarkit.distributed import log_main


def passes(what: str, measure_error: Callable[[], float], tolerance: float) -> bool:
    """An internal function of torch can be renamed, refuse its arguments or change its meaning in any release."""
    try:
        # A check must not change the random numbers that a seeded run goes on to draw.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            error = measure_error()
    except Exception as failure:
        return _decline(what, type(failure).__name__)
    return error < tolerance or _decline(what, f"it was off by {error:.2g}")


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
