"""The rows of a training run: read, split and sampled so that runs on the same data can be ensembled."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import numpy as np

from polarkit.data.annotators import has_label, voted_labels
from polarkit.data.context import has_references
from polarkit.data.copies import copy_groups
from polarkit.data.formats import ROWS_PER_CHUNK
from polarkit.data.headers import picked_rows
from polarkit.data.ids import digests, given_ids
from polarkit.data.label_formats import infer_task
from polarkit.data.languages import normalise
from polarkit.data.layouts import (
    Location,
    files_to_score,
    files_to_train,
    locate,
    split_named_in,
    subtask_folders,
)
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, concatenate
from polarkit.data.sources import Reader, in_languages, label_names, merge_subtasks, no_rows, read_tables
from polarkit.data.splits import assign_folds, sample, stratify
from polarkit.data.table_stream import file_tables
from polarkit.data.tables import Table, canonical, listing
from polarkit.errors import UserError
from polarkit.registry import SHARED_TASKS
from polarkit.settings.config import DataOptions, ReadOptions
from polarkit.settings.values import Source
from polarkit.tasks import OWN_DATA, TASKS, Task

VALIDATION_SHARE = 0.15


@dataclass(frozen=True)
class Corpus:
    """A run's three splits, and what is known of where they came from."""

    task: Task
    train: Posts
    validation: Posts
    test: Posts
    credit: str | None
    fingerprint: str
    # Rows that are only trained on: the picked ones of --data, and those of --extra_train, whose `groups` hold the id
    # of the row that each was translated from.
    extra: Posts | None = None
    # The three splits before sampling.
    unsampled: tuple[Posts, ...] = ()
    # Train and validation as the joint task sees them: with all labels, and rows this task has none for.
    shared: tuple[Posts, ...] = ()
    # What loading did to the rows, for the data check.
    notes: tuple[str, ...] = ()
    # Whether the data has no validation split of its own.
    split_off_validation: bool = False

    def training_rows(self, own: Posts, held_out: Posts) -> Posts:
        """`own`, plus the extra rows that give away nothing of `held_out`, validation or test."""
        if self.extra is None:
            return own
        train, *scored = self.unsampled
        scored.append(held_out)
        held = np.concatenate([posts.column("copies") for posts in scored])
        # A translation of a held-out row's copy or relative gives away as much as one of the row itself.
        tied = np.isin(train.column("copies"), held) | _among(train.column("groups"), _groups_of(scored))
        ids = {*train.ids[tied], *(name for posts in scored for name in posts.ids)}
        extra_copies, own_copies = self._copies_with_extra
        is_held = np.concatenate([np.isin(posts.column("copies"), held) for posts in self.unsampled])
        copied = np.isin(extra_copies, own_copies[is_held])
        groups = self.extra.column("groups")
        related = np.where(self.extra.column("picked"), _among(groups, _groups_of(scored)), _among(groups, ids))
        return concatenate([own, self.extra.take(~(copied | related))])

    def within_train(self) -> "Corpus":
        """With validation taken out of train instead, for a model that learns from both and may have no more rows."""
        parts = stratify(self.train, [1 - VALIDATION_SHARE, VALIDATION_SHARE])
        train, validation = (self.train.take(parts == part) for part in (0, 1))
        notes = (*self.notes, "To keep --max_train_samples, validation is a part of that sample.")
        return replace(self, train=train, validation=validation, shared=(), notes=notes)

    @property
    def labelled(self) -> dict[str, Posts]:
        """The rows of --data that the run uses, by split."""
        picked = [] if self.extra is None else [self.extra.take(self.extra.column("picked"))]
        train = concatenate([self.train, *filter(len, picked)])
        return {"train": train, "validation": self.validation, "test": self.test}

    @cached_property
    def _copies_with_extra(self) -> list[np.ndarray]:
        """Numbered apart from the splits' own `copies`, so that extra rows never change a split or a fold."""
        return copy_groups([self.extra, concatenate(self.unsampled)]) if self.extra is not None else []

    def folds(self, posts: Posts, k: int) -> np.ndarray:
        """The fold of each of `posts`, which are `train`, or `train` followed by `validation`.

        Unlike `assign_folds(posts, k)`, this gives a row the same fold in all the tasks of a shared task.
        """
        if not self.shared:
            return assign_folds(posts, k)
        pool = concatenate(self.shared if len(posts) > len(self.train) else self.shared[:1])
        fold_of = dict(zip(zip(pool.ids, pool.texts, strict=True), assign_folds(pool, k), strict=True))
        return np.array([fold_of[row] for row in zip(posts.ids, posts.texts, strict=True)])


