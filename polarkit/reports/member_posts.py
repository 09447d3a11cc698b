"""The posts behind an ensemble's rows. Its members hold no text, so they are found again in --data."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from polarkit.data.corrections import with_stated_format
from polarkit.data.layouts import locate, split_files, split_named_in, subtask_folders
from polarkit.data.posts import Posts, concatenate, given_labels
from polarkit.data.probabilities import SPLITS, Probabilities
from polarkit.data.sources import Reader, in_languages, label_names, merge_subtasks
from polarkit.data.table_stream import file_tables
from polarkit.ensembling.members import Member
from polarkit.errors import UserError
from polarkit.evaluation.metrics import score_split
from polarkit.reports.ranking import places
from polarkit.settings.config import ReadOptions
from polarkit.settings.values import Source
from polarkit.storage.records import read_record, record_path
from polarkit.tasks import Task

log = logging.getLogger(__name__)


def group_column_of(members: Sequence[Member]) -> str | None:
    """The --group_column that a member was trained with."""
    records = filter(None, (record_path(member.source.folder) for member in members if member.source))
    return next(filter(None, (read_record(record)["flags"].get("group_column") for record in records)), None)


def member_posts(
    data: Source, options: ReadOptions, task: Task, scored: Mapping[str, Probabilities]
) -> dict[str, Posts]:
    """By split, the scored rows with the members' labels. The rest of the data's training rows count as train."""
    pools = posts_by_split(data, options, task)
    needed = "test" if "test" in scored and score_split(task, scored["test"]) else "validation"
    found, labels_agree = {}, True
    for name in sorted(scored, key=lambda name: name != needed):
        split, wanted = scored[name], set(scored[name].ids)
        # A split may have been cut from the training file, and an id may occur in more than one split.
        homes = [own for own in (name, "train", None, *(pools if name == needed else ())) if own in pools]
        if holding := [own for own in homes if wanted.issubset(pools[own].ids)]:
            pool = pools[holding[0]]
            rows = places(split.ids, pool)
            labels_agree &= _has_labels_of(pool.take(rows), split)
            found[name] = replace(pool.take(rows), langs=split.langs, gold=split.gold, soft=split.soft, voters=None)
            pools[holding[0]] = pool.take(np.delete(np.arange(len(pool)), rows))
        elif name == needed:
            raise UserError(
                f"{data} does not hold all the members' {name} ids, which look like {split.ids[0]!r}. "
                "Pass the --data and column flags that the members were trained with."
            )
        else:
            log.warning("note: %s lacks some of the members' %s ids, so the errors leave that split out.", data, name)

    rest = pools.get("train", pools.get(None))
    # Otherwise the rest could hold a split that was not found, and it would be trained on.
    if rest and found.keys() == scored.keys():
        if labels_agree:
            rest = rest.take(in_languages(rest, options))
            rest = rest.take(np.array([bool(text.strip()) for text in rest.texts], bool))
            found["train"] = concatenate([found["train"], rest]) if "train" in found else rest
        else:
            log.warning(
                "note: the labels in %s are not the members', so the table of errors has only the rows that they "
                "scored. Pass the --data and label flags that the members were trained with.",
                data,
            )
    return {name: found[name] for name in SPLITS if name in found}


def _has_labels_of(posts: Posts, split: Probabilities) -> bool:
    theirs, ours = given_labels(split.gold, split.soft), given_labels(posts.gold, posts.soft)
    return bool((np.isclose(ours, theirs, atol=1e-4) | np.isnan(theirs)).all())


def posts_by_split(data: Source, options: ReadOptions, task: Task) -> dict[str | None, Posts]:
    """The data's posts by the split that their file or their `split` cell names, and under None if neither does."""
    path, names = locate(data, options), label_names(task)
    layers: dict[str | None, list[Posts]] = {}
    said: set[str] = set()
    for folder in subtask_folders(path).values() or [path]:
        splits = split_files(folder, options.dataset_config_name)
        for split, files in splits.items():
            # Beside the files of splits, train.py reads no others.
            if (split or len(splits) == 1) and (tables := list(file_tables(files, folder, options, names))):
                group = options.group_column if tables[0].find(options.group_column or "") else None
                reading = replace(with_stated_format(options, tables[0], names), group_column=group)
                reader = Reader(task, reading, said=said, ids_within=None if split else "split")
                posts = concatenate(reader.whole(tables))
                cells = [cell for table in tables for cell in table.cells(table.find("split") or "split")]
                named = {cell: split or split_named_in(cell) for cell in set(cells)}
                stated = np.array([named[cell] for cell in cells], object)
                for name in set(named.values()):
                    # One split's own file holds nothing out, as in train.py.
                    home = name if len(set(named.values())) > 1 else split
                    layers.setdefault(home, []).append(posts.take(stated == name))
    return {name: merge_subtasks(own, data) for name, own in layers.items()}
