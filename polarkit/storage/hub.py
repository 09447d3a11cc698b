"""Finding runs, ensembles and datasets, whether in a folder or on the Hugging Face Hub."""

import contextlib
import functools
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from polarkit.errors import UserError
from polarkit.storage.files import content_hash, read_json
from polarkit.storage.output_folder import WORK_FOLDER
from polarkit.storage.records import RECORDS, record_path

T = TypeVar("T")

# In both repos of a push. The model's copy pins the dataset's commit. load_dataset passes over hidden files.
PAIRING = ".pairing.json"
DATASET_SUFFIX = "-probabilities"
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)
# Seconds before each new attempt, after a fault that may pass.
RETRY_WAITS = (1.0, 4.0, 10.0)


@dataclass(frozen=True)
class Source:
    """A folder to read, and where it came from if it is a cached copy. The revision is a commit's sha."""

    folder: Path
    repo_id: str | None = None
    revision: str | None = None


def split_revision(ref: str) -> tuple[str, str | None]:
    """Split USER/NAME@REVISION. A local path is returned whole, whatever its name."""
    name, _, revision = ref.partition("@")
    return (name, revision) if revision and not Path(ref).exists() else (ref, None)


def probabilities_hash(folder: Path) -> str:
    return content_hash(folder, folder.glob("*.parquet"))


def model_source(ref: str, *, weights: bool = True) -> Source:
    """A run or an ensemble. Without `weights`, only its records are fetched."""
    local = Path(ref).exists()
    source = Source(Path(ref)) if local else _download(ref, "model", [*RECORDS, PAIRING, "metrics.json"])
    if record_path(source.folder) is None:
        if (source.folder / WORK_FOLDER).is_dir():
            raise UserError(f"{ref} is not finished. Run the command that made it again, and it will continue.")
        remedy = "Name the --output_dir of train.py or ensemble.py" if local else "If a push failed, repeat it"
        raise UserError(f"{ref} is not a polarkit run or ensemble: it has no {' or '.join(RECORDS)}. {remedy}.")
    # The second download is by commit, so that a push in between can't mix two runs.
    return _download(f"{source.repo_id}@{source.revision}", "model") if weights and not local else source


def probabilities_source(ref: str) -> tuple[Source | None, Path]:
    """A member's records (None for a bare probability dataset), and the folder of its parquet files."""
    path = Path(ref)
    if path.exists():
        if record_path(path) or (path / WORK_FOLDER).is_dir():
            return model_source(ref), path / "probabilities"
        return None, path / "probabilities" if (path / "probabilities").is_dir() else path
    try:
        source = model_source(ref, weights=False)
    except UserError as not_a_model:
        try:
            return None, _download(ref, "dataset", ["*.parquet"]).folder
        except UserError:
            raise not_a_model from None
    return source, _paired_probabilities(source)


def dataset_folder(ref: str, needed: Callable[[Path], list[str]]) -> Path:
    """A Hub dataset. `needed` gives patterns of the files to fetch, or none for all, from a folder with the card."""
    card = _download(ref, "dataset", ["README.md"])
    # To the Hub's client a star also matches slashes, and `**/` needs at least one.
    patterns = [pattern.replace("**/", "*") for pattern in needed(card.folder)]
    return _download(f"{card.repo_id}@{card.revision}", "dataset", patterns or None, progress=True).folder


def _paired_probabilities(model: Source) -> Path:
    dataset = f"{model.repo_id}{DATASET_SUFFIX}"
    remedy = "Push the run again with --push_to_hub, or name its local folder."
    if not (model.folder / PAIRING).is_file():
        # A run folder that was uploaded by hand has its probabilities in the same commit as its weights.
        folder = _download(f"{model.repo_id}@{model.revision}", "model", ["probabilities/*"]).folder / "probabilities"
        if not folder.is_dir():
            raise UserError(f"Nothing ties {model.repo_id} to a probability dataset. {remedy}")
        return folder
    pairing = read_json(model.folder / PAIRING)
    try:
        folder = _download(f"{dataset}@{pairing['dataset_revision']}", "dataset", ["*.parquet"]).folder
    except UserError:
        # Squashing or copying a repo loses its commits. The hash still tells whether these are the same files.
        folder = _download(dataset, "dataset", ["*.parquet"]).folder
    if probabilities_hash(folder) != pairing["probabilities_hash"]:
        raise UserError(f"{dataset} holds the probabilities of another model than {model.repo_id}. {remedy}")
    return folder