def _groups_of(parts: Sequence[Posts]) -> set[str]:
    return {group for posts in parts if posts.groups is not None for group in posts.groups} - {""}


def _among(values: np.ndarray, wanted: set[str]) -> np.ndarray:
    return np.fromiter(map(wanted.__contains__, values), bool, len(values))


def load_corpus(options: DataOptions) -> Corpus:
    if bool(options.task) == bool(options.labels):
        raise UserError("Pass either --task for a shared task, or --labels with the label columns of your own --data.")
    named = TASKS[options.task] if options.task else None
    rules = named.rules if named else OWN_DATA
    path = locate(options.data, options) if options.data else rules.download()
    task, read_as, splits = _read_splits(path, named, options)
    splits = [replace(posts, copies=own) for posts, own in zip(splits, copy_groups(splits), strict=True)]
    source = options.data or f"The {rules.title} data"

    notes: list[str] = []
    train, validation, test, picked = _set_picked_aside(splits, source, notes)
    if missing := [code for code in options.languages or () if normalise(code) not in set(train.langs)]:
        raise no_rows(source, replace(options, languages=tuple(missing)))
    train = _usable(train, "train", notes)
    if not (named or options.blank_is_zero) and task.label_type != "exclusive" and np.isnan(splits[0].gold).any():
        notes.append("Blank label cells count as unknown. If they mean that the label is absent, pass --blank_is_zero.")
    if not _labelled(_narrow(train, read_as, task)).any():
        raise UserError(f"{source} has no training row with both a text and a value in {listing(label_names(task))}.")
    if len(validation) and not _labelled(_narrow(validation, read_as, task)).any():
        notes.append(f"The {len(validation):,} validation rows have no labels, so they are not used.")
        validation = validation.take(slice(0))
    if options.test_share and len(test):
        raise UserError(f"{source} has a test split already. Drop --test_share.")
    shares = {"validation": 0 if len(validation) else VALIDATION_SHARE, "test": options.test_share}
    if shares := {name: share for name, share in shares.items() if share}:
        parts = stratify(train, [1 - sum(shares.values()), *shares.values()])
        made = {name: train.take(parts == part) for part, name in enumerate(shares, 1)}
        train, validation, test = train.take(parts == 0), made.get("validation", validation), made.get("test", test)
        notes.append(f"Split off {' and '.join(made)}, by label and language, with copies and groups together.")

    # Rows are chosen before the labels are narrowed to the task's, so that related tasks choose the same.
    unsampled = train, validation, test
    limits = options.max_train_samples, options.max_eval_samples, options.max_eval_samples
    sampled = [sample(posts, limit) for posts, limit in zip(unsampled, limits, strict=True)]
    train, validation, test = (_narrow(posts, read_as, task) for posts in sampled)
    train = _usable(train, "train", notes)
    extras = [_usable(_narrow(picked, read_as, task), "picked", notes)] if len(picked) else []
    if options.extra_train:
        extras.append(_usable(_read_extra(options.extra_train, task, options), "extra", notes))
    extra = concatenate(extras) if extras else None
    fingerprint = _fingerprint([train, validation, test, *([] if extra is None else [extra])])
    shared = tuple(sampled[:2]) if rules.joint_task else ()
    credit = _credit(task, train)
    corpus = Corpus(task, train, validation, test, credit, fingerprint, extra, unsampled, shared, tuple(notes))
    return replace(corpus, split_off_validation="validation" in shares)


def _set_picked_aside(splits: Sequence[Posts], source: object, notes: list[str]) -> list[Posts]:
    """The three splits without their picked rows, and then those of train.

    A model picks the posts that it is unsure of. Held out, they would bias the scores and the calibration.
    """
    picked = splits[0].take(splits[0].column("picked"))
    kept = [posts if posts.picked is None else replace(posts.take(~posts.picked), picked=None) for posts in splits]
    if len(picked) and not len(kept[0]):
        raise UserError(
            f"All the training rows of {source} were picked by sample.py --for training, so none can be held out. "
            "Add the rows that the earlier model was trained on, or a random sample."
        )
    if len(picked):
        notes.append(
            f"{len(picked):,} rows were picked for training. They count as extra rows, and are never held out."
        )
    if dropped := sum(map(len, splits[1:])) - sum(map(len, kept[1:])):
        notes.append(f"Left out {dropped:,} validation or test rows that were picked for training. Move them to train.")
    return [*kept, picked]


