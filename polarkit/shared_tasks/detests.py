"""DETESTS-Dis (IberLEF 2024): whether a Spanish post holds a stereotype, and whether that is implicit."""

import json
import re
from collections.abc import Sequence

import numpy as np

from polarkit.data.labels import Complaint, read_columns
from polarkit.data.posts import Posts
from polarkit.data.probabilities import Probabilities
from polarkit.data.tables import Table, listing
from polarkit.errors import UserError
from polarkit.evaluation.metrics import class_shares, decisions_of
from polarkit.registry import SHARED_TASKS
from polarkit.tasks import SharedTask, Task

STEREOTYPE = Task("stereotype", ("stereotype",), "binary", shared_task="detests", number=1)
IMPLICITNESS = Task(
    "implicitness", ("Implicit", "Explicit", "NoStereotype"), "exclusive", "icm", shared_task="detests", number=2
)
# The corpus has no column for each class of IMPLICITNESS. The classes follow from these.
VOTED_COLUMNS = ("stereotype", "implicit")


@SHARED_TASKS.register
class DetestsDis(SharedTask):
    """Two subtasks, each scored on decisions (the hard track) and against the annotators' votes (the soft track)."""

    name = "detests"
    title = "DETESTS-Dis"
    tasks = (STEREOTYPE, IMPLICITNESS)

    pools_languages = True
    has_soft_track = True
    has_submissions = True
    has_own_format = True

    def label_columns(self, task: Task) -> tuple[str, ...]:
        return VOTED_COLUMNS if task == IMPLICITNESS else task.labels

    def derive_labels(
        self, subtask: Task, table: Table, complain: Complaint
    ) -> tuple[np.ndarray, np.ndarray | None] | None:
        # A prediction table does have a column for each class.
        if subtask != IMPLICITNESS or table.find("NoStereotype"):
            return None
        gold, votes, _ = read_columns(table, VOTED_COLUMNS, complain)
        stereotype, implicit = gold.T
        hard = _implicitness(np.where(implicit == 1, 1, stereotype), implicit)
        return hard, None if votes is None else _implicitness(*votes.T)

    def label_cells(self, task: Task, values: np.ndarray) -> dict[str, np.ndarray]:
        if task != IMPLICITNESS:
            return super().label_cells(task, values)
        stereotype = values[:, 0] + values[:, 1]
        return {"stereotype": stereotype.clip(0, 1), "implicit": values[:, 0] / np.maximum(stereotype, 1e-9)}

    def credit(self, task: Task, train: Posts) -> str | None:
        if task.rules is not self:
            return None
        return "Data in the layout of DETESTS-Dis (IberLEF 2024). The corpus itself is under its organisers' terms."

    def subtask_name(self, subtask: Task) -> str:
        return f"t{subtask.number}"

    def submission_name(self, subtask: Task, team: str, soft: bool) -> str:
        return f"{team}_{self.subtask_name(subtask)}_{'soft' if soft else 'hard'}_run1"

    def submission_files(self, subtask: Task, split: Probabilities, team: str, soft: bool) -> dict[str, str]:
        classes = _official_classes(subtask)
        values: list[object]
        if soft:
            values = [dict(zip(classes, row, strict=True)) for row in class_shares(subtask, split.prob).tolist()]
        else:
            values = [classes[choice] for choice in class_shares(subtask, decisions_of(subtask, split)).argmax(axis=1)]
        rows = zip(split.ids, values, strict=True)
        items = [{"test_case": "DETESTS-Dis", "id": post_id, "value": value} for post_id, value in rows]
        content = json.dumps(items, indent=1, allow_nan=False) + "\n"
        return {f"{self.submission_name(subtask, team, soft)}.json": content}

    def is_submitted_file(self, name: str) -> bool:
        return bool(re.search(r"_t\d_(hard|soft)[^/]*\.json$", name))

    def is_in_own_format(self, table: Table) -> bool:
        return table.find("value") is not None

    def read_own_format(self, subtask: Task, table: Table) -> tuple[np.ndarray, bool]:
        classes = _official_classes(subtask)
        column = table.require("value", "")
        cells = table.cells(column)
        soft = cells[0].startswith("{")
        rows = []
        for row, cell in enumerate(cells):
            shares = _soft_value(cell, classes) if soft else _hard_value(cell, classes)
            if shares is None:
                form = "a number from 0 to 1 for each of" if soft else "one of"
                raise UserError(
                    f"{table.place(row, column)}: {cell[:80]!r} is not a {'soft' if soft else 'hard'} value of "
                    f"{subtask.name}. Check --task, or write {form} {listing(classes)}."
                )
            rows.append(shares)
        values = np.array(rows, np.float64)
        return values if soft else values[:, -len(subtask.labels) :], soft


def _implicitness(stereotype: np.ndarray, implicit: np.ndarray) -> np.ndarray:
    """Implicit, Explicit and NoStereotype, as the organisers derive them."""
    # Without a stereotype there is nothing to be implicit, so a blank there hides nothing.
    implicit = np.where(stereotype == 0, 0, implicit)
    classes = np.stack([stereotype * implicit, stereotype * (1 - implicit), 1 - stereotype], axis=1)
    return np.where(np.isnan(classes).any(axis=1, keepdims=True), np.nan, classes).astype(np.float32)


def _official_classes(subtask: Task) -> tuple[str, ...]:
    """The organisers' names for `subtask.classes`."""
    return ("NoStereotype", "Stereotype") if subtask.label_type == "binary" else subtask.classes


def _hard_value(cell: str, classes: Sequence[str]) -> list[float] | None:
    return [cell == name for name in classes] if cell in classes else None


def _soft_value(cell: str, classes: Sequence[str]) -> list[float] | None:
    try:
        given = json.loads(cell)
        shares = [given[name] for name in classes]
        # 1 - s - i can come out a rounding error below 0, which the official scorer takes.
        return shares if len(given) == len(classes) and all(-1e-6 <= share <= 1 + 1e-6 for share in shares) else None
    except (ValueError, KeyError, TypeError):
        return None
