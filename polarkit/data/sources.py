"""The one reader behind training, prediction and scoring: from files, a Hub dataset or tables to posts."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path

import numpy as np
import pyarrow as pa

from polarkit.data.annotators import BY_FILE, annotator_advice, has_label, refuse_unmerged
from polarkit.data.context import REFERENCES, has_references, with_context
from polarkit.data.formats import MAX_TEXT_LENGTH, ROWS_PER_CHUNK
from polarkit.data.headers import find_roles, picked_rows
from polarkit.data.ids import Occurrences, digests, given_ids, hash_ids
from polarkit.data.labels import Complaint, Labels, read_class_columns, read_columns, read_named, refuse
from polarkit.data.languages import code_of, normalise, refuse_slip
from polarkit.data.layouts import (
    Location,
    files_to_score,
    locate,
    split_named_in,
    subtask_folders,
)
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, concatenate
from polarkit.data.table_stream import file_tables
from polarkit.data.tables import Table, listing
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions
from polarkit.settings.values import Source
from polarkit.tasks import Task

log = logging.getLogger(__name__)


def label_names(task: Task | None) -> tuple[str, ...]:
    """The columns that hold a task's gold in a labelled file."""
    return task.rules.label_columns(task) if task else ()


def read_tables(
    source: Source, options: ReadOptions, labels: Sequence[str] = (), others: Iterable[str] = ()
) -> Iterator[Table]:
    """`file_tables`, for a file or one split's folder."""
    path = _layers(locate(source, options), None)[0]
    return file_tables(files_to_score(path, options), path, options, labels, others)


def stored_files(source: str, options: ReadOptions) -> list[Path]:
    """The files that `read_tables` reads."""
    files = files_to_score(_layers(locate(source, options), None)[0], options)
    return [file for file in files if isinstance(file, Path)]


