"""Filled-in samples: each row's answers, the post that it stands for, and its weight."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from polarkit.data.annotators import has_label
from polarkit.data.headers import find_roles, picked_rows
from polarkit.data.ids import digests
from polarkit.data.labels import ROUNDING, read_columns, read_named, refuse
from polarkit.data.numbers import numbers_in
from polarkit.data.sources import Reader, read_tables
from polarkit.data.tables import Table, canonical, listing
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions
from polarkit.settings.values import Source
from polarkit.study.matching import find_posts
from polarkit.study.rounds import Part, weigh
from polarkit.study.scored import ScoredTable, plain_strings
from polarkit.study.sheet import CHANCE
from polarkit.tasks import custom_task

# Blanks that follow another label's answers by this many standard errors were not left by chance.
SUSPECT_BLANKS = 4.0
# Nor does a run of yeses among blanks come by chance, if it is less likely than this.
SUSPECT_RUN = 1e-4


@dataclass(frozen=True)
class Answers:
    """The posts that were drawn, each once, over all rounds."""

    # Their places in the scored table.
    rows: np.ndarray
    # Shaped (rows, labels), from 0 to 1, and NaN where nobody answered.
    values: np.ndarray
    # How many posts each stands for, up to a common factor.
    weights: np.ndarray
    rounds: int
    # Whether any round states its chances, and so is not a plain random sample.
    has_chances: bool
    # Whether the chances show that drawn rows are missing, or were drawn from other posts than these.
    is_partial: bool = False
    notes: tuple[str, ...] = ()


def no_answers(scored: ScoredTable) -> Answers:
    return Answers(np.empty(0, int), np.empty((0, len(scored.labels))), np.empty(0), 0, False)


def read_answers(sources: Sequence[Source], scored: ScoredTable, options: ReadOptions) -> Answers:
    files: dict[tuple[int, str], list[Table]] = {}
    for number, source in enumerate(sources):
        tables = list(read_tables(source, options, scored.labels, [CHANCE]))
        if not tables:
            raise UserError(f"{source} has no rows. Give --labelled the sample that was filled in.")
        for table in tables:
            files.setdefault((number, table.file), []).append(table)
    tables = [table for pieces in files.values() for table in pieces]
    chances = [np.concatenate([_chances(table) for table in pieces]) for pieces in files.values()]
    values = np.concatenate([_file_values(pieces, scored, options) for pieces in files.values()])
    ids, texts = map(pa.concat_arrays, zip(*(_ids_and_texts(table, options) for table in tables), strict=True))
    rows = find_posts(scored, tables, ids, texts)

    hashes = np.split(digests(scored.posts(rows)["id"].to_pylist()), np.cumsum(list(map(len, chances)))[:-1])
    weighted = weigh([Part(*own) for own in zip(chances, hashes, strict=True)], len(scored))
    distinct, post = np.unique(rows, return_inverse=True)
    merged = _merged(values, post)
    has_chances = not all(np.isnan(chance).all() for chance in chances)
    notes = tuple(_notes(tables, scored, options, disputed=post[(np.abs(values - merged[post]) > 1e-6).any(axis=1)]))
    weights = np.bincount(post, weighted.weights)
    return Answers(distinct, merged, weights, weighted.rounds, has_chances, weighted.is_partial, notes)


def _notes(tables: Sequence[Table], scored: ScoredTable, options: ReadOptions, disputed: np.ndarray) -> Iterator[str]:
    if any(table.find(f"prob_{label}") for table in tables for label in scored.labels):
        yield "The sample has the model's columns too. If its labels are the model's own, these intervals are wrong."
    if options.blank_is_zero and not scored.is_exclusive:
        yield "Every blank answer counts as no, so a post or a label that the labeller never reached lowers a share."
    if len(disputed):
        yield f"Posts that were labelled more than once, differently, count with their mean: {len(set(disputed)):,}."


def _ids_and_texts(table: Table, options: ReadOptions) -> tuple[pa.Array, pa.Array]:
    roles = find_roles(table, options, (), False, Reader(None, options).say)
    if not (roles.id or roles.text):
        table.require("id", "Answers are joined to the scored posts by id. Add it, or name it with --id_column.")
    return plain_strings(table, roles.id), plain_strings(table, roles.text)


def _chances(table: Table) -> np.ndarray:
    """NaN where there is no such column, as in a plain random sample."""
    if (picked := picked_rows(table)) is not None and picked.any():
        raise UserError(
            f"{table.place(int(picked.argmax()))} was picked --for training, because the model was unsure of it. "
            "Such posts are no random sample, so they would give wrong shares. Draw a sample --for shares."
        )
    if not (column := table.find(CHANCE)):
        return np.full(len(table), np.nan)
    chance = numbers_in(table, column)
    if wrong := np.flatnonzero(~((chance > 0) & (chance <= 1))).tolist():
        raise UserError(
            f"{table.place(wrong[0], column)}: {table.cells(column)[wrong[0]][:40]!r} is not a chance above 0 and up "
            "to 1. Restore it from the sample as it was drawn. Rows that were not drawn at random must be left out, "
            "and a plain random sample needs a file of its own, without this column."
        )
    return chance


def _file_values(tables: Sequence[Table], scored: ScoredTable, options: ReadOptions) -> np.ndarray:
    file, labels = tables[0].file, scored.labels
    present = np.array([has_label(tables[-1], label) for label in labels])
    if not any(any(table.cells(column)) for table in tables for column in filter(None, map(table.find, labels))):
        if (classes := _from_class_column(tables, scored, options)) is not None:
            return classes
        if not present.any():
            raise UserError(
                f"{file} has no column for any of the model's labels: {listing(labels)}. "
                f"Its columns are: {listing(tables[0].header)}. Name each column of answers for its label."
            )
    if scored.is_exclusive:
        options = replace(options, blank_is_zero=False)
    parts = [read_columns(table, labels, refuse, options) for table in tables]
    values = np.concatenate([own.gold if own.soft is None else own.soft for own in parts]).astype(np.float64)
    values[:, ~present] = np.nan
    # A class that was never marked may just be rare. If some posts have noes alone, it was not asked about.
    untouched, only_noes = np.isnan(values).all(axis=0), np.fmax.reduce(values, axis=1) == 0
    if scored.is_exclusive and present.all() and not (untouched.any() and only_noes.any()):
        return _one_class_each(values, tables, labels)
    _refuse_blanks_that_mean_no(values, file, labels)
    return values


def _from_class_column(tables: Sequence[Table], scored: ScoredTable, options: ReadOptions) -> np.ndarray | None:
    """A labeller may name each post's class in one column, as in a file for training."""
    first, classes = tables[0], set(map(canonical, scored.labels))
    others = {"id", CHANCE, *map(canonical, scored.grouping.names)}
    for column in first.header if scored.is_exclusive else ():
        named = set(map(canonical, first.cells(column))) - {""}
        if named and named <= classes and canonical(column) not in others:
            task = custom_task(scored.labels, exclusive=True, column=column)
            return np.concatenate([read_named(table, task, refuse, options).gold for table in tables])
    return None


