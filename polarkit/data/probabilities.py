"""The probability dataset: what a model said about rows that it never trained on. It never holds text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from polarkit.data.languages import normalise
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts
from polarkit.errors import UserError

SPLITS = ("train", "validation", "test")
# Train and validation together, in scores and reports.
POOLED = "cross-validated"
MATRICES = ("prob", "gold", "soft", "pred", "score")


@dataclass(frozen=True)
class Probabilities:
    """One split. The matrices are float32 (rows, labels), with NaN where a value is unknown."""

    labels: tuple[str, ...]
    ids: np.ndarray
    langs: np.ndarray
    prob: np.ndarray
    gold: np.ndarray
    soft: np.ndarray | None = None
    # The ungated decisions, as booleans. Without them, `prob` decides at 0.5.
    pred: np.ndarray | None = None
    # A run's values before calibration, which are what its stock model gives.
    score: np.ndarray | None = None

    @classmethod
    def of(cls, posts: Posts, labels: tuple[str, ...], prob: np.ndarray) -> "Probabilities":
        return cls(labels, posts.ids, posts.langs, prob.astype(np.float32), posts.gold, posts.soft)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray | slice) -> "Probabilities":
        columns = {name: getattr(self, name) for name in ("ids", "langs", *MATRICES)}
        return replace(self, **{name: column[rows] for name, column in columns.items() if column is not None})

    def uncalibrated(self) -> "Probabilities":
        """With a run's scores in the place of its probabilities."""
        return self if self.score is None else replace(self, prob=self.score, score=None, pred=None)

    def of_labels(self, labels: tuple[str, ...]) -> "Probabilities":
        """The same rows, with only these of its labels."""
        columns = [self.labels.index(label) for label in labels]
        matrices = {name: values[:, columns] for name in MATRICES if (values := getattr(self, name)) is not None}
        return replace(self, labels=labels, **matrices)


def joined(splits: Sequence[Probabilities]) -> Probabilities:
    """The rows of several splits as one. Votes and decisions are kept only if all have them."""
    columns = {name: [getattr(split, name) for split in splits] for name in ("ids", "langs", *MATRICES)}
    whole = {name: np.concatenate(parts) for name, parts in columns.items() if all(part is not None for part in parts)}
    return Probabilities(splits[0].labels, **whole)


def with_pooled(splits: dict[str, Probabilities]) -> dict[str, Probabilities]:
    """For a model that learnt from train and validation alike, and so is best judged on both."""
    return {POOLED: joined([splits["train"], splits["validation"]]), **splits}


def shown_splits(names: Collection[str]) -> list[str]:
    """The pooled rows stand in the place of their two parts."""
    return [name for name in names if POOLED not in names or name not in ("train", "validation")]


def in_label_order(values: np.ndarray, labels: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """The wanted labels' columns, found by name, with NaN for a label that is absent."""
    absent = np.full(len(values), np.nan, dtype=np.float32)
    return np.stack([values[:, labels.index(label)] if label in labels else absent for label in wanted], axis=1)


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


def read_probabilities(folder: Path) -> dict[str, Probabilities]:
    """The splits that a folder has, checked. The Hub's own layout, data/test-00000-of-00001.parquet, is read too."""
    splits = {}
    for name in SPLITS:
        whole = folder / f"{name}.parquet"
        files = [whole] if whole.is_file() else sorted(folder.glob(f"data/{name}-*.parquet"))
        if files:
            try:
                table = pa.concat_tables([pq.ParquetFile(file).read() for file in files])
            except pa.ArrowException as error:
                raise UserError(f"{files[0]} is not readable Parquet ({error}). Copy or make it again.") from None
            if table.num_rows:
                splits[name] = _parse(table, files[0])
    if not splits:
        raise UserError(
            f"{folder} has no rows in a validation.parquet or test.parquet. "
            "Name the --output_dir of train.py or ensemble.py, or a folder of such files."
        )
    labels = {label for split in splits.values() for label in split.labels}
    for name, split in splits.items():
        if absent := sorted(labels.difference(split.labels)):
            raise UserError(f"{folder}: {name}.parquet has no column prob_{absent[0]}, as other splits do. Add it.")
    return splits


def _parse(table: pa.Table, file: Path) -> Probabilities:
    names = table.column_names
    labels = tuple(name.removeprefix("prob_") for name in names if name.startswith("prob_"))
    if "id" not in names or not labels or len(set(names)) < len(names):
        raise UserError(f"{file} needs one id column and one prob_<label> column a label. It has: {', '.join(names)}.")
    ids = _strings(table, "id", "", file)
    if (ids == "").any():
        raise UserError(f"{file}, row {(ids == '').argmax() + 1}: the id is empty. Give every row an id.")
    first_rows: dict[str, int] = {}
    for row, row_id in enumerate(ids.tolist(), 1):
        if first_rows.setdefault(row_id, row) != row:
            raise UserError(f"{file}, row {row}: the id {row_id!r} is also in row {first_rows[row_id]}. Remove one.")

    def matrix(name: str) -> np.ndarray:
        return np.stack([_numbers(table, f"{name}_{label}", ids, file) for label in labels], axis=1)

    soft, pred, score = matrix("soft"), matrix("pred"), matrix("score")
    langs = _strings(table, "lang", UNKNOWN_LANGUAGE, file)
    codes = {lang: normalise(lang) for lang in set(langs)}
    return Probabilities(
        labels,
        ids,
        np.array([codes[lang] for lang in langs], object),
        matrix("prob"),
        matrix("gold"),
        None if np.isnan(soft).all() else soft,
        None if np.isnan(pred).all() else pred == 1,
        None if np.isnan(score).all() else score,
    )


def _strings(table: pa.Table, name: str, missing: str, file: Path) -> np.ndarray:
    if name not in table.column_names:
        return np.full(table.num_rows, missing, dtype=object)
    try:
        return np.array(pc.fill_null(table[name].cast(pa.string()), missing).to_pylist(), dtype=object)
    except pa.ArrowException:
        raise UserError(f"{file}: column {name} holds {table[name].type}. It must hold strings.") from None


def _numbers(table: pa.Table, name: str, ids: np.ndarray, file: Path) -> np.ndarray:
    if name not in table.column_names:
        return np.full(table.num_rows, np.nan, dtype=np.float32)
    try:
        values = table[name].cast(pa.float32(), safe=False).to_numpy()
    except pa.ArrowException as error:
        raise UserError(f"{file}: column {name} must hold numbers from 0 to 1 ({error}).") from None
    if name.startswith(("gold_", "pred_")):
        valid, remedy = (values == 0) | (values == 1), "is not 0 or 1. Use null where the label is unknown"
    else:
        valid, remedy = (values >= 0) & (values <= 1), "is not a probability. Put logits through a sigmoid or softmax"
    wrong = ~valid & ~np.isnan(values)
    if wrong.any():
        row = wrong.argmax()
        raise UserError(f"{file}, row {row + 1} (id {ids[row]!r}), column {name}: {values[row]:g} {remedy}.")
    return values
