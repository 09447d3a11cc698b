"""run.json and ensemble.json: what each must hold. Every command opens them here, so none acts on an odd one."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from polarkit.data.preparation import PREPARATIONS
from polarkit.errors import UserError
from polarkit.folders import content_hash
from polarkit.models.kinds import KINDS
from polarkit.tasks import Task

RUN_RECORD, ENSEMBLE_RECORD = RECORDS = ("run.json", "ensemble.json")
# The newest that is read. A record states the oldest format that describes it, so that earlier releases open it too.
FORMAT_VERSION = 2
METHODS = ("soft", "weighted", "hard", "stack", "stack-forest")
# The releases whose `weights_hash` also covers a LoRA adapter.
HASHED_ADAPTERS = ("0.1.0", "0.2.0")
POLAR_LICENCE = "CC BY-NC-SA 4.0"
# A folder can score text without these.
NOT_THE_MODEL = {"probabilities", "adapter", "metrics.json", "history.json", "report.html", "README.md"}

Count = Annotated[int, Meta(ge=1)]
NotNegative = Annotated[float, Meta(ge=0)]
Schema = TypeVar("Schema", bound=Struct)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _require_known(name: str, value: str, known: Collection[str]) -> None:
    _require(value in known, f"its {name} is {value[:40]!r}, which is none of {', '.join(known)}")


def _require_sound(task: Task) -> None:
    labels = task.labels
    _require(labels and len(set(labels)) == len(labels), "its labels are missing or repeated")
    _require(task.kind != "binary" or len(labels) == 1, "its binary task has several labels")
    _require(task.parent in (None, *labels), "its parent is none of its labels")
    _require(all(label in labels for _, label in task.unreliable_cells), "an unreliable cell has an unknown label")
    _require(sum((part.labels for part in task.parts), ()) == labels, "its subtasks do not make up its labels")
    for part in task.subtasks:
        _require_sound(part)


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
            _require(inside, f"it lists {name}, which is not a file inside that folder")


class Model(Listing, kw_only=True):
    """What runs and ensembles share."""

    labels: tuple[str, ...]
    task_definition: Task
    flags: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_sound(self.task_definition)
        _require(self.labels == self.task_definition.labels, "its labels are not those of its task")


class Terms(Struct):
    """Where the labelled data came from, and the licence of what was made from it."""

    credit: str | None
    license: str | None = None


class RunRecord(Model, kw_only=True):
    """run.json. `runs.Run` says what the fields mean."""

    kind: str
    preparation: str
    languages: list[str]
    base_model: str | None
    data: Terms
    weights_hash: str
    versions: dict[str, str]
    folds: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_known("kind", self.kind, KINDS)
        _require_known("preparation", self.preparation, PREPARATIONS)
        columns = (value for name, value in self.flags.items() if name.endswith("_column"))
        _require(all(isinstance(column, str | None) for column in columns), "a column's name is not a string")
        listed = 1 + len({found[0] for name in self.files if (found := re.match(r"folds/\d+/", name))})
        _require(self.folds == listed, f"it counts {self.folds} folds, but lists the files of {listed}")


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
        _require(located, "a member has neither a path and a hash nor a repo_id and a revision")


class Fit(Struct):
    """A calibration or a stacker: logistic weights with each language's additions, or a temperature."""

    weights: list[float] = []
    by_language: dict[str, list[float]] | None = None
    temperature: NotNegative = 0

    def has_weights(self, *counts: int) -> bool:
        widths = {len(row) for row in (self.by_language or {}).values()}
        alike = self.by_language is not None and len(widths) <= 1
        return alike and len(self.weights) in counts and max(widths, default=0) <= len(self.weights)


class Thresholds(Struct):
    """One label's. A floor on precision that no threshold meets is stored as a value just above 1."""

    pooled: Annotated[float, Meta(ge=0, le=1.1)]
    by_language: dict[str, Annotated[float, Meta(ge=0, le=1.1)]]


class Calibrations(Struct):
    """By label, for each member and for their combination."""

    members: list[dict[str, Fit]]
    result: dict[str, Fit]


class EnsembleRecord(Model, kw_only=True):
    """ensemble.json. `combining.rules.Rule` says what the fields mean."""

    members: Annotated[list[Pin], Meta(min_length=1)]
    method: str
    methods: dict[str, str]
    weights: dict[str, list[NotNegative]]
    calibration: Calibrations
    thresholds: dict[str, Thresholds]
    member_thresholds: list[dict[str, Thresholds]]
    stackers: dict[str, Fit]
    forests: list[str]
    credit: str | None
    license: str | None = None
    weights_hash: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        task, members = self.task_definition, len(self.members)
        parts = {part.name for part in task.parts}
        _require(set(self.methods) == set(self.weights) == parts, "it needs a method and weights for each subtask")
        # "member" is one member alone, which only `auto` chooses.
        for method in self.methods.values():
            _require_known("method", method, (*METHODS, "member"))
        _require_known("method", self.method, sorted({*self.methods.values(), "mixed"}))
        _require(parts.issuperset(self.forests), "it has a forest for an unknown subtask")
        _require(all(map(any, self.weights.values())), "a subtask gives no member any weight")
        by_member: list[Sequence[Any]] = [*self.weights.values(), self.calibration.members]
        if "hard" in self.methods.values():
            by_member.append(self.member_thresholds)
        _require(all(len(values) == members for values in by_member), "its fitted values are not one for each member")

        calibrations = [*self.calibration.members, self.calibration.result]
        by_label: list[dict[str, Any]] = [*calibrations, *self.member_thresholds, self.thresholds, self.stackers]
        taken = {label for member in self.members for label in member.labels}
        _require(taken.union(*by_label) == taken == set(task.labels), "its members or fitted values have other labels")
        for fit in (fit for calibration in calibrations for fit in calibration.values()):
            _require(fit.temperature if task.kind == "exclusive" else fit.has_weights(2), "a calibration is incomplete")
        for fit in self.stackers.values():
            _require(fit.has_weights(1 + members, 1 + members + len(task.labels)), "a stacker is incomplete")


def record_path(folder: Path) -> Path | None:
    return next((folder / name for name in RECORDS if (folder / name).is_file()), None)


def damaged(record: Path, reason: str) -> UserError:
    again = "train" if record.name == RUN_RECORD else "fit"
    return UserError(
        f"The {record.stem} in {record.parent} is damaged ({reason}). Restore it from a copy, or {again} it again."
    )


def read_record(path: Path) -> dict[str, Any]:
    """A run.json or an ensemble.json, checked in full."""
    _checked(path, RunRecord if path.name == RUN_RECORD else EnsembleRecord)
    return msgspec.json.decode(path.read_bytes())


def listed_files(path: Path) -> list[str]:
    """From a record that may be odd in other ways, since replacing its folder is the remedy for that."""
    return _checked(path, Listing).files


def terms_of(record: dict[str, Any]) -> Terms:
    """Where no licence was stated, it is POLAR's if the credit says so."""
    terms = msgspec.convert(record.get("data", record), Terms)
    return Terms(terms.credit, terms.license or (POLAR_LICENCE if POLAR_LICENCE in (terms.credit or "") else None))


def _checked(path: Path, schema: type[Schema]) -> Schema:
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