def _one_class_each(values: np.ndarray, tables: Sequence[Table], labels: Sequence[str]) -> np.ndarray:
    """A 1 in one class's column is a whole answer."""
    answered, totals = ~np.isnan(values).all(axis=1), np.nansum(values, axis=1)
    if len(wrong := np.flatnonzero(answered & (np.abs(totals - 1) > ROUNDING))):
        place = [(table, row) for table in tables for row in range(len(table))][wrong[0]]
        raise UserError(f"{Table.place(*place)}: put a 1 in exactly one of {listing(labels)}, or leave all blank.")
    return np.where(answered[:, None], np.nan_to_num(values), np.nan)


def _refuse_blanks_that_mean_no(values: np.ndarray, file: str, labels: Sequence[str]) -> None:
    """A blank is a skipped answer. Skipping only the noes would overstate a share, often many times over."""
    remedy = "If a blank means no, pass --blank_is_zero. Otherwise fill in the blanks."
    blank = np.isnan(values)
    for column in np.flatnonzero(blank.any(axis=0) & ~blank.all(axis=0)).tolist():
        name = labels[column]
        if np.nanmin(values[:, column]) == 1:
            raise UserError(f"{file}, column {name!r} has only yeses and blanks. {remedy}")
        if _ends_in_yeses(values[:, column]):
            raise UserError(f"{file}, column {name!r} has only yeses and blanks after its first rows. {remedy}")
        for other, answers, known in zip(labels, values.T, ~blank.T, strict=True):
            if _go_together(blank[known, column], answers[known]):
                raise UserError(f"{file}: whether {name!r} is blank depends on the answer for {other!r}. {remedy}")


def _ends_in_yeses(answers: np.ndarray) -> bool:
    """As when a labeller tires of typing 0. Sorting by the answers also ends in yeses, but with no blank among them."""
    before, after = np.split(answers, [np.flatnonzero(answers < 1)[-1] + 1])
    yeses = np.flatnonzero(after == 1)
    rate = (np.nansum(before) + 1) / (np.isfinite(before).sum() + 2)
    return bool(len(yeses) and np.ptp(yeses) >= 1.5 * len(yeses) and max(rate, 0.5) ** len(yeses) < SUSPECT_RUN)


def _go_together(blank: np.ndarray, answers: np.ndarray) -> bool:
    if blank.all() or not blank.any() or not np.ptp(answers):
        return False
    # With only a few blanks or yeses, a coincidence would look like many standard errors.
    overlap = abs((blank - blank.mean()) @ answers)
    return overlap > SUSPECT_BLANKS * max(blank.std() * answers.std() * len(answers) ** 0.5, 1)


def _merged(values: np.ndarray, post: np.ndarray) -> np.ndarray:
    """A post that was drawn twice needs only one answer. Of several, it gets the mean."""
    counts = np.stack([np.bincount(post, known) for known in ~np.isnan(values.T)], axis=1)
    totals = np.stack([np.bincount(post, column) for column in np.nan_to_num(values.T)], axis=1)
    return totals / np.where(counts, counts, np.nan)
