"""The configurations and splits that a Hub dataset's card declares, understood as `datasets` understands them."""

import contextlib
import glob
import posixpath
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from polarkit.data.formats import format_of
from polarkit.data.tables import listing
from polarkit.errors import UserError

CARD = "README.md"


def declared_patterns(folder: Path, name: str | None) -> dict[str, list[str]]:
    """The patterns of one configuration's files, by the card's own names for the splits. Empty if it declares none."""
    card = folder / CARD
    # Most folders have no such card, and importing `datasets` takes a second.
    if not card.is_file() or b"data_files" not in card.read_bytes():
        return {}
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import metadata_load

    with _reading(card):
        listed = [config for config in (metadata_load(card) or {}).get("configs", ()) if config.get("data_files")]
        configs = MetadataConfigs({str(config.get("config_name", "default")): config for config in listed})
        if not configs:
            return {}
        config = configs.get(name or configs.get_default_config_name())
        if config is None:
            raise UserError(
                f"{folder} has the configurations {listing(configs, 30)}. Name one with --dataset_config_name."
            )
        return {
            split: [_inside(folder, posixpath.join(config.get("data_dir", ""), pattern)) for pattern in patterns]
            for split, patterns in sanitize_patterns(config["data_files"]).items()
        }


def declared_files(folder: Path, name: str | None) -> dict[str, list[Path]]:
    return {
        split: [file for pattern in patterns for file in _matching(folder, pattern)]
        for split, patterns in declared_patterns(folder, name).items()
    }


def _matching(folder: Path, pattern: str) -> list[Path]:
    from datasets.data_files import resolve_pattern

    with _reading(folder / CARD), contextlib.suppress(FileNotFoundError):
        found = map(Path, resolve_pattern(pattern, glob.escape(str(folder.absolute()))))
        if files := sorted(folder / file.relative_to(folder.absolute()) for file in found if format_of(file)):
            return files
    raise _absent(folder, pattern)


def _inside(folder: Path, pattern: str) -> str:
    """A card is someone else's text, and `datasets` would follow a pattern to a URL or to any file on this machine."""
    path = PureWindowsPath(pattern)
    if ":" in pattern or path.anchor or ".." in path.parts:
        raise _absent(folder, pattern)
    return posixpath.normpath(pattern)


def _absent(folder: Path, pattern: str) -> UserError:
    return UserError(f"{folder} has no table {pattern!r}, which its card lists. Name one data file.")


@contextlib.contextmanager
def _reading(card: Path) -> Iterator[None]:
    from yaml import YAMLError

    try:
        yield
    except (YAMLError, ValueError, AttributeError, TypeError):
        raise UserError(f"The `configs` in {card} can't be read. Correct them, or name one data file.") from None
