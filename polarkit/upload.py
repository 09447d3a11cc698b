"""Pushing a finished run or ensemble: the model to USER/NAME, and its probabilities to a dataset beside it.

Each repo gets one commit, the dataset first. The model's commit pins the dataset's, so wherever a push stops, the
weights on the Hub lead to their own probabilities.
"""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

from polarkit.errors import UserError
from polarkit.reports.cards import card_for_hub, dataset_card
from polarkit.settings.config import OutputOptions
from polarkit.storage.files import content_hash, read_json
from polarkit.storage.hub import DATASET_SUFFIX, HUB_ID, PAIRING, hub_errors, retrying
from polarkit.storage.records import check_model_files, listed_files, read_record, record_path


@dataclass(frozen=True)
class Repo:
    """A repo that may be written to, as it was when that was checked."""

    repo_id: str
    repo_type: str
    head: str | None
    goes_public: bool
    # Files of the work that this push replaces.
    replaced: list[str]


def check_push(options: OutputOptions, folder: Path) -> None:
    """Find out before any work is done whether the push will be allowed. Missing repos are created, empty."""
    if not options.push_to_hub:
        if options.hub_public or options.hub_overwrite or options.hub_model_id:
            raise UserError("The --hub_* flags do nothing without --push_to_hub. Add it, or leave them out.")
        return
    kept = record_path(folder) and not options.overwrite_output_dir
    with hub_errors(_model_id(options), "Nothing was done."):
        retrying(lambda: _claim_both(options, _fingerprint(folder) if kept else None))


def push(options: OutputOptions, folder: Path) -> None:
    """Publish the files that the folder's record lists, and no others. Without --push_to_hub, do nothing."""
    if not options.push_to_hub:
        return
    safe = f"Everything is saved in {folder}. To push it, run the same command again"
    safe += " without --overwrite_output_dir." if options.overwrite_output_dir else "."
    with hub_errors(_model_id(options), safe):
        revision = retrying(lambda: _push_once(options, folder))
    visibility = "public" if options.hub_public else "private"
    model_id = options.hub_model_id
    print(f"Pushed {model_id}@{revision} and the dataset {model_id}{DATASET_SUFFIX} ({visibility}).")


def _model_id(options: OutputOptions) -> str:
    named = HUB_ID.fullmatch(options.hub_model_id or "")
    if not named or named[2]:
        raise UserError("--push_to_hub needs --hub_model_id USER/NAME, with no @REVISION.")
    return named[1]


def _push_once(options: OutputOptions, folder: Path) -> str:
    files = _listed_files(folder)
    tables = {path.name: path for name, path in files.items() if name.startswith("probabilities/")}
    rest = {name: path for name, path in files.items() if not name.startswith("probabilities/")}
    pairing = {
        "fingerprint": _fingerprint(folder),
        "probabilities_hash": content_hash(folder / "probabilities", tables.values()),
    }
    model, dataset = _claim_both(options, pairing["fingerprint"])

    splits = [path.stem for path in tables.values()]
    card = dataset_card(model.repo_id, dataset.repo_id, read_record(_record(folder)), splits)
    pairing["dataset_revision"] = _commit(dataset, tables, card, pairing)
    card = card_for_hub((folder / "README.md").read_text(encoding="utf-8"), model.repo_id)
    return _commit(model, rest, card, pairing)


def _claim_both(options: OutputOptions, fingerprint: str | None) -> tuple[Repo, Repo]:
    from huggingface_hub.utils import validate_repo_id

    dataset_id = _model_id(options) + DATASET_SUFFIX
    # The longer name may be too long, and the model's repo should not be made in vain.
    validate_repo_id(dataset_id)
    return _claim(options, _model_id(options), "model", fingerprint), _claim(
        options, dataset_id, "dataset", fingerprint
    )


def _claim(options: OutputOptions, repo_id: str, repo_type: str, fingerprint: str | None) -> Repo:
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi()
    api.create_repo(repo_id, repo_type=repo_type, private=not options.hub_public, exist_ok=True)
    # create_repo passes on any repo that can be read. Announcing a small file needs write access, and stores nothing.
    api.preupload_lfs_files(repo_id, [CommitOperationAdd(PAIRING, b"{}")], repo_type=repo_type)
    info = api.model_info(repo_id) if repo_type == "model" else api.dataset_info(repo_id)
    if info.private is False and not options.hub_public:
        raise UserError(
            f"The {repo_type} {repo_id} is public. Pass --hub_public to push there, or choose another --hub_model_id."
        )
    held = [file.rfilename for file in info.siblings or [] if file.rfilename != ".gitattributes"]
    if PAIRING in held and fingerprint:
        pairing = read_json(Path(api.hf_hub_download(repo_id, PAIRING, repo_type=repo_type, revision=info.sha)))
        if pairing.get("fingerprint") == fingerprint:
            held = []
    if held and not options.hub_overwrite:
        raise UserError(
            f"The {repo_type} {repo_id} already holds other work. "
            "Choose another --hub_model_id, or pass --hub_overwrite to replace it."
        )
    return Repo(repo_id, repo_type, info.sha, bool(info.private and options.hub_public), held)


def _commit(repo: Repo, files: dict[str, Path], card: str, pairing: dict[str, str]) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    uploads: dict[str, Path | bytes] = {**files, "README.md": card.encode(), PAIRING: json.dumps(pairing).encode()}
    additions = [CommitOperationAdd(name, content) for name, content in uploads.items()]
    deletions = [CommitOperationDelete(name) for name in repo.replaced if name not in uploads]
    # With a parent, the Hub refuses the commit if someone else has pushed since the check.
    with warnings.catch_warnings():
        # An ensemble's own members are pinned with their probabilities, so those do belong in the model's repo.
        warnings.filterwarnings("ignore", "It seems that you are about to commit a data file")
        commit = HfApi().create_commit(
            repo.repo_id,
            [*additions, *deletions],
            repo_type=repo.repo_type,
            parent_commit=repo.head,
            commit_message="Upload with polarkit",
        )
    if repo.goes_public:
        HfApi().update_repo_settings(repo.repo_id, repo_type=repo.repo_type, private=False)
    return commit.oid


def _record(folder: Path) -> Path:
    record = record_path(folder)
    if record is None:
        raise UserError(f"{folder} holds no finished run or ensemble to push.")
    return record


def _listed_files(folder: Path) -> dict[str, Path]:
    record = _record(folder)
    files = {name: folder / name for name in [*listed_files(record), record.name]}
    for name, path in files.items():
        # The record may be someone else's, and must not be able to name a private file for upload.
        if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
            raise UserError(
                f"{record} lists {name}, which is not a file inside that folder. Restore it before pushing."
            )
    check_model_files(record)
    return files


def _fingerprint(folder: Path) -> str:
    """What tells this work from any other. The record covers the weights, through their hash."""
    return content_hash(folder, [_record(folder), *(folder / "probabilities").glob("*.parquet")])
