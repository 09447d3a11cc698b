"""Values inside values: JSON in a cell, dotted paths into it, and texts that come in pieces."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

# Messages list the paths inside a column down to this depth.
LISTED_DEPTH = 4
# Python's parser is slow and recursive, so it is not given more than this many characters.
LONGEST_LITERAL = 100_000
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"')


def structure(cell: str) -> list | dict | None:
    """The list or object that a cell spells out, as JSON or as Python prints it. None for any other text."""
    cell = cell.strip()
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        # NumPy prints no commas, and Python would take ['a' 'b'] for one string.
        if len(cell) > LONGEST_LITERAL or re.search(r"\0\s*\0", _QUOTED.sub("\0", cell)):
            return None
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, list | dict) else None


def plain(value: Any) -> Any:
    """A program's value as JSON would hold it."""
    if isinstance(value, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)
    return [plain(item) for item in value] if type(value) in (list, tuple) else value


def follow(value: Any, keys: Sequence[str]) -> Any:
    """What lies at a path, or None. A number picks from a list, and any other key is looked up in each of its items."""
    if not keys:
        return value
    if isinstance(value, str):
        value = structure(value)
    if isinstance(value, dict):
        return follow(value.get(keys[0]), keys[1:])
    if not isinstance(value, list):
        return None
    if keys[0].isdecimal():
        return follow(value[int(keys[0])], keys[1:]) if int(keys[0]) < len(value) else None
    found = [own for item in value if (own := follow(item, keys)) is not None]
    return found if found or not value else None


def paths_in(value: Any, name: str, depth: int = LISTED_DEPTH) -> Iterator[str]:
    """The paths to the innermost values, for a message."""
    if isinstance(value, str):
        value = structure(value)
    if isinstance(value, list) and joined_text(value) is None:
        value = next((item for item in value if isinstance(item, dict)), None)
    if not isinstance(value, dict) or not depth:
        yield name
        return
    for key, item in value.items():
        yield from paths_in(item, f"{name}.{key}", depth - 1)


def joined_text(value: Any) -> str | None:
    """A list of tokens, or of a chat message's plain and formatted pieces, as one text. None for anything else."""
    if not isinstance(value, list):
        return None
    pieces = [item["text"] if _is_formatted_piece(item) else item for item in value]
    if not all(isinstance(piece, str) for piece in pieces):
        return None
    are_tokens = pieces == value and all(piece == piece.strip() for piece in pieces)
    return (" " if are_tokens else "").join(pieces)


def _is_formatted_piece(item: Any) -> bool:
    """A whole message has a type and a text too, but also an id."""
    return isinstance(item, dict) and {"type", "text"} <= item.keys() and "id" not in item