def _read_splits(path: Location, task: Task | None, options: DataOptions) -> tuple[Task, Task, list[Posts]]:
    """The task, the task whose labels were read, and train, validation and test."""
    rules = task.rules if task else OWN_DATA
    names = options.labels or label_names(task)
    subtasks = subtask_folders(path) if rules.has_subtask_folders else {}
    if task and subtasks and (lacking := [own for own in task.subtasks if own.number not in subtasks]):
        raise UserError(
            f"{path} has no folder subtask{lacking[0].number}, which holds the labels of {lacking[0].name}. Add it."
        )
    tables: dict[tuple[str, int], list[Table]] = {}
    for number, folder in (subtasks or {0: path}).items():
        for split, files in files_to_train(folder, options).items():
            tables[split, number] = list(file_tables(files, folder, options, names))
    if not any(found for (split, _), found in tables.items() if split == "train"):
        raise no_rows(path, options)
    reading: ReadOptions = options
    if task is None:
        task, reading = infer_task(names, [table for found in tables.values() for table in found], options)
    read_as = rules.joint_task or task

    layers: dict[str, list[Posts]] = {"train": [], "validation": [], "test": []}
    said: set[str] = set()
    split_column = "split" if len(tables) == 1 else None
    for (split, number), found in tables.items():
        posts = Reader(read_as, reading, checked=task, said=said, ids_within=split_column).whole(found)
        _require_labels(found, [own for own in task.subtasks if number in (0, own.number)], split == "train")
        layers[split] += [concatenate(posts)] if posts else []
    nothing = layers["train"][0].take(slice(0))
    merged = [merge_subtasks(posts or [nothing], path) for posts in layers.values()]
    if len(tables) == 1 and (stated := _stated_splits(*tables.values())) is not None:
        merged = [merged[0].take(stated == split) for split in layers]
    return task, read_as, [posts.take(in_languages(posts, options)) for posts in merged]


def _stated_splits(tables: Sequence[Table]) -> np.ndarray | None:
    """A single file may say in a `split` column which rows to hold out. Splitting it afresh would train on them."""
    cells = [table.cells(column) if (column := table.find("split")) else [""] * len(table) for table in tables]
    if not any(cell.strip() for column in cells for cell in column):
        return None
    for number, table in enumerate(tables):
        # Picked rows that were pasted in have no split of their own.
        if (picked := picked_rows(table)) is not None:
            cells[number] = [
                "train" if own and not cell else cell for cell, own in zip(cells[number], picked, strict=True)
            ]
    splits = {cell: split_named_in(cell) for column in cells for cell in set(column)}
    remedy = "Correct it, or rename the column to have the file split for you."
    for table, names in zip(tables, cells, strict=True):
        if odd := [row for row, cell in enumerate(names) if not splits[cell]]:
            place = table.place(odd[0], "split")
            raise UserError(f"{place}: {names[odd[0]][:40]!r} is not train, validation or test. {remedy}")
    # One split's own file, which the user chose to train on, holds nothing out.
    if len(set(splits.values())) == 1:
        return None
    if "train" not in splits.values():
        raise UserError(f"{tables[0].file}, column 'split': no row is for training. {remedy}")
    return np.array([splits[cell] for column in cells for cell in column], object)


def _require_labels(tables: Sequence[Table], subtasks: Sequence[Task], for_training: bool) -> None:
    """A misspelt label column must not pass for a column of unknown labels."""
    # A file's last table has its fullest header.
    for table in {table.file: table for table in tables}.values():
        for subtask in subtasks:
            missing = [name for name in label_names(subtask) if not has_label(table, name)]
            annotated = subtask.rules.is_annotated(subtask, table.language)
            if missing and (len(missing) < len(label_names(subtask)) or (for_training and annotated)):
                remedy = f"Add it, or check {'--task' if subtask.shared_task else '--labels'}."
                if voted := voted_labels(table):
                    remedy += f" Annotators' columns are averaged under the names: {listing(voted, 30)}."
                table.require(missing[0], remedy)


def _read_extra(source: Source, task: Task, options: ReadOptions) -> Posts:
    # scripts/translate.py writes UTF-8 and the usual names, whatever the flags say of the main data.
    path = locate(source, ReadOptions())
    tables = list(file_tables(files_to_score(path, ReadOptions()), path, ReadOptions(), label_names(task)))
    if not tables:
        raise no_rows(source, ReadOptions())
    _require_labels(tables, task.subtasks, for_training=len(task.subtasks) == 1)
    parts = []
    reader = Reader(task, options, unique_ids=False, checked=task)
    for table in tables:
        reader.options = replace(_columns_in(table, options), group_column=None, votes_out_of=None)
        posts = reader.convert(table)
        origin = table.find("source_id")
        origins = np.array(given_ids(table, origin), object) if origin else posts.ids
        parts.append(replace(posts, groups=np.where(origins == "", posts.ids, origins), picked=None))
    return concatenate(parts)


