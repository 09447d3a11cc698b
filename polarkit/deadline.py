"""A moment by which work must stop. Long loops ask, and without a deadline the answer is always to go on."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from time import monotonic

_END = ContextVar("end", default=math.inf)


class OutOfTime(Exception):
    """The work can't be finished by its deadline."""


@contextlib.contextmanager
def within(seconds: float) -> Iterator[None]:
    token = _END.set(monotonic() + seconds)
    try:
        yield
    finally:
        _END.reset(token)


def require_time(seconds: float = 0.0) -> None:
    """Raise OutOfTime unless that many seconds are left."""
    if monotonic() + seconds > _END.get():
        raise OutOfTime
