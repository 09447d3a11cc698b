"""The sample as a labeller gets it: texts and empty label columns, and nothing that the model said."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from polarkit.data.grouping import Grouping
from polarkit.data.headers import DRAWN_FOR
from polarkit.data.ids import digests
from polarkit.data.sources import read_tables
from polarkit.data.tables import Table, canonical
from polarkit.errors import UserError
from polarkit.settings.config import FOR_TRAINING, ReadOptions
from polarkit.study.scored import ScoredTable

CHANCE = "chance"


def make_sheet(scored: ScoredTable, rows: np.ndarray, chance: np.ndarray | None) -> pa.Table:
    """`chance` is None for posts that were picked for training."""
    posts = scored.posts(rows)
    ids = pc.if_else(pc.equal(posts["id"], ""), None, posts["id"]).cast(scored.id_type)
    first = {"id": ids, "text": posts["text"]}
    last = {label: pa.nulls(len(rows), pa.float64()) for label in scored.labels}
    if chance is None:
        last |= {CHANCE: pa.nulls(len(rows), pa.float64()), DRAWN_FOR: pa.repeat(FOR_TRAINING, len(rows))}
        if "lang" in scored.has and "lang" not in map(canonical, scored.grouping.names):
            first["lang"] = posts["lang"]
    else:
        last[CHANCE] = pa.array([float(f"{own:.8g}") for own in chance])
    if taken := [label for label in scored.labels if canonical(label) in (*first, CHANCE, DRAWN_FOR)]:
        raise UserError(f"A sample needs the column {taken[0]!r} for itself. Rename prob_{taken[0]} in {scored.name}.")
    keys = [scored.groups.keys[code] for code in scored.groups.codes[rows]]
    by = dict(zip(free_names(scored.grouping.names, [*first, *last]), zip(*keys, strict=True), strict=True))
    # Hashes shuffle the posts, so a labeller who stops early leaves a random part. They also mark each round's end.
    return pa.table(first | by | last).take(np.argsort(digests(posts["id"].to_pylist()), kind="stable"))


def free_names(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    """As in a prediction table, a column whose name is taken becomes input_NAME."""
    return [f"input_{name}" if canonical(name) in map(canonical, taken) else name for name in names]


def is_untouched(table: Table, by: Sequence[str]) -> bool:
    """Whether it is a sample in which nobody has written."""
    filled_by_us = {"id", "text", "lang", CHANCE, DRAWN_FOR, *map(canonical, Grouping.parse(by).names)}
    others = (column for column in table.header if canonical(column) not in filled_by_us)
    return CHANCE in table.header and not any(any(table.cells(column)) for column in others)


def check_replaceable(path: Path, is_our_own: Callable[[Table], bool]) -> None:
    """Hours of labelling must not be lost to a slip. A command replaces only what it could have written itself."""
    if path.is_file() and path.stat().st_size:
        with contextlib.suppress(UserError):
            if all(map(is_our_own, read_tables(str(path), ReadOptions()))):
                return
        raise UserError(f"{path} exists, and may hold someone's answers. Choose another --output, or delete it first.")
