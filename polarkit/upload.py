"""Pushing a finished run or ensemble: the model to USER/NAME, and its probabilities to a dataset beside it.

Each repo gets one commit, the dataset first. The model's commit pins the dataset's, so wherever a push stops, the
weights on the Hub lead to their own probabilities.
"""

import json
import logging
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from polarkit.data.corpus import Corpus
from polarkit.errors import UserError
from polarkit.reports.cards import card_for_hub, dataset_card, planned_cards
from polarkit.settings.config import OutputOptions
from polarkit.storage.files import content_hash, read_json
from polarkit.storage.hub import DATASET_SUFFIX, HUB_ID, PAIRING
from polarkit.storage.hub_cards import Licence, licence_of, objection, with_licence
from polarkit.storage.hub_faults import hub_errors, retrying
from polarkit.storage.records import check_model_files, listed_files, read_record, record_path, terms_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Repo:
    """A repo that may be written to, as it was when that was checked."""

    repo_id: str
    repo_type: str
    head: str | None
    goes_public: bool
    # Files of the work that this push replaces.
    replaced: list[str]
    # The licence that its owner gave it, unless that was for other work.
    licence: Licence
    # The file that this licence links to, if the repo holds it.
    licence_file: str | None


def check_push(
    options: OutputOptions, folder: Path, corpus: Corpus | None = None, base_model: str | None = None
) -> None:
    """Find out before any work is done whether the push will be allowed. Missing repos are created, empty.

    Given what a training starts from, it also has the Hub check the metadata that the cards will get.
    """
    if not options.push_to_hub:
        if options.hub_public or options.hub_overwrite or options.hub_model_id:
            raise UserError("The --hub_* flags do nothing without --push_to_hub. Add it, or leave them out.")
        return
    kept = record_path(folder) and not options.overwrite_output_dir
    with hub_errors(_model_id(options), "Nothing was done."):
        if corpus and not kept:
            terms = terms_of({"credit": options.data_credit or corpus.credit, "license": options.license})
            cards = planned_cards(corpus.task, sorted(set(corpus.train.langs)), terms, base_model)
            _check_cards(*cards, "Train without --push_to_hub, correct the run's README.md, and then push it.")
        retrying(lambda: _claim_both(options, _fingerprint(folder) if kept else None))


def push(options: OutputOptions, folder: Path) -> None:
    """Publish the files that the folder's record lists, and no others. Without --push_to_hub, do nothing."""
    if not options.push_to_hub:
        return
    safe = f"Everything is saved in {folder}. To push it, run the same command again"
    safe += " without --overwrite_output_dir." if options.overwrite_output_dir else "."
    model_id, files = _model_id(options), _listed_files(folder)
    size = tqdm.format_sizeof(sum(path.stat().st_size for path in files.values()), "B")
    print(f"Pushing {len(files)} files ({size}) to {model_id}.", file=sys.stderr, flush=True)
    with hub_errors(model_id, safe):
        revision = _upload(options, folder, files)
    visibility = "public" if options.hub_public else "private"
    print(f"Pushed {model_id}@{revision} and the dataset {model_id}{DATASET_SUFFIX} ({visibility}).")


def _model_id(options: OutputOptions) -> str:
    named = HUB_ID.fullmatch(options.hub_model_id or "")
    if not named or named[2]:
        raise UserError("--push_to_hub needs --hub_model_id USER/NAME, with no @REVISION.")
    return named[1]


def _upload(options: OutputOptions, folder: Path, files: dict[str, Path]) -> str:
    tables = {path.name: path for name, path in files.items() if name.startswith("probabilities/")}
    rest = {name: path for name, path in files.items() if not name.startswith("probabilities/")}
    pairing = {
        "fingerprint": _fingerprint(folder),
        "probabilities_hash": content_hash(folder / "probabilities", tables.values()),
    }
    model_id, readme, splits = _model_id(options), folder / "README.md", [path.stem for path in tables.values()]
    try:
        card = card_for_hub(readme.read_text(encoding="utf-8-sig"), model_id)
    except UnicodeDecodeError:
        raise UserError(f"{readme} is not in UTF-8. Save it in that encoding, and push again.") from None
    tables_card = dataset_card(model_id, model_id + DATASET_SUFFIX, read_record(_record(folder)), splits)
    # The client would check the model's card only after the dataset's commit.
    _check_cards(card, tables_card, f"Correct the top of {readme}, and push again. Nothing was uploaded.")

    def commit_both() -> str:
        model, dataset = _claim_both(options, pairing["fingerprint"])
        revision = _commit(dataset, tables, tables_card, pairing)
        return _commit(model, rest, card, {**pairing, "dataset_revision": revision})

    return retrying(commit_both)


def _check_cards(model: str, dataset: str, remedy: str) -> None:
    if reason := retrying(lambda: objection(model, "model")):
        raise UserError(f"The Hub refuses the metadata of the model's card: {reason}. {remedy}")
    if reason := retrying(lambda: objection(dataset, "dataset")):
        raise UserError(
            f"The Hub refuses the metadata of the dataset's card: {reason}. "
            "polarkit writes that card, so upgrade it, or leave out --push_to_hub."
        )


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
    from huggingface_hub.utils import disable_progress_bars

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

    def fetch(name: str) -> Path:
        with disable_progress_bars():
            return Path(api.hf_hub_download(repo_id, name, repo_type=repo_type, revision=info.sha))

    licence: Licence = {}
    says_no_more = False
    if "README.md" in held:
        licence, says_no_more = licence_of(fetch("README.md").read_bytes())
    # For a licence that it does not list, the Hub's form also writes the file that the card links to.
    linked = licence.get("license_link") if licence.get("license_link") in held else None
    is_new = says_no_more and all(name in ("README.md", linked) for name in held)
    is_this_work = (
        fingerprint is not None and PAIRING in held and read_json(fetch(PAIRING)).get("fingerprint") == fingerprint
    )
    if is_new or is_this_work:
        held = []
    if held and not options.hub_overwrite:
        raise UserError(
            f"The {repo_type} {repo_id} already holds other work. "
            "Choose another --hub_model_id, or pass --hub_overwrite to replace it."
        )
    goes_public = bool(info.private and options.hub_public)
    return Repo(repo_id, repo_type, info.sha, goes_public, held, {} if held else licence, None if held else linked)


def _licensed(card: str, repo: Repo) -> str:
    """A card's own licence comes from its data's terms or from --license, and its text repeats it, so it prevails."""
    if not repo.licence:
        return card
    own = licence_of(card.encode())[0].get("license")
    if own is None:
        return with_licence(card, repo.licence)
    former = repo.licence.get("license")
    if own != former:
        # The file is its owner's writing, so it is not deleted.
        left = f" Its file {repo.licence_file} is still there." if repo.licence_file else ""
        place = f"{repo.repo_type} {repo.repo_id}"
        log.warning("note: the card's licence, %s, replaces %s in the %s.%s", own, former, place, left)
    return card


def _commit(repo: Repo, files: dict[str, Path], card: str, pairing: dict[str, str]) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    card = _licensed(card, repo)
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
