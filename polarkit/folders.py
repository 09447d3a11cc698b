"""Output that appears whole or not at all, and never costs the user a file."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from polarkit.errors import UserError


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from a copy, or make it again.") from None


def read_record(path: Path, newest_format: int) -> dict[str, Any]:
    """Read a run.json or ensemble.json, unless a later release wrote it."""
    record = read_json(path)
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise UserError(f"{path} has no format_version, so polarkit did not write it.")
    if record["format_version"] > newest_format:
        raise UserError(f"{path} has format {record['format_version']}, from a later release. Upgrade polarkit.")
    return record


def content_hash(root: Path, files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for name in sorted(file.relative_to(root).as_posix() for file in files):
        with (root / name).open("rb") as content:
            digest.update(name.encode() + hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


class OutputFolder:
    """A run or ensemble in the making. It is built in `draft`, and is finished once its record is in `path`.

    The draft lies inside the folder, not beside it, because the folder may be a mount point.
    """

    def __init__(self, path: Path, record_name: str) -> None:
        self.path = path
        self.record = path / record_name
        self.work = path / "unfinished"
        self.draft = self.work / "draft"

    def check_free(self, overwrite: bool) -> None:
        """Refuse, before any work is done, a folder whose contents would be lost."""
        if self.record.exists():
            if not overwrite:
                raise UserError(
                    f"{self.path} already holds finished work. "
                    "Choose another --output_dir, or pass --overwrite_output_dir to replace it."
                )
        elif self.path.exists() and not self.sealed:
            for entry in self.path.iterdir():
                harmless = entry.name.startswith(".") or entry.name == "logs" or entry.suffix in (".log", ".out")
                if entry != self.work and not harmless:
                    raise UserError(f"{self.path} holds other files, such as {entry.name}. Choose a new --output_dir.")

    @property
    def sealed(self) -> bool:
        """Whether a complete draft waits to be moved into place."""
        return (self.draft / self.record.name).exists()

    def seal(self, record: dict[str, Any]) -> None:
        """Declare the draft complete. Its record lists the files, so that only those are pushed or replaced."""
        files = sorted(file.relative_to(self.draft).as_posix() for file in self.draft.rglob("*") if file.is_file())
        write_json(self.draft / self.record.name, {**record, "files": files})

    def publish(self) -> None:
        """Move a sealed draft into place. A process killed at any point here can call it again."""
        if self.record.exists():
            for name in read_json(self.record)["files"]:
                old = self.path / name
                if old.parent.resolve().is_relative_to(self.path.resolve()):
                    old.unlink(missing_ok=True)
                    with contextlib.suppress(OSError):
                        os.removedirs(old.parent)
            self.record.unlink()
        for name in [*read_json(self.draft / self.record.name)["files"], self.record.name]:
            if (self.draft / name).exists():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.draft / name).replace(self.path / name)
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()
