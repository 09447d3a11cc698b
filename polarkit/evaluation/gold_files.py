"""The files behind --gold. They are read once, though the task, the labels and the groups all come from them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polarkit.data.headers import find_roles
from polarkit.data.ids import given_ids
from polarkit.data.languages import refuse_slip
from polarkit.data.layouts import locate, subtask_folders
from polarkit.data.posts import Posts, concatenate
from polarkit.data.sources import Reader, no_rows, read_posts, read_tables
from polarkit.data.tables import Table
from polarkit.evaluation.joining import rows_in
from polarkit.settings.config import ReadOptions
from polarkit.tasks import Task


class GoldFiles:
    """A file or one split's folder, in all its languages, so that no prediction is taken for a stray."""

    def __init__(self, source: str, options: ReadOptions, labels: Sequence[str], others: Sequence[str] = ()) -> None:
        for name in options.languages or ():
            refuse_slip(name, "--languages")
        self.source, self.options, self.labels = source, replace(options, languages=None), labels
        self.folders = subtask_folders(locate(source, options))
        # With a folder for each subtask, these are the first one's.
        self.tables = list(read_tables(source, self.options, labels, others))
        if not self.tables:
            raise no_rows(source, self.options)

    def posts(self, task: Task, options: ReadOptions) -> Posts:
        """`options` may know more about the label cells than was known when the files were read."""
        options = replace(options, languages=None)
        if self.folders:
            return read_posts(self.source, task, options, need_text=False)
        return concatenate(Reader(task, options, need_text=False, checked=task).whole(self.tables))

    def placed(self, ids: np.ndarray) -> list[tuple[Table, np.ndarray]]:
        """Each table, with the place of each of its rows among the gold's `ids`."""
        lengths = [len(table) for table in self.tables]
        if not self.folders and sum(lengths) == len(ids):
            # The rows are the posts, whose ids may have been made from their texts.
            return list(zip(self.tables, np.split(np.arange(len(ids)), np.cumsum(lengths)[:-1]), strict=True))
        tables, inside = list(self.tables), replace(self.options, dataset_config_name=None)
        for folder in list(self.folders.values())[1:]:
            tables += read_tables(str(folder), inside, self.labels)
        return list(zip(tables, rows_in(ids, [self._ids(table) for table in tables]), strict=True))

    def _ids(self, table: Table) -> list[str]:
        column = find_roles(table, self.options, self.labels, need_text=False, say=lambda _: None).id
        return given_ids(table, column or table.require("id", "With --by, the subtasks' folders are joined by id."))
