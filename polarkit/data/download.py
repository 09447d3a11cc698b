"""The official POLAR data, fetched once into the cache of the `datasets` library."""

import os
import shutil
import zipfile
from pathlib import Path

from polarkit.errors import UserError

REPOSITORY = "https://github.com/Polar-SemEval/data-public"
COMMIT = "43789fdb3464199e7480752f2ce521c697ce722f"


def polar_folder() -> Path:
    """POLARKIT_POLAR_URL names a mirror of the archive."""
    from datasets import DownloadConfig, DownloadManager

    url = os.environ.get("POLARKIT_POLAR_URL", f"{REPOSITORY}/archive/{COMMIT}.zip")
    remedy = (
        f"Download it elsewhere ({REPOSITORY}, commit {COMMIT[:7]}), and pass the folder that holds train/, dev/ and "
        "test/ as --data DIR."
    )
    # A commit's archive never changes, so a cached copy needs no request and works offline.
    manager = DownloadManager(download_config=DownloadConfig(use_etag=False), record_checksums=False)
    try:
        archive = Path(manager.download(url))
        folder = Path(manager.extract(str(archive)))
    except zipfile.BadZipFile:
        folder = archive
    except Exception as error:  # The HTTP clients beneath share no base class for their faults.
        reason = str(error) or type(error).__name__
        raise UserError(f"Could not download the POLAR data from {url} ({reason}). {remedy}") from None
    found = next(folder.glob("*/train"), None) if folder.is_dir() else None
    if found is None:
        # A proxy's login page must not stay in the cache as if it were the data.
        if url.startswith("http"):
            archive.unlink()
            shutil.rmtree(folder, ignore_errors=True)
        raise UserError(f"{url} did not give the POLAR archive. {remedy}")
    return found.parent
