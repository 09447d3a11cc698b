"""Ids: cleaning the given ones, making the missing ones, and noticing repeats in eight bytes a row."""

import re
from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np

from polarkit.data.tables import ESCAPED, Table
from polarkit.errors import UserError

_ROUNDED = re.compile(r"^\d[.,]\d+[eE]\+\d\d$")


def digests(strings: Iterable[str]) -> np.ndarray:
    """64-bit hashes that are the same in every process and release."""
    hashes = np.fromiter((blake2b(string.encode(), digest_size=8).digest() for string in strings), "S8")
    return hashes.view(">u8").astype(np.uint64)


class Occurrences:
    """Counts digests across chunks. A set of Python strings would make memory grow ten times as fast."""

    def __init__(self) -> None:
        # Sorted runs of falling length, so that each digest is merged only a logarithmic number of times.
        self.runs: list[np.ndarray] = []

    def earlier(self, chunk: np.ndarray) -> np.ndarray:
        """How often each digest has occurred before its place."""
        order = np.argsort(chunk, kind="stable")
        run = chunk[order]
        counts = np.arange(len(run)) - np.searchsorted(run, run)
        for old in self.runs:
            first = np.searchsorted(old, run)
            again = np.flatnonzero(old.take(first, mode="clip") == run)
            counts[again] += np.searchsorted(old, run[again], "right") - first[again]
        while self.runs and len(self.runs[-1]) <= len(run):
            run = np.concatenate([self.runs.pop(), run])
            run.sort(kind="stable")
        self.runs += [run] if len(run) else []
        earlier = np.empty_like(counts)
        earlier[order] = counts
        return earlier


def hash_ids(texts: Sequence[str], seen: Occurrences) -> list[str]:
    hashes = digests(texts)
    return [f"{h:016x}-{n + 1}" for h, n in zip(hashes.tolist(), seen.earlier(hashes).tolist(), strict=True)]


def given_ids(table: Table, column: str) -> list[str]:
    ids = [cell.strip() for cell in table.cells(column)]
    joined = "\n".join(ids)
    if "+" in joined and (rounded := [row for row, cell in enumerate(ids) if _ROUNDED.fullmatch(cell)]):
        raise UserError(
            f"{table.place(rounded[0], column)}: the id {ids[rounded[0]]} was stored as a number and has lost digits. "
            "Export the column as text, or pass --id_column none."
        )
    # The table writer puts an apostrophe before an id that a spreadsheet would run. It is no part of the id.
    return [ESCAPED.sub("", cell) for cell in ids] if "'" in joined else ids
