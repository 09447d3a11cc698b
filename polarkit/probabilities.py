"""The probability dataset: what a model said about rows that it never trained on. It never holds text."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from polarkit.data.posts import Posts

SPLITS = ("train", "validation", "test")
MATRICES = ("prob", "gold", "soft", "pred")


@dataclass(frozen=True)
class Probabilities:
    """One split. The matrices are float32 (rows, labels), with NaN where a value is unknown."""

    labels: tuple[str, ...]
    ids: np.ndarray
    langs: np.ndarray
    prob: np.ndarray
    gold: np.ndarray
    soft: np.ndarray | None = None
    # An ensemble's ungated decisions, as booleans.
    pred: np.ndarray | None = None

    @classmethod
    def of(cls, posts: Posts, labels: tuple[str, ...], prob: np.ndarray) -> "Probabilities":
        return cls(labels, posts.ids, posts.langs, prob.astype(np.float32), posts.gold, posts.soft)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray | slice) -> "Probabilities":
        columns = {name: getattr(self, name) for name in ("ids", "langs", *MATRICES)}
        return replace(self, **{name: column[rows] for name, column in columns.items() if column is not None})


def write_probabilities(folder: Path, splits: dict[str, Probabilities]) -> None:
    # load_dataset breaks on an empty split, and on splits whose columns differ.
    splits = {name: split for name, split in splits.items() if len(split)}
    matrices = [name for name in MATRICES if any(getattr(split, name) is not None for split in splits.values())]
    folder.mkdir(parents=True, exist_ok=True)
    for name, split in splits.items():
        columns = {"id": pa.array(split.ids, pa.string()), "lang": pa.array(split.langs, pa.string())}
        for matrix in matrices:
            values = getattr(split, matrix)
            values = np.full(split.prob.shape, np.nan) if values is None else values
            for label, column in zip(split.labels, values.T.astype(np.float32), strict=True):
                cells = pa.array(column, from_pandas=True)
                columns[f"{matrix}_{label}"] = cells.cast(pa.int8()) if matrix == "pred" else cells
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
