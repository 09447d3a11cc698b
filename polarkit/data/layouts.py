"""Which files of a source hold which split, and which language."""

import functools
import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from polarkit.data.archives import unzipped
from polarkit.data.dataset_cards import declared_files, declared_patterns
from polarkit.data.formats import STDIN, format_of, is_stdin
from polarkit.data.frames import as_table
from polarkit.data.languages import LANGUAGE_TAG, code_of, normalise
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.data.tables import listing
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions
from polarkit.settings.values import InMemory, Source
from polarkit.storage import hub
from polarkit.tasks import organisers_languages

log = logging.getLogger(__name__)

# A file or folder on this machine, or tables in memory.
Location = Path | InMemory

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "development", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
}
# A whole word, so that "EMNLPtrain" and "test-00001" count, but "protest" and "value" don't.
_SPLIT_WORD = re.compile(
    "|".join(f"(?<![a-z]){n}(?![a-z])|{n.title()}(?![a-z])|(?<![A-Z]){n.upper()}(?![A-Z])" for n in SPLIT_NAMES)
)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
# Codes that name a file for a month, a weekday, a department or a topic more often than for a language.
_EVERYDAY_WORDS = {
    *("mar", "may", "mon", "sun", "fin", "cat", "per", "run", "hat", "lit", "bel", "dan"),
    *("it", "hr", "my", "no", "id", "to", "is", "am", "an", "as", "be", "so", "ml", "ts", "uk", "eu"),
}


def locate(source: Source, options: ReadOptions) -> Location:
    """The local file or folder for a path, `-` or a Hub dataset's id. Tables in memory stay where they are."""
    if isinstance(source, InMemory):
        return source
    path, config = Path(source).expanduser(), options.dataset_config_name
    if is_stdin(path):
        return STDIN
    if not path.exists():
        if not hub.HUB_ID.fullmatch(str(source)) or format_of(path) or path.suffix == ".zip" or path.parent.is_dir():
            raise UserError(f"{source} does not exist. Give a file, a folder, or a Hub dataset as USER/NAME.")
        path = hub.dataset_folder(str(source), lambda card: _files_of(config, card))
    if path.suffix.lower() == ".zip" and path.is_file():
        path = unzipped(path)
    if config and not path.is_file() and not declared_patterns(path, config):
        for subset in (path / config, path / "data" / config):
            if subset.is_dir():
                return subset
        raise UserError(f"{source} has no subfolder {config!r}. Check --dataset_config_name.")
    return path


def _files_of(config: str | None, card_folder: Path) -> list[str]:
    """Patterns for what to download of a Hub dataset, or none for all of it."""
    declared = list(chain(*declared_patterns(card_folder, config).values()))
    return declared or ([f"{config}/*", f"data/{config}/*"] if config else [])


def split_named_in(cell: str) -> str | None:
    """The split that a value such as `dev` or `TRAIN_EN` names, unless it names several."""
    named = {SPLIT_NAMES[word.lower()] for word in _SPLIT_WORD.findall(cell)}
    return named.pop() if len(named) == 1 else None


def subtask_folders(path: Location) -> dict[int, Location]:
    """A competition's layout may have a folder for each subtask, with the same posts and that subtask's labels."""
    if isinstance(path, InMemory):
        return {}
    names = {f"{name}{number}": number for number in range(1, 10) for name in ("subtask", "subtask_")}
    return {number: path / name for name, number in names.items() if (path / name).is_dir()}


def _entries(folder: Path) -> list[Path]:
    # Editors, Excel and macOS leave hidden companions beside a file.
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$", "__MACOSX")))


def _data_files(folder: Path) -> list[Path]:
    files = [file for file in _entries(folder) if file.is_file() and format_of(file) and file.name not in _METADATA]
    # Beside tables, a .txt file is a licence or a note.
    return [file for file in files if format_of(file) != "text"] or [
        file for file in files if not file.name.upper().startswith(("LICEN", "README"))
    ]


def split_files(source: Location, config: str | None = None) -> Mapping[str | None, Sequence[Location]]:
    """The files or tables of each split. Those that belong to none come under None."""
    if isinstance(source, InMemory):
        return _split_tables(source)
    splits = _split_folder(source, config)
    _refuse_parallel_files(source, splits)
    return splits


def _refuse_parallel_files(folder: Path, splits: dict[str | None, list[Path]]) -> None:
    """Read as they are, the lines of labels would pass for posts."""
    pairs = {}
    for split, files in splits.items():
        lines = [file for file in files if format_of(file) == "text"]
        labels = [file for file in lines if re.search("(?<![a-z])labels?(?![a-z])", file.name.lower())]
        if len(labels) == 1 and len(lines) == 2:
            pairs[split or "posts"] = next(file for file in lines if file not in labels), labels[0]
    if pairs:
        joins = (f"paste {shlex.join(map(str, pair))} > joined/{split}.tsv" for split, pair in pairs.items())
        texts = pairs.get("test", next(iter(pairs.values())))[0]
        raise UserError(
            f"{folder} has its texts and its labels in parallel files. To score the texts, name their file alone, "
            f"as in --input {shlex.quote(str(texts))}. To use the labels, run `mkdir joined && {' && '.join(joins)}`, "
            "and pass --data joined --column_names text,label --literal_quotes --labels label."
        )


