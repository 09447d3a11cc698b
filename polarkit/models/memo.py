"""The results of recent inputs, so that a copy of one is not scored again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Of a key, for a first sieve that lets few of the remembered ones through to the exact search.
LOW_BITS = (1 << 20) - 1


class Lookup(NamedTuple):
    """Where the results of a chunk's rows will come from."""

    # The first row with each input that must be scored, and the slots that will keep the results of the first of those.
    new_rows: np.ndarray
    new_slots: np.ndarray
    # The slots of the inputs that were met before.
    old_slots: np.ndarray
    # For each row, its place among the new results followed by the old ones.
    places: np.ndarray


class Memo:
    """Keeps the results of the last `capacity` distinct inputs, each of which is known by a 64-bit key.

    A chunk may be looked up while earlier ones are still being scored, provided that all are completed in order.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.count = 0
        self.keys = np.empty(0, np.int64)
        self.columns: list[np.ndarray] = []

    def look_up(self, keys: np.ndarray) -> Lookup:
        distinct, first_rows, which = np.unique(keys, return_index=True, return_inverse=True)
        known = self.keys[: self.count]
        slots = np.flatnonzero(np.isin(known & LOW_BITS, distinct & LOW_BITS, kind="table")) if len(known) else known
        found = np.searchsorted(distinct, known[slots]).clip(max=len(distinct) - 1)
        is_same = distinct[found] == known[slots]
        old, old_slots = found[is_same], slots[is_same]

        new_rows = np.sort(np.delete(first_rows, old))
        new_slots = (self.count + np.arange(min(len(new_rows), self.capacity))) % self.capacity
        self.count += len(new_slots)
        self.keys = self._written(self.keys, new_slots, keys[new_rows])
        places = np.argsort(np.concatenate([which[new_rows], old]))
        return Lookup(new_rows, new_slots, old_slots, places[which])

    def complete(self, lookup: Lookup, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From columns with a row for each of `new_rows`, to columns with all of the chunk's rows."""
        pairs = list(zip(self.columns or [new[:0] for new in results], results, strict=True))
        # The old results are read first, since the new ones may take their slots.
        whole = [np.concatenate([new, kept[lookup.old_slots]])[lookup.places] for kept, new in pairs]
        self.columns = [self._written(kept, lookup.new_slots, new) for kept, new in pairs]
        return whole

    def _written(self, kept: np.ndarray, slots: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Arrays grow as they fill, so that scoring one text allocates next to nothing."""
        if (needed := int(slots.max(initial=-1)) + 1) > len(kept):
            larger = np.empty((min(4 * needed, self.capacity), *kept.shape[1:]), kept.dtype)
            larger[: len(kept)] = kept
            kept = larger
        kept[slots] = values[: len(slots)]
        return kept
