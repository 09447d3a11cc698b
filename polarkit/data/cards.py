"""The splits that a Hub dataset's card declares. Its files' names need not show them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from polarkit.data.formats import format_of
from polarkit.data.tables import listing
from polarkit.errors import UserError


def declared_configs(folder: Path) -> list[dict[str, Any]]:
    card = folder / "README.md"
    if not card.is_file() or b"data_files" not in card.read_bytes():
        return []
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    try:
        return [config for config in (metadata_load(card) or {}).get("configs", ()) if config.get("data_files")]
    except (YAMLError, ValueError, AttributeError, TypeError):
        raise _unreadable(folder) from None


def declared_files(folder: Path, name: str | None) -> dict[str, list[Path]]:
    """The files of one configuration, under the card's own names for the splits. Empty where it declares none."""
    configs = {str(config.get("config_name", "default")): config for config in declared_configs(folder)}
    if not configs:
        return {}
    marked = (key for key, config in configs.items() if config.get("default") or len(configs) == 1)
    config = configs.get(name or next(marked, "default"))
    if config is None:
        raise UserError(f"{folder} has the configurations {listing(configs, 30)}. Name one with --dataset_config_name.")
    # A card is someone else's text, so its patterns can only choose among the folder's own files.
    own = {file for file in folder.rglob("*") if file.is_file() and format_of(file)}
    splits: dict[str, list[Path]] = defaultdict(list)
    try:
        for entry in _listed(config["data_files"]):
            split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
            for pattern in _listed(patterns):
                # To pathlib, a last ** means folders only.
                found = (folder / config.get("data_dir", "")).glob(pattern + "/*" * pattern.endswith("**"))
                files = sorted(own.intersection(found))
                if not files:
                    raise UserError(f"{folder} has no table {pattern!r}, which its card lists. Name one data file.")
                splits[str(split)] += files
    except (AttributeError, KeyError, TypeError, ValueError, NotImplementedError):
        raise _unreadable(folder) from None
    return splits


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _unreadable(folder: Path) -> UserError:
    return UserError(f"The `configs` in {folder / 'README.md'} can't be read. Correct them, or name one data file.")
