"""Single files: written whole or not at all, read as JSON, and hashed."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from polarkit.errors import UserError

# Bytes. A smaller file is hashed quickly, and could change twice within one tick of the clock that stamps it.
WORTH_REMEMBERING = 1 << 26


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


def content_hash(root: Path, files: Iterable[Path]) -> str:
    names = sorted(file.relative_to(root).as_posix() for file in files)
    digest = hashlib.sha256()
    with ThreadPoolExecutor() as readers:
        for name, own in zip(names, readers.map(_file_digest, (root / name for name in names)), strict=True):
            digest.update(name.encode() + own)
    return digest.hexdigest()


def _file_digest(path: Path) -> bytes:
    """Gigabytes of weights are checked at every start, but read only once for as long as the file is untouched."""
    status = path.stat()
    if status.st_size <= WORTH_REMEMBERING:
        return _digest(path)
    # Any write moves the time of change, which no program can set back.
    return _remembered_digest(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.lru_cache(maxsize=256)
def _remembered_digest(path: Path, state: tuple[int, ...]) -> bytes:
    from huggingface_hub import constants

    name = hashlib.sha256(repr((path, state)).encode()).hexdigest()
    note = Path(constants.HF_ASSETS_CACHE, "polarkit", "digests", name)
    with contextlib.suppress(OSError):
        if len(digest := note.read_bytes()) == hashlib.sha256().digest_size:
            return digest
    digest = _digest(path)
    # The cache may be read-only.
    with contextlib.suppress(OSError), atomic_file(note) as draft:
        draft.write_bytes(digest)
    return digest


def _digest(path: Path) -> bytes:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
