"""Types for numeric flags, so that a value out of range is refused before any work."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


def number(kind: type[Number], low: float, high: float = math.inf, *, above: bool = False) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)) or (above and value == low):
            upper = f" and at most {high}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be {'above' if above else 'at least'} {low}{upper}, not {text}")
        return value

    # argparse names the type by this in its own message.
    parse.__name__ = kind.__name__
    return parse


COUNT = number(int, 1)
POSITIVE = number(float, 0, above=True)
SHARE = number(float, 0, 1)
