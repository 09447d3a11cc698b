"""Compressed files, which are read as streams, and zips, which are unpacked into a temporary folder."""

import bz2
import contextlib
import functools
import gzip
import lzma
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from polarkit.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_UNZIPPED_BYTES = 2**31
# Pushshift's Reddit dumps are compressed with the longest window that there is.
_open_zstd = functools.partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".zst": _open_zstd, ".bz2": bz2.open, ".xz": lzma.open}


def uncompressed_name(file: Path) -> str:
    return file.stem if file.suffix.lower() in COMPRESSIONS else file.name


@contextlib.contextmanager
def opened(file: Path) -> Iterator[IO[bytes]]:
    with file.open("rb") as raw, decompressed(raw, file) as stream:
        yield stream


@contextlib.contextmanager
def decompressed(raw: IO[bytes], file: Path) -> Iterator[IO[bytes]]:
    decompress = COMPRESSIONS.get(file.suffix.lower())
    if decompress is None:
        yield raw
        return
    try:
        with decompress(raw) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"{file} is cut off or damaged ({error}). Download or compress it again.") from None


def is_visible(name: str) -> bool:
    return not any(piece.startswith((".", "__MACOSX")) for piece in Path(name).parts)


@contextlib.contextmanager
def zip_members(path: Path) -> Iterator[tuple[zipfile.ZipFile, list[zipfile.ZipInfo]]]:
    """An open zip and the files in it."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir() and is_visible(member.filename)]
            if sum(member.file_size for member in members) > MAX_UNZIPPED_BYTES:
                raise UserError(f"{path} unzips to over {MAX_UNZIPPED_BYTES:,} bytes. Unzip it, and give the folder.")
            yield archive, members
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise UserError(f"{path} cannot be unzipped ({error}). Write it again, with no password.") from None


def unzipped(path: Path) -> Path:
    """A folder of the zip's name with its files, or the file itself if there is only one."""
    status = path.stat()
    folder = Path(_unpack(path.absolute(), status.st_mtime_ns, status.st_size).name, path.name)
    files = [file for file in folder.rglob("*") if file.is_file()]
    return files[0] if len(files) == 1 else folder


@functools.lru_cache(maxsize=8)
def _unpack(path: Path, *state: int) -> tempfile.TemporaryDirectory:
    """Once, though a command opens its input several times. The folder goes with the cache's entry, or at exit."""
    scratch = tempfile.TemporaryDirectory(prefix="polarkit-")
    with zip_members(path) as (archive, members):
        if len({member.filename for member in members}) < len(members) or not members:
            raise UserError(f"{path} is empty, or holds two files of one name. Write it again.")
        archive.extractall(Path(scratch.name, path.name), members)
    return scratch