class Reader:
    """Turns the tables of one split into posts, and remembers their ids from one table to the next."""

    def __init__(
        self,
        task: Task | None,
        options: ReadOptions,
        *,
        need_text: bool = True,
        unique_ids: bool = True,
        checked: Task | None = None,
        said: set[str] | None = None,
        ids_within: str | None = None,
    ) -> None:
        """A cell that is no label is refused in the columns of `checked`. In others it is unknown, with a note.

        Rows that the column `ids_within` puts in different splits may share an id, as those of different files may.
        """
        self.task, self.options, self.checked = task, options, checked
        self.need_text, self.unique_ids, self.ids_within = need_text, unique_ids, ids_within
        self.said = set() if said is None else said
        self.files: set[str] = set()
        self.seen_texts, self.seen_ids = Occurrences(), Occurrences()

    def say(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self.said:
            self.said.add(topic or message)
            log.warning("note: %s", message)

    def convert(self, table: Table) -> Posts:
        self.files.add(table.file)
        try:
            roles = find_roles(table, self.options, label_names(self.task), self.need_text, self.say)
        except UserError as fault:
            if len(self.files) == 1:
                raise
            raise UserError(f"{fault} If it holds no posts, give the file that does, and not the folder.") from None
        texts = [""] * len(table)
        if roles.text:
            texts = checked_texts(table.texts(roles.text), lambda row: table.place(row, roles.text))
            if roles.text not in table.header and None in table.objects(roles.text):
                self.say(f"some rows of {table.file} have no {roles.text}, so their texts are empty.")
        langs = self._languages(table, roles.language) if roles.language else [table.language] * len(table)
        groups = np.array([cell.strip() for cell in table.cells(roles.group)], object) if roles.group else None
        ids = self._ids(table, roles.id, texts if roles.text else None)
        gold, soft, voters = self._labels(table)
        return Posts(
            _array(ids), _array(langs), _array(texts), gold, soft, groups, voters=voters, picked=picked_rows(table)
        )

    def kept_columns(self, table: Table, names: Sequence[str]) -> dict[str, pa.Array]:
        """For the output. A text that came in pieces is shown as it was scored."""
        text = find_roles(table, self.options, label_names(self.task), self.need_text, self.say).text
        columns = {name: table.require(name, "Check --keep_columns.") for name in names}
        return {
            name: pa.array(table.texts(column), pa.string()) if column == text else table.typed(column)
            for name, column in columns.items()
        }

    def whole(self, tables: Iterable[Table]) -> list[Posts]:
        """Each file's posts, with their context where the file has references."""
        files = []
        for _, group in groupby(tables, lambda table: table.file):
            pieces = list(group)
            posts = concatenate([self.convert(table) for table in pieces])
            if self.checked and self.need_text:
                refuse_unmerged(pieces, posts.texts, self.options)
            if self.need_text and has_references(pieces[0]):
                posts = with_context(posts, pieces)
            files.append(posts)
        return files

    def _languages(self, table: Table, column: str) -> list[str]:
        cells = table.class_named(column, table.cells(column))
        codes = {cell: normalise(cell) for cell in dict.fromkeys(cells)}
        for cell in codes:
            if code_of(cell) is None and f"language {cell}" not in self.said:
                self.said.add(f"language {cell}")
                refuse_slip(cell, place := table.place(cells.index(cell), column))
                self.say(f"{place}: {cell[:40]!r} is no known language. Such names count as their own.", "languages")
        codes = {cell: table.language if code == UNKNOWN_LANGUAGE else code for cell, code in codes.items()}
        return [codes[cell] for cell in cells]

    def _ids(self, table: Table, column: str | None, texts: list[str] | None) -> list[str]:
        ids = given_ids(table, column) if column else [""] * len(table)
        if blank := [row for row, given in enumerate(ids) if not given]:
            if texts is None:
                table.require("id", "Add it, or name it with --id_column.")
                raise UserError(f"{table.place(blank[0], column)}: the id is blank. Fill it in.")
            for row, made in zip(blank, hash_ids([texts[row] for row in blank], self.seen_texts), strict=True):
                ids[row] = made
        keys = ids
        if self.ids_within and (within := table.find(self.ids_within)):
            splits = {cell: split_named_in(cell) for cell in set(table.cells(within))}
            keys = [f"{splits[cell]} {own}" for cell, own in zip(table.cells(within), ids, strict=True)]
        if column and len(repeats := np.flatnonzero(self.seen_ids.earlier(digests(keys)))):
            fault = f"{table.place(int(repeats[0]), column)}: duplicate id {ids[repeats[0]][:60]!r}."
            if self.unique_ids:
                raise UserError(f"{fault} {self._advice_on_duplicates(table)}")
            self.say(f"{fault} Every row is kept, but such ids can't be joined on.", "duplicate ids")
        return ids

    def _advice_on_duplicates(self, table: Table) -> str:
        advice = annotator_advice(table)
        if advice is None and len(self.files) > 1:
            advice = f"If each file holds one annotator's labels, pass --annotator_column {BY_FILE}."
        if advice is None or self.options.annotator_column:
            return "Give each row its own id, or pass --id_column none to have ids made."
        return f"{advice} If these are different posts, give each its own id."

    def _labels(self, table: Table) -> Labels:
        if self.task is None:
            return Labels(np.empty((len(table), 0), np.float32))
        parts = [self._subtask_labels(table, subtask) for subtask in self.task.subtasks]
        if len(parts) == 1:
            return parts[0]
        soft = [own.gold if own.soft is None else own.soft for own in parts]
        voters = [np.zeros_like(own.gold) if own.voters is None else own.voters for own in parts]
        return Labels(
            np.hstack([own.gold for own in parts]),
            np.hstack(soft) if any(own.soft is not None for own in parts) else None,
            np.hstack(voters) if any(own.voters is not None for own in parts) else None,
        )

    def _subtask_labels(self, table: Table, task: Task) -> Labels:
        def overlook(message: str) -> None:
            self.say(f"{message.split('. ')[0]}. Such cells count as unknown.", "unreadable labels")

        complain: Complaint = refuse if self.checked and task in self.checked.subtasks else overlook
        if task.column and has_label(table, task.column):
            return read_named(table, task, complain, self.options)
        if derived := task.rules.derive_labels(task, table, complain):
            return Labels(*derived)
        if task.label_type == "exclusive":
            return read_class_columns(table, task, complain, self.options)
        hard = task.rules.hard_labels_only and self.need_text
        return read_columns(table, task.labels, complain, self.options, hard=hard)


def _array(strings: Sequence[str]) -> np.ndarray:
    return np.fromiter(strings, object, len(strings))


def checked_texts(texts: Sequence[str], place: Callable[[int], str]) -> list[str]:
    if max(map(len, texts), default=0) > MAX_TEXT_LENGTH:
        row = next(row for row, text in enumerate(texts) if len(text) > MAX_TEXT_LENGTH)
        raise UserError(f"{place(row)}: the text is over the limit of {MAX_TEXT_LENGTH:,} characters. Shorten it.")
    # A file that has been through Windows gives the same texts, and so the same hash ids.
    return [text.replace("\r\n", "\n") if "\r" in text else text for text in texts]


def in_languages(posts: Posts, options: ReadOptions) -> np.ndarray | slice:
    if not options.languages:
        return slice(None)
    wanted = {normalise(code) for code in options.languages}
    return np.flatnonzero([lang in wanted for lang in posts.langs])


def no_rows(source: object, options: ReadOptions) -> UserError:
    if options.languages:
        return UserError(
            f"{source} has no rows in {listing(options.languages)}. Check --languages, and name the column that holds "
            "the language with --language_column, or the language of all rows with --language."
        )
    return UserError(f"{source} has no rows. It needs a header row, then a row for each post.")


def merge_subtasks(layers: Sequence[Posts], source: object) -> Posts:
    """Join the competition's subtask folders on id. Each brings its own labels."""
    if len(layers) == 1:
        return layers[0]
    rows = concatenate(layers)
    first: dict[str, int] = {}
    owner = np.array([first.setdefault(name, row) for row, name in enumerate(rows.ids)])
    if len(clashes := np.flatnonzero(rows.texts != rows.texts[owner])):
        raise UserError(
            f"{source}: the id {rows.ids[clashes[0]]!r} has different texts in different subtasks. "
            "Use files from one release, or give the path of one subtask's folder."
        )
    np.fmax.at(rows.gold, owner, rows.gold.copy())
    return rows.take(np.unique(owner))


def _layers(path: Location, task: Task | None) -> list[Location]:
    folders = subtask_folders(path)
    subtasks = task.subtasks if task and task.rules.has_subtask_folders else ()
    wanted = [folders[subtask.number] for subtask in subtasks if subtask.number in folders]
    return wanted or list(folders.values())[:1] or [path]


def read_posts(source: Source, task: Task | None, options: ReadOptions, *, need_text: bool = True) -> Posts:
    """A file or one split's folder. Gold is NaN where its columns are absent.

    With `need_text=False`, ids can stand in for texts, as in a file of gold labels or a prediction table.
    """
    layers, said = [], set[str]()
    for path in _layers(locate(source, options), task):
        reader = Reader(task, options, need_text=need_text, checked=task, said=said)
        if files := reader.whole(file_tables(files_to_score(path, options), path, options, label_names(task))):
            layers.append(concatenate(files))
    if layers:
        posts = merge_subtasks(layers, source)
        # A prediction table names no languages, so there the gold file decides which rows count.
        if need_text or (posts.langs != UNKNOWN_LANGUAGE).any():
            posts = posts.take(in_languages(posts, options))
        if len(posts):
            return posts
    raise no_rows(source, options)


def stream_posts(
    source: str,
    task: Task,
    options: ReadOptions,
    keep: Sequence[str] = (),
    *,
    context: bool = False,
    rows_per_chunk: int = ROWS_PER_CHUNK,
    unique_ids: bool = False,
) -> Iterator[tuple[Posts, pa.Table | None]]:
    """Every row in order, a chunk at a time, with the columns to keep. A submission needs `unique_ids`.

    Gold is a bonus here, so a cell that is no label doesn't stop the prediction.
    """
    path, *others = _layers(locate(source, options), task)
    if others:
        if keep:
            raise UserError(f"--keep_columns needs one set of files. Give one subtask's folder, such as {path}.")
        yield read_posts(source, task, options), None
        return
    reader = Reader(task, options, unique_ids=unique_ids)
    tables = file_tables(files_to_score(path, options), path, options, label_names(task), keep, rows_per_chunk)
    count = 0
    for table, posts in _converted(reader, tables, context):
        kept = reader.kept_columns(table, keep) if keep else {}
        rows = in_languages(posts, options)
        if len(posts := posts.take(rows)):
            count += len(posts)
            yield posts, pa.table(kept).take(np.arange(len(table))[rows]) if kept else None
    if not count:
        raise no_rows(source, options)


def _converted(reader: Reader, tables: Iterator[Table], context: bool) -> Iterator[tuple[Table, Posts]]:
    for file, group in groupby(tables, lambda table: table.file):
        rest = iter(group)
        first = next(rest)
        pieces = chain([first], rest)
        if context and has_references(first):
            # A reference may point anywhere in its file, so the file is held in memory.
            held = list(pieces)
            posts, start = reader.whole(held)[0], 0
            for table in held:
                yield table, posts.take(slice(start, start + len(table)))
                start += len(table)
        else:
            if context:
                reader.say(f"{file} lacks the columns {listing(REFERENCES)}, so it has no context.", "context")
            yield from ((table, reader.convert(table)) for table in pieces)
