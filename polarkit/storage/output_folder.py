"""The life of an --output_dir, for every command: checked, locked, drafted, sealed, and moved into place.

It appears whole or not at all, and polarkit deletes or replaces no file in it that it did not write, nor a table of
labels that a user has corrected.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from polarkit.distributed import is_main, on_main
from polarkit.errors import UserError
from polarkit.settings.config import AUTO
from polarkit.settings.recorded import require_same
from polarkit.storage.files import content_hash, read_json, write_json
from polarkit.storage.records import ENSEMBLE_RECORD, RECORDS, RUN_RECORD, listed_files, read_record, record_path

WORK_FOLDER = "unfinished"
# These hold text, so a record never lists them, and a push uploads only what is listed.
ERRORS_PAGE, ERRORS_TABLE = UNLISTED = ("errors.html", "label_errors.csv")
# A run whose launcher was killed needs a moment to notice, save and leave.
LOCK_SECONDS = 20
# Settings that a command always saves. They tell its work from the other's, and from a user's folder of that name.
SIGNATURES = {RUN_RECORD: {"data", "model", "text_preparation"}, ENSEMBLE_RECORD: {"members", "method", "thresholds"}}


class OutputFolder:
    """A run or ensemble in the making. It is built in `draft`, and is finished once its record is in `path`.

    The draft lies inside the folder, not beside it, because the folder may be a mount point.
    """

    def __init__(self, path: Path, record_name: str, command: str | None = None) -> None:
        """`command` is a key of SIGNATURES, where that is not `record_name`: --model auto trains an ensemble."""
        self.path = path
        self.command = command or record_name
        self.record = path / record_name
        self.work = path / WORK_FOLDER
        self.draft = self.work / "draft"
        # Whatever a command keeps in order to continue after an interruption.
        self.progress = self.work / "progress"
        self._settings = self.work / "settings.json"
        self._lock = FileLock(self.work / "lock", LOCK_SECONDS)

    @property
    def sealed(self) -> bool:
        """Whether a complete draft waits to be moved into place."""
        return (self.draft / self.record.name).exists()

    def finished_record(self) -> Path | None:
        """That of finished work which this command may replace. train.py's is a run, or an ensemble from auto."""
        if self.record.exists():
            return self.record
        other = record_path(self.path) if self.command == RUN_RECORD else None
        return (
            other if other and (other.name == RUN_RECORD or read_record(other)["flags"].get("model") == AUTO) else None
        )

    def check_free(self, overwrite: bool) -> None:
        """Refuse, before any work is done, a folder whose contents would be lost."""
        maker = self._maker()
        if maker is None and os.path.lexists(self.work) and not self._is_bare():
            raise UserError(
                f"polarkit did not make {self.work}, and needs that name. Rename it, or use another folder."
            )
        if maker not in (None, self.command) and self._has_progress():
            raise UserError(
                f"{self.path} holds an unfinished {Path(str(maker)).stem}. Choose another --output_dir, "
                "or finish it by running the command that began it again."
            )
        if self.finished_record():
            if not overwrite:
                raise UserError(
                    f"{self.path} already holds finished work. "
                    "Choose another --output_dir, or pass --overwrite_output_dir to replace it."
                )
            self._replaced_files()
        elif self.path.exists() and not self.sealed:
            for entry in self.path.iterdir():
                harmless = entry.name.startswith(".") or entry.name == "logs" or entry.suffix in (".log", ".out")
                if entry != self.work and not harmless:
                    raise UserError(f"{self.path} holds other files, such as {entry.name}. Choose a new --output_dir.")

    @contextlib.contextmanager
    def claimed(
        self, settings: dict[str, Any], overwrite: bool, unstated: Collection[str] = (), resume: bool = True
    ) -> Iterator[None]:
        """Continue what these settings began, or begin. A failure with nothing to continue leaves nothing behind.

        `unstated` names the settings that the user left at their defaults.
        """
        try:
            on_main(self._claim, settings, overwrite, unstated, resume)
            yield
        except SafetensorError as error:
            raise UserError(f"Could not save in {self.path}: {error}. Mend that and run the command again.") from None
        finally:
            if is_main() and self._lock.is_locked:
                self._release()

    def seal(self, record: dict[str, Any]) -> None:
        """Declare the draft complete. Its record lists the files, so that only those are pushed or replaced."""
        files = {file.relative_to(self.draft).as_posix() for file in self.draft.rglob("*") if file.is_file()}
        if ERRORS_TABLE in files:
            # The record is pushed and pinned, so it is the page that remembers the table as it was written.
            with (self.draft / ERRORS_PAGE).open("ab") as page:
                page.write(_table_stamp(self.draft))
        # A member's own pages of errors are left behind with the draft.
        listed = (name for name in files if Path(name).name not in UNLISTED)
        write_json(self.draft / self.record.name, {**record, "files": sorted(listed)})

    def publish(self) -> None:
        """Move a sealed draft into place. A process killed at any point here can call it again."""
        # Once the models have left the draft, a result that outlived them would pass for a finished model.
        shutil.rmtree(self.progress, ignore_errors=True)
        waiting = [name for name in self._drafted_files() if (self.draft / name).exists()]
        if ERRORS_TABLE in waiting:
            self._refuse_users_table(f"run the same command again. The new {self.record.stem} waits in {self.work}.")
        replaced = self._replaced_files()
        self._check_room(waiting, replaced)
        for name in replaced:
            self._remove(name)
        for name in waiting:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.draft / name).replace(self.path / name)

    def _maker(self) -> str | None:
        """The record that the work folder was made for, if polarkit made it."""
        with contextlib.suppress(OSError, UserError):
            saved = read_json(self._settings)
            if isinstance(saved, dict) and not self.work.is_symlink():
                return next((record for record, names in SIGNATURES.items() if names <= saved.keys()), None)
        return None

    def _is_bare(self) -> bool:
        """Whether the work folder is as it is between taking the lock and saving the settings."""
        if self.work.is_symlink() or not self.work.is_dir():
            return False
        return all(entry.name == "lock" or entry.name.startswith(".") for entry in self.work.iterdir())

    def _has_progress(self) -> bool:
        return any((self.draft / record).exists() for record in RECORDS) or any(self.progress.glob("[!.]*"))

    def _claim(self, settings: dict[str, Any], overwrite: bool, unstated: Collection[str], resume: bool) -> None:
        self.check_free(overwrite)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"Another process is writing to {self.path}. Stop it, or use another --output_dir."
            ) from None
        # Another process may have finished while this one waited.
        self.check_free(overwrite)
        try:
            if resume and self._has_progress():
                what = f"{self.path} holds an unfinished {self.record.stem}"
                require_same(read_json(self._settings), settings, unstated, what)
                # A kill in mid-write leaves these, and they can be as large as a checkpoint.
                for stray in [*self.draft.rglob(".[0-9]*"), *self.progress.glob(".*")]:
                    stray.unlink()
                return
        except UserError:
            if not overwrite:
                raise
        self._refuse_users_table("give its new path if it is the --data. Or choose another --output_dir.")
        self._abandon()
        write_json(self._settings, settings)

    def _abandon(self) -> None:
        if self.sealed and not self.finished_record():
            # These left the draft before an interruption, and no record would list them again.
            for name in self._removable_files(self.draft / self.record.name):
                if not (self.draft / name).exists():
                    self._remove(name)
        for folder in (self.progress, self.draft):
            shutil.rmtree(folder, ignore_errors=True)

    def _release(self) -> None:
        """Tidy up before letting go of the lock, so that the next process never loses what it has just begun."""
        if not self._has_progress():
            if self._maker():
                self._abandon()
                self._settings.unlink()
            with contextlib.suppress(OSError):
                Path(self._lock.lock_file).unlink()
        self._lock.release()
        with contextlib.suppress(OSError):
            self.work.rmdir()
            self.path.rmdir()

    def _drafted_files(self) -> list[str]:
        """The record comes last, because it says that the others are there."""
        return [*listed_files(self.draft / self.record.name), *UNLISTED, self.record.name]

    def _removable_files(self, record: Path) -> list[str]:
        """The table goes before the page that vouches for it, just as it arrives after it."""
        table = [ERRORS_TABLE] if self._has_own_table() else []
        return [*listed_files(record), *table, ERRORS_PAGE, record.name]

    def _has_own_table(self) -> bool:
        """Whether the folder's table is, byte for byte, the one that polarkit wrote."""
        page, table = (self.path / name for name in UNLISTED)
        return page.is_file() and table.is_file() and _table_stamp(self.path) in page.read_bytes()

    def _refuse_users_table(self, then: str) -> None:
        table = self.path / ERRORS_TABLE
        if os.path.lexists(table) and not self._has_own_table():
            raise UserError(
                f"{table} may hold your corrections, since it is not as polarkit wrote it, and so it is not replaced. "
                f"Move or rename it, and {then}"
            )

    def _replaced_files(self) -> list[str]:
        try:
            return self._removable_files(record) if (record := self.finished_record()) else []
        except UserError as fault:
            raise UserError(
                f"There is no telling which files in {self.path} may be replaced, so delete it yourself or choose "
                f"another --output_dir. {fault}"
            ) from None

    def _steps(self, name: str) -> list[Path]:
        """The folders that lead to a file, and then the file."""
        parts = Path(name).parts
        return [self.path.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]

    def _check_room(self, names: list[str], replaced: list[str]) -> None:
        ours = {step for name in replaced for step in self._steps(name)}
        for name in names:
            for step in self._steps(name):
                if step in ours and step.is_symlink():
                    break
                can_enter = step != self.path / name and step.is_dir() and not step.is_symlink()
                can_replace = step in ours and not step.is_dir()
                if os.path.lexists(step) and not can_replace and not can_enter:
                    raise UserError(
                        f"polarkit did not write {step}, and needs that name. Move it away and run the same command "
                        f"again. The new {self.record.stem} waits in {self.work}."
                    )

    def _remove(self, name: str) -> None:
        """A link on the way is removed in the file's place. What it points to is not this folder's to change."""
        steps = self._steps(name)
        last = next((depth for depth, step in enumerate(steps) if step.is_symlink()), len(steps) - 1)
        steps[last].unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for folder in reversed(steps[:last]):
                folder.rmdir()


def _table_stamp(folder: Path) -> bytes:
    return f"\n<!-- {ERRORS_TABLE} {content_hash(folder, [folder / ERRORS_TABLE])} -->\n".encode()
