"""run.json and ensemble.json: what each must hold. Every command opens them here, so none acts on an odd one."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from polarkit.errors import UserError
from polarkit.registry import ENSEMBLE_METHODS, MODEL_KINDS, SHARED_TASKS
from polarkit.settings.config import PREPARATIONS
from polarkit.storage.files import content_hash
from polarkit.tasks import Task

RUN_RECORD, ENSEMBLE_RECORD = RECORDS = ("run.json", "ensemble.json")
# The format that is written. All earlier ones are read.
FORMAT_VERSION = 5
# The releases whose `weights_hash` also covers a LoRA adapter.
HASHED_ADAPTERS = ("0.1.0", "0.2.0")
# A folder can score text without these.
NOT_THE_MODEL = {"probabilities", "adapter", "metrics.json", "history.json", "report.html", "README.md"}

Count = Annotated[int, Meta(ge=1)]
NotNegative = Annotated[float, Meta(ge=0)]


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _require_known(name: str, value: str, known: Collection[str]) -> None:
    require(value in known, f"its {name} is {value[:40]!r}, which is none of {', '.join(known)}")


def _require_sound(task: Task) -> None:
    labels = task.labels
    require(labels and len(set(labels)) == len(labels), "its labels are missing or repeated")
    require(task.label_type != "binary" or len(labels) == 1, "its binary task has several labels")
    require(task.parent in (None, *labels), "its parent is none of its labels")
    require(all(label in labels for _, label in task.unreliable_cells), "an unreliable cell has an unknown label")
    require(sum((subtask.labels for subtask in task.subtasks), ()) == labels, "its subtasks do not make up its labels")
    if task.shared_task is not None:
        _require_known("shared task", task.shared_task, SHARED_TASKS)
    for subtask in task.joined:
        _require_sound(subtask)


class Version(Struct):
    """All that a record of any format has in common."""

    format_version: Count


class Listing(Version):
    """The files that polarkit wrote, which are the only ones that it may replace or push."""

    files: list[str]

    def __post_init__(self) -> None:
        for name in self.files:
            path = PureWindowsPath(name)
            inside = path.parts and not path.anchor and ".." not in path.parts
            require(inside, f"it lists {name}, which is not a file inside that folder")


class CommonRecord(Listing, kw_only=True):
    """What runs and ensembles share."""

    labels: tuple[str, ...]
    task_definition: Task
    flags: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_sound(self.task_definition)
        require(self.labels == self.task_definition.labels, "its labels are not those of its task")


class Terms(Struct):
    """Where the labelled data came from, and the licence of what was made from it."""

    credit: str | None
    license: str | None = None


class RunData(Terms):
    """What a run says of its labelled data."""

    rows: dict[str, Annotated[int, Meta(ge=0)]] = {}
    rates: list[NotNegative] = []


class Fit(Struct):
    """A calibration or a stacker: logistic weights with each language's additions, or a temperature."""

    weights: list[float] = []
    by_language: dict[str, list[float]] | None = None
    temperature: NotNegative = 0

    def has_weights(self, *counts: int) -> bool:
        widths = {len(row) for row in (self.by_language or {}).values()}
        alike = self.by_language is not None and len(widths) <= 1
        return alike and len(self.weights) in counts and max(widths, default=0) <= len(self.weights)


class Stacker(Fit):
    """One that is fitted given the parent label has whole weights of its own for languages that lack the parent."""

    outright: dict[str, list[float]] = {}


def _require_scalings(by_label: dict[str, Fit], labels: Sequence[str]) -> None:
    for label, fit in by_label.items():
        sound = fit.has_weights(2) and not fit.temperature
        require(label in labels and sound, "a calibration is incomplete, or for another label")


class RunRecord(CommonRecord, kw_only=True):
    """run.json. `models.runs.Run` says what the fields mean."""

    kind: str
    preparation: str
    languages: list[str]
    base_model: str | None
    data: RunData
    weights_hash: str
    versions: dict[str, str]
    folds: Count
    calibration: dict[str, Fit] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_known("kind", self.kind, MODEL_KINDS)
        _require_known("preparation", self.preparation, PREPARATIONS)
        columns = (value for name, value in self.flags.items() if name.endswith("_column"))
        require(all(isinstance(column, str | None) for column in columns), "a column's name is not a string")
        listed = 1 + len({found[0] for name in self.files if (found := re.match(r"folds/\d+/", name))})
        require(self.folds == listed, f"it counts {self.folds} folds, but lists the files of {listed}")
        require(self.calibration is not None or self.format_version < 3, "it has no calibration")
        _require_scalings(self.calibration or {}, self.labels)


class Pin(Struct):
    """A member of an ensemble, and how to find it again."""

    name: str
    labels: Annotated[list[str], Meta(min_length=1)]
    path: str = ""
    hash: str = ""
    repo_id: str = ""
    revision: str = ""

    def __post_init__(self) -> None:
        located = self.revision if self.repo_id else self.path and self.hash
        require(located, "a member has neither a path and a hash nor a repo_id and a revision")


class Thresholds(Struct):
    """One label's. A minimum precision that no threshold meets is stored as a value just above 1."""

    pooled: Annotated[float, Meta(ge=0, le=1.1)]
    by_language: dict[str, Annotated[float, Meta(ge=0, le=1.1)]]