def _columns_in(table: Table, options: ReadOptions) -> ReadOptions:
    """The flags describe --data. Another file need not have the columns that they name."""
    named = {role: getattr(options, role) for role in ("text_column", "id_column", "language_column", "group_column")}
    absent = [role for role, name in named.items() if name and canonical(name) != "none" and not table.find(name)]
    unset: dict[str, Any] = dict.fromkeys(absent)
    return replace(options, **unset)


def read_unlabelled(source: Source, corpus: Corpus, options: ReadOptions, limit: int | None = None) -> Posts:
    """Texts for a teacher to label, without those in another language than --languages or in a held-out group."""
    wanted = {UNKNOWN_LANGUAGE, *map(normalise, options.languages or ())}
    # These describe the shape of --data alone.
    options = replace(options, column_names=None, annotator_column=None)
    reader, parts = Reader(None, options, unique_ids=False), []
    held_out = _groups_of(corpus.unsampled[1:])
    for _, pieces in groupby(read_tables(source, options), lambda table: table.file):
        rest = iter(pieces)
        first = next(rest)
        reader.options, tables = _columns_in(first, options), chain([first], rest)
        # A file with references to context is read whole, because they may point anywhere in it.
        for posts in reader.whole(tables) if has_references(first) else map(reader.convert, tables):
            kept = _has_text(posts) & (_among(posts.langs, wanted) if options.languages else True)
            parts.append(posts.take(kept if posts.groups is None else kept & ~_among(posts.groups, held_out)))
            if limit and sum(map(len, parts)) > 4 * limit:
                parts = [_distinct_sample(concatenate(parts), limit)]
    if not sum(map(len, parts)):
        raise no_rows(source, options)
    posts = _distinct_sample(concatenate(parts), limit) if limit else concatenate(parts)
    unknown = np.full((len(posts), len(corpus.task.labels)), np.nan, np.float32)
    # Only --extra_train names the rows that it came from. Here an id that is also a held-out row's is a coincidence.
    return replace(posts, gold=unknown, groups=np.full(len(posts), "", object))


def _distinct_sample(posts: Posts, limit: int) -> Posts:
    """The texts with the lowest hashes, which are as good as random, and the same however the rows come in parts."""
    return posts.take(np.sort(np.unique(digests(posts.texts), return_index=True)[1][:limit]))


def _narrow(posts: Posts, read_as: Task, task: Task) -> Posts:
    if read_as == task:
        return posts
    kept = read_as.columns(task.labels)
    by_label = {name: getattr(posts, name) for name in ("gold", "soft", "voters")}
    return replace(posts, **{name: values[:, kept] for name, values in by_label.items() if values is not None})


def _labelled(posts: Posts) -> np.ndarray:
    """Tied votes leave a row without gold, but with something to learn."""
    return ~(np.isnan(posts.gold) & np.isnan(posts.column("soft"))).all(axis=1)


def _has_text(posts: Posts) -> np.ndarray:
    return np.array([bool(text.strip()) for text in posts.texts], bool)


def _usable(posts: Posts, name: str, notes: list[str]) -> Posts:
    has_text, labelled = _has_text(posts), _labelled(posts)
    for lacking, what in ((~has_text, "text"), (has_text & ~labelled, "known label")):
        if lacking.any():
            notes.append(f"Left out {lacking.sum():,} {name} rows with no {what}.")
    return posts if has_text.all() and labelled.all() else posts.take(has_text & labelled)


def _fingerprint(splits: Sequence[Posts]) -> str:
    digest = hashlib.sha256()
    for posts in splits:
        for name, column in vars(posts).items():
            # The copies follow from the texts, and the number of votes changes no target.
            if column is not None and name not in ("copies", "voters"):
                digest.update(f"{name} {len(column)}".encode())
                # In pieces, since one string of all the texts would double the memory in use.
                for start in range(0, len(column), ROWS_PER_CHUNK):
                    piece = column[start : start + ROWS_PER_CHUNK]
                    if column.dtype == object:
                        digest.update((b"\0" if start else b"") + "\0".join(piece).encode())
                    else:
                        # NaN has many bit patterns.
                        digest.update(np.nan_to_num(piece, nan=-1).tobytes())
    return digest.hexdigest()


def _credit(task: Task, train: Posts) -> str | None:
    """Another shared task is asked first: if it knows these rows for its own, the task's layout says nothing."""
    others = [shared for shared in SHARED_TASKS.values() if shared is not task.rules]
    return next(filter(None, (shared.credit(task, train) for shared in [*others, task.rules])), None)