def _split_tables(source: InMemory) -> dict[str | None, list[InMemory]]:
    if not isinstance(source.value, Mapping) or all(as_table(own) is None for own in source.value.values()):
        return {None: [source]}
    splits: dict[str | None, list[InMemory]] = {}
    for name, table in source.value.items():
        own = InMemory(table, f"{source.keyword}[{str(name)!r}]")
        splits.setdefault(SPLIT_NAMES.get(str(name).lower()), []).append(own)
    if list(splits) == [None] and len(splits[None]) > 1:
        raise UserError(f"The keys of {source} are no splits. Name its tables train, validation and test, or give one.")
    return splits


def _split_folder(path: Path, config: str | None = None) -> dict[str | None, list[Path]]:
    if not path.is_dir():
        return {None: [path]}
    splits: dict[str | None, list[Path]] = {}
    for name, files in declared_files(path, config).items():
        splits.setdefault(SPLIT_NAMES.get(name.lower()), []).extend(files)
    if splits:
        return splits
    files = _data_files(path)
    folders = [entry for entry in _entries(path) if entry.is_dir()]
    named: dict[str, list[Path]] = defaultdict(list)
    for entry in folders:
        if entry.name.lower() in SPLIT_NAMES and _data_files(entry):
            named[SPLIT_NAMES[entry.name.lower()]].append(entry)
    # Inside a split's own folder, every file belongs to that split.
    for entry in [] if path.name.lower() in SPLIT_NAMES else files:
        if words := _SPLIT_WORD.findall(entry.name):
            named[SPLIT_NAMES[words[-1].lower()]].append(entry)

    for split, entries in named.items():
        # test.csv is the split, and test_predictions.csv beside it is not.
        exact = [entry for entry in entries if entry.name.split(".")[0].lower() in SPLIT_NAMES]
        if len(exact) > 1:
            raise UserError(f"{path} has its {split} split twice: {listing(e.name for e in exact)}. Move one away.")
        splits[split] = _data_files(exact[0]) if exact and exact[0].is_dir() else exact or entries
    if splits:
        if unused := [file for file in files if not any(file in used for used in splits.values())]:
            splits[None] = unused
        return splits
    if files:
        return {None: files}
    # A Hub dataset keeps its files in data/ or in a folder for each configuration, and an archive in one top folder.
    inner = [folder for folder in folders if any(format_of(file) for file in folder.rglob("*"))]
    if len(inner) == 1:
        return _split_folder(inner[0])
    if inner:
        raise UserError(
            f"{path} holds several sets of data: {listing(folder.name for folder in inner)}. "
            "Give the path of one, or name it with --dataset_config_name."
        )
    raise UserError(f"{path} holds no CSV, TSV, JSON Lines, Parquet or xlsx file. Check the path.")


def files_to_train(path: Location, options: ReadOptions) -> dict[str, Sequence[Location]]:
    """The files of each split. Where no file names a split, all are train."""
    splits = split_files(path, options.dataset_config_name)
    if list(splits) == [None]:
        return {"train": splits[None]}
    if "train" not in splits:
        remedy = (
            "Add a key train" if isinstance(path, InMemory) else "Add train.csv or train/, or give --data a single file"
        )
        raise UserError(f"{path} has no train split. {remedy}.")
    if None in splits:
        log.warning(
            "note: not reading %s in %s: it is no split.", listing(_name_in(path, file) for file in splits[None]), path
        )
    return {split: files for split, files in splits.items() if split}


def files_to_score(path: Location, options: ReadOptions) -> Sequence[Location]:
    """One split's files. Given all the splits, that is test."""
    splits = split_files(path, options.dataset_config_name)
    if len(splits) == 1:
        return next(iter(splits.values()))
    if "test" not in splits or "train" not in splits:
        found = listing(_name_in(path, files[0]) for files in splits.values())
        raise UserError(f"{path} holds files of different splits ({found}). Give the file or folder of one.")
    _note_reading_test(str(path))
    return splits["test"]


def _name_in(source: Location, file: Location) -> str:
    return file.relative_to(source).as_posix() if isinstance(file, Path) and isinstance(source, Path) else str(file)


@functools.cache
def _note_reading_test(path: str) -> None:
    """Once, though a folder may be opened first for its header and then for its rows."""
    log.warning("note: %s holds several splits. Reading test.", path)


def name_stem(file: Path) -> str:
    return file.name.split(".")[0].casefold().removeprefix("pred_")


def named_language(file: Path) -> str:
    """The well-known language that a name such as eng.csv could stand for."""
    return normalise(name_stem(file)) if _is_major(name_stem(file)) else UNKNOWN_LANGUAGE


def is_one_file_a_language(file: Path, given_alone: bool) -> bool:
    """Whether it lies in a split's own folder, or one of several files that was given whole, and all names are codes.

    Most short words are some language's code, so over a third of the names must also be well-known ones.
    """
    folder = file.absolute().parent
    stems = {name_stem(file), *map(name_stem, _data_files(folder))}
    if folder.name.lower() not in SPLIT_NAMES and (given_alone or len(stems) < 2):
        return False
    telling = stems - _EVERYDAY_WORDS
    all_codes = all(LANGUAGE_TAG.fullmatch(stem) and code_of(stem) for stem in stems)
    return all_codes and 3 * sum(map(_is_major, telling)) > len(telling)


def _is_major(stem: str) -> bool:
    """Whether it is the code of a language that is in a shared task or has a two-letter code."""
    if stem in organisers_languages():
        return True
    if not re.fullmatch("[a-z]{2,3}", stem):
        return False
    import langcodes

    return code_of(stem) is not None and len(langcodes.standardize_tag(stem)) == 2
