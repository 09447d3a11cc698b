"""Joining members on id and label name, and refusing members that were not scored on the same rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from polarkit.data.probabilities import Probabilities, in_label_order
from polarkit.ensembling.members import Member
from polarkit.errors import UserError
from polarkit.tasks import Task

SAME_DATA = "Train all members with the same --data, --languages and --max_eval_samples."
SAME_SPLIT = " A file that is split for you needs the same --labels too, or else a `split` column of its own."


@dataclass(frozen=True)
class JoinedSplit:
    """One split, in the first member's row order."""

    # Ids, languages, gold and votes, in the task's labels. Its `prob` is the first member's.
    split: Probabilities
    # (members, rows, labels), NaN where a member is silent.
    prob: np.ndarray


def align(task: Task, members: Sequence[Member]) -> tuple[dict[str, JoinedSplit], list[str]]:
    """The splits that all members have, and notes on out-of-fold rows that could not be used."""
    aligned, notes = {}, []
    for name in ("validation", "test"):
        lacking = [member for member in members if name not in member.splits]
        if not lacking:
            aligned[name] = _join(task, members, name, _same_ids(members, name))
        elif name == "validation" or len(lacking) < len(members):
            why = "An ensemble is fitted on it" if name == "validation" else "Other members have one"
            raise UserError(f"{lacking[0].ref} has no {name} split ({name}.parquet). {why}. {SAME_DATA}")
    lacking = [member for member in members if "train" not in member.splits]
    if not lacking:
        # --max_train_samples and --languages may rightly differ between members, so these rows need only overlap.
        each = [set(member.splits["train"].ids.tolist()) for member in members]
        common = set.intersection(*each)
        if len(common) < (total := len(set.union(*each))):
            notes.append(f"Of {total:,} out-of-fold training rows, the {len(common):,} that all members have are used.")
        if common:
            ids = [row_id for row_id in members[0].splits["train"].ids.tolist() if row_id in common]
            aligned["train"] = _join(task, members, "train", ids)
    elif len(lacking) < len(members):
        names = ", ".join(member.name for member in lacking)
        notes.append(f"Out-of-fold training rows would join the fit if these members had them too (--folds): {names}.")
    return aligned, notes


def _same_ids(members: Sequence[Member], name: str) -> list[str]:
    first = members[0]
    for other in members[1:]:
        for has, lacks in ((first, other), (other, first)):
            present = set(lacks.splits[name].ids.tolist())
            ids = has.splits[name].ids.tolist()
            if missing := [row for row, row_id in enumerate(ids) if row_id not in present]:
                raise UserError(
                    f"The members' ids differ: {has.place(name, missing[0])} is not in {lacks.ref}, "
                    f"which lacks {len(missing):,} of that file's {len(ids):,} ids. {SAME_DATA}"
                    + (SAME_SPLIT if first.task and first.task != other.task and not first.task.shared_task else "")
                )
    return first.splits[name].ids.tolist()


def _join(task: Task, members: Sequence[Member], name: str, ids: list[str]) -> JoinedSplit:
    splits, positions = [], []
    for member in members:
        row_of = {row_id: row for row, row_id in enumerate(member.splits[name].ids.tolist())}
        positions.append(np.array([row_of[row_id] for row_id in ids]))
        splits.append(member.splits[name].take(positions[-1]))

    def place(number: int, row: int) -> str:
        return members[number].place(name, int(positions[number][row]))

    def agreed(matrix: str) -> np.ndarray:
        """What any member knows, provided that no two disagree."""
        values = np.full((len(ids), len(task.labels)), np.nan, dtype=np.float32)
        said_by = np.zeros(values.shape, dtype=np.int16)
        for number, split in enumerate(splits):
            if getattr(split, matrix) is not None:
                own = in_label_order(getattr(split, matrix), split.labels, task.labels)
                if len(clashes := np.argwhere(abs(own - values) > 1e-4)):
                    row, column = clashes[0].tolist()
                    earlier = members[said_by.item(row, column)]
                    raise UserError(
                        f"The members' labels differ: {matrix}_{task.labels[column]} is {own[row, column]:g} in "
                        f"{place(number, row)}, but {values[row, column]:g} in {earlier.ref}. " + SAME_DATA
                    )
                said_by[np.isnan(values)] = number
                values = np.where(np.isnan(values), own, values)
        return values

    prob = np.stack([in_label_order(split.prob, split.labels, task.labels) for split in splits])
    for number, split in enumerate(splits):
        if (differs := split.langs != splits[0].langs).any():
            row = int(differs.argmax())
            raise UserError(
                f"The members' languages differ: {place(number, row)} is {split.langs[row]!r}, "
                f"but {splits[0].langs[row]!r} in {members[0].ref}. {SAME_DATA} "
                "Where a file names no language, give each the same --language."
            )
        if task.label_type == "exclusive":
            silent = np.isnan(prob[number]).all(axis=1)
            if (unsound := ~silent & ~np.isclose(prob[number].sum(axis=1), 1, atol=0.01)).any():
                row = int(unsound.argmax())
                raise UserError(
                    f"{place(number, row)}: the probabilities of {', '.join(task.labels)} do not sum to 1. "
                    "These classes exclude each other, so use members that were trained on the same classes."
                )
    gold, soft = agreed("gold"), agreed("soft")
    joined = replace(splits[0], labels=task.labels, prob=prob[0], gold=gold, pred=None)
    return JoinedSplit(replace(joined, soft=None if np.isnan(soft).all() else soft), prob)