class Calibrations(Struct):
    """By label, for each member, for their combination, and after the decisions."""

    members: list[dict[str, Fit]]
    result: dict[str, Fit]
    reported: dict[str, Fit] = {}


class EnsembleRecord(CommonRecord, kw_only=True):
    """ensemble.json. `ensembling.fitted.FittedEnsemble` says what the fields mean. Each method checks its own keys."""

    members: Annotated[list[Pin], Meta(min_length=1)]
    method: str
    methods: dict[str, str]
    weights: dict[str, list[NotNegative]]
    calibration: Calibrations
    thresholds: dict[str, Thresholds]
    credit: str | None
    license: str | None = None
    weights_hash: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        task, members = self.task_definition, len(self.members)
        subtasks = {subtask.name for subtask in task.subtasks}
        require(set(self.methods) == set(self.weights) == subtasks, "it needs a method and weights for each subtask")
        for method in self.methods.values():
            _require_known("method", method, ENSEMBLE_METHODS)
        _require_known("method", self.method, sorted({*self.methods.values(), "mixed"}))
        require(all(map(any, self.weights.values())), "a subtask gives no member any weight")
        by_member: list[Sequence[Any]] = [*self.weights.values(), self.calibration.members]
        require(all(len(values) == members for values in by_member), "its fitted values are not one for each member")

        _require_scalings(self.calibration.reported, task.labels)
        calibrations = [*self.calibration.members, self.calibration.result]
        by_label: list[dict[str, Any]] = [*calibrations, self.thresholds]
        taken = {label for member in self.members for label in member.labels}
        require(taken.union(*by_label) == taken == set(task.labels), "its members or fitted values have other labels")
        for fit in (fit for calibration in calibrations for fit in calibration.values()):
            require(
                fit.temperature if task.label_type == "exclusive" else fit.has_weights(2), "a calibration is incomplete"
            )


def record_path(folder: Path) -> Path | None:
    return next((folder / name for name in RECORDS if (folder / name).is_file()), None)


def damaged(record: Path, reason: str) -> UserError:
    again = "train" if record.name == RUN_RECORD else "fit"
    return UserError(
        f"The {record.stem} in {record.parent} is damaged ({reason}). Restore it from a copy, or {again} it again."
    )


def read_record(path: Path) -> dict[str, Any]:
    """A run.json or an ensemble.json, checked in full."""
    checked = _checked(path, RunRecord if path.name == RUN_RECORD else EnsembleRecord)
    record = msgspec.json.decode(path.read_bytes())
    if isinstance(checked, EnsembleRecord):
        try:
            for name, method in ENSEMBLE_METHODS.items():
                # A method that is newer than the record has no keys in it.
                filled = any(record.get(key, blank) != blank for key, blank in method.blank_record.items())
                if filled or name in checked.methods.values():
                    method.check_record(record, checked.task_definition)
        except (ValueError, KeyError, msgspec.ValidationError) as error:
            raise damaged(path, f"{path.name}: {error}") from None
    return record


def listed_files(path: Path) -> list[str]:
    """From a record that may be odd in other ways, since replacing its folder is the remedy for that."""
    return _checked(path, Listing).files


def terms_of(record: dict[str, Any]) -> Terms:
    """Where no licence was stated, it is a shared task's if the credit names that."""
    terms = msgspec.convert(record.get("data", record), Terms)
    named = (own.license for own in SHARED_TASKS.values() if own.license and own.license in (terms.credit or ""))
    return Terms(terms.credit, terms.license or next(named, None))


def _checked[Schema: Struct](path: Path, schema: type[Schema]) -> Schema:
    content = path.read_bytes()
    try:
        version = msgspec.json.decode(content, type=Version).format_version
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, from a later release. Upgrade polarkit.")
        return msgspec.json.decode(content, type=schema)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, f"{path.name}: {error}") from None


def weights_hash(folder: Path) -> str:
    """Of a draft, for its record."""
    return content_hash(folder, _without_adapter(folder, folder.rglob("*.safetensors")))


def check_model_files(path: Path) -> None:
    """Without one of its files a tokenizer may load all the same, and give other tokens."""
    record = read_record(path)
    for name in record["files"]:
        if NOT_THE_MODEL.isdisjoint(PurePosixPath(name).parts) and not (path.parent / name).is_file():
            raise damaged(path, f"{name} is missing")
    check_weights(path, record)


def check_weights(path: Path, record: dict[str, Any]) -> None:
    """Other weights of the same shape load without complaint. A folder that lacks some is not judged here."""
    folder = path.parent
    weights = [folder / name for name in record["files"] if name.endswith(".safetensors")]
    if record.get("versions", {}).get("polarkit") not in HASHED_ADAPTERS:
        weights = _without_adapter(folder, weights)
    # Early ensembles have no hash.
    checkable = "weights_hash" in record and all(file.is_file() for file in weights)
    if checkable and content_hash(folder, weights) != record["weights_hash"]:
        raise damaged(path, f"its weights are not those that {path.name} was written for")


def _without_adapter(folder: Path, files: Iterable[Path]) -> list[Path]:
    """A LoRA adapter is a copy of what is merged into the weights, so a user may delete it."""
    return [file for file in files if "adapter" not in file.relative_to(folder).parts]