def _download(ref: str, repo_type: str, patterns: list[str] | None = None, progress: bool = False) -> Source:
    """Fetch into the Hub client's cache, which answers in its place when the Hub does not."""
    named = HUB_ID.fullmatch(ref)
    if not named:
        raise UserError(f"{ref} does not exist. Name a folder, or a Hub repo as USER/NAME or USER/NAME@REVISION.")
    from huggingface_hub import HfApi, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repo_id, revision = named.groups()
    fetch = functools.partial(
        snapshot_download, repo_id, repo_type=repo_type, revision=revision, allow_patterns=patterns
    )
    # A branch moves. At the first fault, snapshot_download would silently answer with an old copy of it.
    if not re.fullmatch("[0-9a-f]{40}", revision or ""):
        try:
            with hub_errors(ref):
                retrying(lambda: HfApi().repo_info(repo_id, repo_type=repo_type, revision=revision))
        except UserError as fault:
            try:
                folder = Path(fetch(local_files_only=True))
            except OSError:
                raise fault from None
            print(f"Using the cached {repo_id}@{folder.name}, since the Hub gave no newer answer.", file=sys.stderr)
            return Source(folder, repo_id, folder.name)
    # A few small files need no progress bar.
    with hub_errors(ref), disable_progress_bars() if patterns and not progress else contextlib.nullcontext():
        folder = Path(retrying(fetch))
    return Source(folder, repo_id, folder.name)


def retrying(action: Callable[[], T]) -> T:
    """Repeat an action after a rate limit, a server fault or a broken connection. The client does so for few."""
    for wait in RETRY_WAITS:
        try:
            return action()
        except Exception as error:
            if not any(_may_pass(cause) for cause in _causes(error)):
                raise
        time.sleep(wait)
    return action()


@contextlib.contextmanager
def hub_errors(ref: str, then: str = "") -> Iterator[None]:
    """Turn a fault of the Hub into one message, however the libraries in between have wrapped it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # The innermost cause says most.
        message = next(filter(None, (_explain(cause, ref) for cause in reversed(_causes(error)))), None)
        if message is None:
            raise
        raise UserError(f"{message} {then}".strip()) from None


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _may_pass(error: BaseException) -> bool:
    from huggingface_hub.errors import HfHubHTTPError, HTTPError

    if isinstance(error, HfHubHTTPError):
        return error.response.status_code == 429 or error.response.status_code >= 500
    # With no connection at all, the user is offline and should hear so at once.
    return isinstance(error, HTTPError) and type(error).__name__ in ("RemoteProtocolError", "ReadError", "WriteError")


def _explain(error: BaseException, ref: str) -> str | None:
    from huggingface_hub import errors

    login = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.HFValidationError):
        return f"{ref} is neither a folder nor a valid Hub id. {error}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{ref} names a revision that the Hub does not have. Use a branch, a tag or a commit of that repo."
    if isinstance(error, errors.GatedRepoError):
        return f"{ref} is gated. Accept its terms on its Hub page, and {login}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{ref} is neither a local path nor a Hub repo that you can see. Check the name. If it is private, {login}."
        )
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        remedy = {
            401: f"It did not accept your token: {login}.",
            403: "Your token lacks the permission. Check the user name, and use a token with access to that repo.",
            412: "Someone else pushed to it at the same moment.",
            429: "You have reached its rate limit. Wait a few minutes and try again.",
        }.get(status, "The fault is on its side. Try again later." if status >= 500 else error.server_message or "")
        return f"The Hub answered {status} for {ref}. {remedy}"
    # httpx's own status error is the cause of each HfHubHTTPError, and says less.
    if isinstance(error, errors.HTTPError) and not hasattr(error, "response"):
        return f"The connection to the Hub failed for {ref} ({error}). Check the network and try again."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{ref} needs the Hub, and HF_HUB_OFFLINE is set. Check the name, or unset that."
    if isinstance(error, errors.LocalEntryNotFoundError):
        return f"{ref} is neither a local path nor in the cache, and the Hub is out of reach. Is HF_HUB_OFFLINE set?"
    return None
