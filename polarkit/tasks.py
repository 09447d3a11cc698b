"""What is predicted and how it is scored. A `Task` is data, and a `SharedTask` holds its organisers' rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np

from polarkit.errors import UserError
from polarkit.registry import SHARED_TASKS

if TYPE_CHECKING:
    from polarkit.data.labels import Complaint
    from polarkit.data.posts import Posts
    from polarkit.data.probabilities import Probabilities
    from polarkit.data.tables import Table

LabelType = Literal["independent", "binary", "exclusive"]
# macro_f1: the mean of each label's positive F1. two_class_f1: the mean F1 of a binary label's two classes.
Metric = Literal["macro_f1", "two_class_f1", "icm"]
# The rows in other languages that it takes to replace a language's parent label, for each row of its own.
LEAST_TEACHING = 0.5


class Task(msgspec.Struct, frozen=True):
    """A set of labels and their metric. Runs and ensembles store it, under the keys that `name=` gives."""

    name: str
    labels: tuple[str, ...]
    label_type: LabelType = msgspec.field(name="kind")
    metric: Metric = "macro_f1"
    # The name of the shared task that it belongs to, and its number there.
    shared_task: str | None = msgspec.field(default=None, name="campaign")
    number: int | None = None
    # No other label can hold without this one.
    parent: str | None = None
    # The official tasks that a joint task trains together, and is scored and submitted as.
    joined: tuple[Task, ...] = msgspec.field(default=(), name="subtasks")
    # (language, label) cells whose training labels are known to be wrong. Scoring still counts them.
    unreliable_cells: tuple[tuple[str, str], ...] = ()
    # The one column that names a row's class or lists its labels, where labels have no column each.
    column: str | None = None

    @property
    def is_joint(self) -> bool:
        return bool(self.joined)

    @property
    def subtasks(self) -> tuple[Task, ...]:
        """The tasks that get a score and a submission of their own. A task that is not joint is its only one."""
        return self.joined or (self,)

    @property
    def rules(self) -> SharedTask:
        return SHARED_TASKS[self.shared_task] if self.shared_task else OWN_DATA

    @property
    def classes(self) -> tuple[str, ...]:
        """A stock model's outputs. A single output would turn into regression, so a binary task has two."""
        return (f"not_{self.labels[0]}", self.labels[0]) if self.label_type == "binary" else self.labels

    @property
    def problem_type(self) -> str:
        """As a stock model's configuration names it."""
        return f"{'multi' if self.label_type == 'independent' else 'single'}_label_classification"

    def columns(self, labels: tuple[str, ...]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def mask_unreliable(self, targets: np.ndarray, langs: np.ndarray) -> np.ndarray:
        """The targets to train or fit on: a copy in which the unreliable cells are unknown."""
        targets = targets.copy()
        for lang, label in self.unreliable_cells:
            targets[langs == lang, self.labels.index(label)] = np.nan
        return targets

    def with_unreliable_parent(self) -> Task:
        """A post that has only a child that nobody marked was given no parent either."""
        parents = [(lang, self.parent) for lang, _ in self.unreliable_cells if self.parent]
        return msgspec.structs.replace(self, unreliable_cells=tuple(dict.fromkeys([*self.unreliable_cells, *parents])))

    def doubting_parent(self, gold: np.ndarray, langs: np.ndarray) -> Task:
        """`with_unreliable_parent`, if these rows have that fault, and other languages can teach the parent instead.

        The parent's 1s are right, but to keep them alone would teach that it always holds.
        """
        unreliable = np.isnan(self.mask_unreliable(np.zeros(gold.shape), langs))
        affected = unreliable.any(axis=1)
        has_fault = affected.any() and not (gold[unreliable] > 0).any()
        can_be_taught = (~affected).sum() >= LEAST_TEACHING * affected.sum()
        return self.with_unreliable_parent() if has_fault and can_be_taught else self

    def trusting_all_labels(self) -> Task:
        return msgspec.structs.replace(self, unreliable_cells=())

    def decide(self, prob: np.ndarray) -> np.ndarray:
        """The decisions that a `pipeline()` user makes: the likeliest class, or each label from 0.5 up."""
        if self.label_type == "exclusive":
            return np.arange(len(self.labels)) == prob.argmax(axis=1)[:, None]
        return prob >= 0.5

    def gate(self, decisions: np.ndarray) -> np.ndarray:
        """Clear every label of a row that lacks the parent label."""
        return decisions & decisions[:, self.columns((self.parent,))] if self.parent else decisions

    def to_json(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Task:
        return msgspec.convert(saved, cls)


def custom_task(labels: tuple[str, ...], exclusive: bool = False, column: str | None = None) -> Task:
    """The task of a user's own labels."""
    if exclusive:
        return Task("custom", labels, "exclusive", column=column)
    if len(labels) == 1:
        return Task("custom", labels, "binary", "two_class_f1", column=column)
    return Task("custom", labels, "independent", column=column)


class SharedTask:
    """A competition's tasks, with its organisers' rules for their data, scores and submissions.

    The defaults are the rules for a user's own data. Each file in `shared_tasks/` overrides those that differ.
    """

    name = ""
    # As people write it.
    title = "Custom data"
    # The values that it adds to --task.
    tasks: tuple[Task, ...] = ()

    # The data.

    # The codes that the organisers name files by.
    languages: tuple[str, ...] = ()
    # Where all its tasks label the same posts: the task that has every label. They then share their splits and folds.
    joint_task: Task | None = None
    # Whether the data may come in folders subtask1, subtask2 and so on, each with that subtask's labels.
    has_subtask_folders = False
    # Whether a label between 0 and 1 is a fault.
    hard_labels_only = False
    # The data's licence, and what a card adds where no credit was recorded.
    license: str | None = None
    terms_reminder = ""

    def download(self) -> Path:
        """The folder of the official data, for a run without --data."""
        raise UserError("Pass --data with a file, a folder of splits or a Hub dataset. These labels have no download.")

    def label_columns(self, task: Task) -> tuple[str, ...]:
        """The columns that hold a task's gold in a labelled file."""
        return (task.column,) if task.column else task.labels

    def derive_labels(
        self, subtask: Task, table: Table, complain: Complaint
    ) -> tuple[np.ndarray, np.ndarray | None] | None:
        """Hard and soft labels, where they must be worked out from other columns. None has them read as usual."""
        return None

    def label_cells(self, task: Task, values: np.ndarray) -> dict[str, np.ndarray]:
        """The reverse of reading: from values shaped (rows, labels) to the columns of a labelled file."""
        return dict(zip(task.labels, values.T, strict=True))

    def is_annotated(self, subtask: Task, language: str) -> bool:
        return True

    def language_of_id(self, post_id: str) -> str | None:
        """The language of one of this corpus's own posts, where its ids show that."""
        return None

    def credit(self, task: Task, train: Posts) -> str | None:
        """A sentence for the cards, if these rows are or may be from this corpus. `task` may be anyone's."""
        return None

    # The scores.

    # Whether a score is over all rows at once, and not a mean over languages.
    pools_languages = False
    # Whether probabilities are also scored, against the annotators' votes.
    has_soft_track = False
    # A CSV file with the columns subtask, lang, reference, best and best_team, which reports compare with.
    published_scores: Path | None = None
    # The system in the column `reference`, and where the scores come from.
    reference_system = ""
    published_sources = ""

    # Submissions.

    has_submissions = False
    # Whether predictions and gold may come in a form that only `read_own_format` can read.
    has_own_format = False

    def subtask_name(self, subtask: Task) -> str:
        """As it stands in the names of submitted files."""
        return f"subtask_{subtask.number}"

    def submission_name(self, subtask: Task, team: str, soft: bool) -> str:
        """The name of a subtask's zip, without the extension."""
        return self.subtask_name(subtask)

    def submission_files(self, subtask: Task, split: Probabilities, team: str, soft: bool) -> dict[str, str]:
        """The names and contents of the files in a subtask's zip. `split` has only that subtask's labels."""
        return {}

    def is_submitted_file(self, name: str) -> bool:
        """Whether a file in a zip or a folder has an official name."""
        return False

    def is_in_own_format(self, table: Table) -> bool:
        """Whether a table of predictions or gold needs `read_own_format`, for want of a column for each label."""
        return False

    def read_own_format(self, subtask: Task, table: Table) -> tuple[np.ndarray, bool]:
        """Its values, and whether they are soft: a share for each class, and not a 0 or 1 for each label."""
        raise NotImplementedError


OWN_DATA = SharedTask()


class NamedTasks(Mapping[str, Task]):
    """The values of --task: the tasks of every registered shared task."""

    def __getitem__(self, name: str) -> Task:
        return self._by_name()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name())

    def __len__(self) -> int:
        return len(self._by_name())

    def _by_name(self) -> dict[str, Task]:
        return {task.name: task for shared in SHARED_TASKS.values() for task in shared.tasks}


TASKS = NamedTasks()


def organisers_languages() -> set[str]:
    """The codes that any shared task names its files by."""
    return {code for shared in SHARED_TASKS.values() for code in shared.languages}
