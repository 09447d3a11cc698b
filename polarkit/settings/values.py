"""Parsers of a setting's value. Each takes a flag's text or a Python value, and raises ValueError with the reason."""

import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np


@dataclass(frozen=True, eq=False)
class InMemory:
    """Data that a Python program gave in the place of a path: a table, or a table for each split."""

    value: Any
    # The keyword that it was given as, by which messages name it.
    keyword: str = "data"

    def __str__(self) -> str:
        return f"`{self.keyword}`"


# A path, a Hub dataset's id, or tables.
Source = str | InMemory


@dataclass(frozen=True)
class OneOf:
    """One of some names. They are listed only when asked for, since a registry imports its entries to do so."""

    choices: Callable[[], Collection[str]]

    def __call__(self, value: Any) -> str:
        if not isinstance(value, str) or value not in self.choices():
            raise ValueError(f"invalid choice: {_shown(value)} (choose from {', '.join(self.choices())})")
        return value


def one_of(*choices: str) -> OneOf:
    return OneOf(lambda: choices)


def number[Number: (int, float)](
    kind: type[Number], low: float, high: float = math.inf, *, above: bool = False
) -> Callable[[Any], Number]:
    def parse(value: Any) -> Number:
        wanted = numbers.Integral if kind is int else numbers.Real
        try:
            if isinstance(value, bool) or not isinstance(value, str | wanted):
                raise ValueError
            parsed = kind(cast(Any, value))
        except ValueError:
            raise ValueError(f"must be a {'whole ' if kind is int else ''}number, not {_shown(value)}") from None
        if not (low <= parsed <= high and math.isfinite(parsed)) or (above and parsed == low):
            upper = f" and at most {high}" if high < math.inf else ""
            raise ValueError(f"must be {'above' if above else 'at least'} {low}{upper}, not {value}")
        return parsed

    return parse


COUNT = number(int, 1)
POSITIVE = number(float, 0, above=True)
SHARE = number(float, 0, 1)


def boolean(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"must be True or False, not {_shown(value)}")
    return bool(value)


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"must be a string or a path, not {_shown(value)}")
    return os.fspath(value)


def path(value: Any) -> Path:
    return Path(reference(value))


def separator(value: Any) -> str:
    if not text(value):
        raise ValueError("must be one or more characters")
    return value


def count_or_name(value: Any) -> str:
    """A whole number, or the name of a column that holds one."""
    is_name = isinstance(value, str) and any(map(str.isalpha, value))
    return value if is_name else str(COUNT(value))


def reference(value: Any) -> str:
    """A path or a Hub id. In Python, no shell has expanded a leading ~."""
    return os.path.expanduser(text(value))


def references(value: Any) -> tuple[str, ...]:
    """One, or several."""
    return (reference(value),) if isinstance(value, str | os.PathLike) else tuple(map(reference, _items(value)))


def reference_list(value: Any) -> str:
    """One or several, as the one string that is recorded. `listed_references` takes it apart."""
    listed = [own for item in references(value) for own in listed_references(item)]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError("give one or more different Hub ids or folders, with commas between them")
    if listed_references(",".join(listed)) != listed:
        raise ValueError("a folder with a comma in its path can only be given alone")
    return ",".join(listed)


def listed_references(value: str) -> list[str]:
    """A comma parts them, unless it is in the name of a folder."""
    return [value] if os.path.exists(value) else [reference(own.strip()) for own in value.split(",") if own.strip()]


def names(value: Any) -> tuple[str, ...]:
    """A list of names, or one string with commas between them."""
    given = value.split(",") if isinstance(value, str) else map(text, _items(value))
    listed = tuple(name.strip() for name in given if name.strip())
    if not listed or len({name.casefold() for name in listed}) < len(listed):
        raise ValueError("give one or more different names, with commas between them")
    return listed


def names_or_none(value: Any) -> tuple[str, ...]:
    return () if isinstance(value, list | tuple) and not value else names(value)


def weights(value: Any) -> tuple[float, ...]:
    try:
        listed = tuple(map(number(float, 0), value.split(",") if isinstance(value, str) else _items(value)))
    except ValueError:
        listed = ()
    if not 0 < sum(listed) < math.inf:
        raise ValueError(f"{value!r} is not a list such as 0.7,0.3, none negative and not all 0")
    return listed


def source(keyword: str) -> Callable[[Any], Source]:
    def parse(value: Any) -> Source:
        return text(value) if isinstance(value, str | os.PathLike) else InMemory(value, keyword)

    return parse


def sources(value: Any) -> tuple[Source, ...]:
    """The filled-in samples: one path or table, or a list of them."""
    return tuple(map(source("labelled"), value if isinstance(value, list | tuple) else [value]))


def _items(value: Any) -> Iterable[Any]:
    """The order of a set would differ from run to run, and a table or a dictionary would give only its keys."""
    if isinstance(value, set | frozenset | Mapping) or hasattr(value, "columns") or not isinstance(value, Iterable):
        raise ValueError(f"must be a string or a list, not {_shown(value)}")
    return value


def _shown(value: Any) -> str:
    """A table's repr would put the user's texts into the message."""
    return repr(value)[:60] if isinstance(value, str | numbers.Number) else f"a {type(value).__name__}"
