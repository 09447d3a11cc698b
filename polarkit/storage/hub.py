"""Finding runs, ensembles and datasets, whether in a folder or on the Hugging Face Hub."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from polarkit.errors import UserError
from polarkit.storage.files import content_hash, read_json
from polarkit.storage.hub_faults import hub_errors, retrying
from polarkit.storage.output_folder import WORK_FOLDER
from polarkit.storage.records import RECORDS, record_path

# In both repos of a push. The model's copy pins the dataset's commit. load_dataset passes over hidden files.
PAIRING = ".pairing.json"
DATASET_SUFFIX = "-probabilities"
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)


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
