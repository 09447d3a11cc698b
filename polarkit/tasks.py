"""What is predicted and how it is scored. A task is data, so no other module asks for a task by name."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import msgspec
import numpy as np

Kind = Literal["independent", "binary", "exclusive"]
# macro_f1: the mean of each label's positive F1. two_class_f1: the mean F1 of a binary label's two classes.
Metric = Literal["macro_f1", "two_class_f1", "icm"]


@dataclass(frozen=True)
class Task:
    name: str
    labels: tuple[str, ...]
    kind: Kind
    metric: Metric = "macro_f1"
    # The shared task that fixes the file layouts, and this task's number in it.
    campaign: Literal["polar", "detests"] | None = None
    number: int | None = None
    # No other label can hold without this one.
    parent: str | None = None
    # The official tasks that a joint task is scored and submitted as.
    subtasks: tuple["Task", ...] = ()
    # (language, label) cells whose training labels are known to be wrong. Scoring still counts them.
    unreliable_cells: tuple[tuple[str, str], ...] = ()
    # The one column that names a row's class or lists its labels, where labels have no column each.
    column: str | None = None

    @property
    def parts(self) -> tuple["Task", ...]:
        """The tasks that get a score and a submission of their own."""
        return self.subtasks or (self,)

    @property
    def classes(self) -> tuple[str, ...]:
        """A stock model's outputs. A single output would turn into regression, so a binary task has two."""
        return (f"not_{self.labels[0]}", self.labels[0]) if self.kind == "binary" else self.labels

    def columns(self, labels: tuple[str, ...]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def trusted(self, targets: np.ndarray, langs: np.ndarray) -> np.ndarray:
        """The targets to train or fit on: a copy in which the unreliable cells are unknown."""
        targets = targets.copy()
        for lang, label in self.unreliable_cells:
            targets[langs == lang, self.labels.index(label)] = np.nan
        return targets

    def decide(self, prob: np.ndarray) -> np.ndarray:
        """The decisions that a `pipeline()` user makes: the likeliest class, or each label from 0.5 up."""
        if self.kind == "exclusive":
            return np.arange(len(self.labels)) == prob.argmax(axis=1)[:, None]
        return prob >= 0.5

    def gate(self, decisions: np.ndarray) -> np.ndarray:
        return decisions & decisions[:, self.columns((self.parent,))] if self.parent else decisions

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Task":
        return msgspec.convert(saved, cls)


def custom_task(labels: tuple[str, ...], exclusive: bool = False, column: str | None = None) -> Task:
    if exclusive:
        return Task("custom", labels, "exclusive", column=column)
    if len(labels) == 1:
        return Task("custom", labels, "binary", "two_class_f1", column=column)
    return Task("custom", labels, "independent", column=column)


_DETECT = Task("polardetect", ("polarization",), "binary", "two_class_f1", "polar", 1)
_TYPE = Task(
    "polartype",
    ("political", "racial/ethnic", "religious", "gender/sexual", "other"),
    "independent",
    campaign="polar",
    number=2,
    # These are 0 in every Italian row of train and dev, yet common in test.
    unreliable_cells=(("ita", "political"), ("ita", "other")),
)
_MANIFEST = Task(
    "polarmanifest",
    ("stereotype", "vilification", "dehumanization", "extreme_language", "lack_of_empathy", "invalidation"),
    "independent",
    campaign="polar",
    number=3,
)
_POLAR = Task(
    "polar",
    _DETECT.labels + _TYPE.labels + _MANIFEST.labels,
    "independent",
    campaign="polar",
    parent="polarization",
    subtasks=(_DETECT, _TYPE, _MANIFEST),
    unreliable_cells=_TYPE.unreliable_cells,
)
_STEREOTYPE = Task("stereotype", ("stereotype",), "binary", campaign="detests", number=1)
_IMPLICITNESS = Task("implicitness", ("Implicit", "Explicit", "NoStereotype"), "exclusive", "icm", "detests", 2)

TASKS = {task.name: task for task in (_DETECT, _TYPE, _MANIFEST, _POLAR, _STEREOTYPE, _IMPLICITNESS)}
