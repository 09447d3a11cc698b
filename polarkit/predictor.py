"""Scoring new text with a run or an ensemble, from a folder or the Hub."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError

from polarkit.data.formats import ROWS_PER_CHUNK
from polarkit.data.frames import as_table
from polarkit.data.in_memory import posts_from_table, posts_from_texts, with_languages
from polarkit.data.languages import code_of, normalise, refuse_slip
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts
from polarkit.data.tables import Table, listing
from polarkit.ensembling.calibration import calibrate
from polarkit.ensembling.ensembles import Ensemble
from polarkit.ensembling.fit_data import Languages
from polarkit.errors import UserError
from polarkit.models.language_id import Identifier
from polarkit.models.loading import Encoded, Loader, Scorer
from polarkit.models.memo import Lookup, Memo
from polarkit.models.neural.scoring import counting_work
from polarkit.models.runs import Run
from polarkit.registry import MODEL_KINDS
from polarkit.reports.coverage import Coverage
from polarkit.reports.progress import Progress, faster_ways
from polarkit.settings.config import ReadOptions
from polarkit.storage import hub
from polarkit.storage.records import ENSEMBLE_RECORD, RUN_RECORD, check_model_files, damaged
from polarkit.tasks import Task

log = logging.getLogger(__name__)

PRECISIONS = ("fp32", "bf16", "int8")
# For the results of recent inputs. With five labels, that is half a million of them.
MEMO_BYTES = 32 << 20


class Scored(NamedTuple):
    """What became of each row of a chunk."""

    prob: np.ndarray
    # What the decisions are made on: the values before the last calibration.
    score: np.ndarray
    # The language that it was scored as: the stated one, or else the identified one.
    langs: np.ndarray
    # Under 1 where it looks unlike all the training languages. Rows that state one of those are not looked at.
    likeness: np.ndarray
    truncated: np.ndarray


class Prepared(NamedTuple):
    """A chunk's new inputs, ready for the models and with their languages filled in."""

    lookup: Lookup
    posts: Posts
    likeness: np.ndarray
    encoded: Encoded


def task_of(ref: str) -> Task:
    """Without loading or downloading any weights."""
    folder = hub.model_source(ref, weights=False).folder
    return (Ensemble if (folder / ENSEMBLE_RECORD).exists() else Run).read(folder).task


class Predictor:
    """A run or an ensemble, loaded. It works alone, whatever other processes there are."""

    def __init__(
        self, ref: str | Path, precision: str | None = None, budget: int | None = None, windows: bool = False
    ) -> None:
        if precision not in (None, *PRECISIONS):
            raise UserError(f"The precision {precision!r} is none of {listing(PRECISIONS)}. Give one, or leave it out.")
        self.ref = os.path.expanduser(ref)
        self.loader = Loader(precision, budget, windows)
        # By folder.
        self.runs: dict[Path, Run] = {}
        source = hub.model_source(self.ref)
        self.task, self._scorer, self.ensemble = self._load(source)
        self.calibration = self.ensemble.fitted.reported if self.ensemble else self.runs[source.folder].calibration
        self.identifier = Identifier.load(self.runs)
        self.languages = {lang for run in self.runs.values() for lang in run.languages}
        self.uses_context = any(run.preparation == "context" for run in self.runs.values())

    def predict(
        self, texts: Any, languages: str | Iterable[str | None] | None = None, *, scores: bool = False
    ) -> list[dict[str, Any]]:
        """For each text, `prob_<label>` and a 0/1 `<label>` for each label, as in predict.py's table.

        `texts` is a string, a list of strings, or a table such as a DataFrame, whose text and language columns are
        read. `languages` is one for all texts or one for each. Where there is none, it is identified. `scores` adds
        `score_<label>`, the value before calibration.
        """
        if (table := as_table(texts)) is None:
            posts = posts_from_texts(texts)
        else:
            posts = posts_from_table(table, self.with_trained_columns(ReadOptions(), table), self.uses_context)
        if isinstance(languages, str):
            self.check_languages([languages], "languages")
        posts = with_languages(posts, languages, "languages")

        rows, coverage = [], Coverage(self)
        for stated, scored in self._in_chunks(posts, functools.partial(faster_ways, self, "TEXTS")):
            coverage.add(stated, scored)
            columns = self.columns(scored, scores)
            values = zip(*(column.tolist() for column in columns.values()), strict=True)
            rows += [dict(zip(columns, row, strict=True)) for row in values]
        for note in coverage.warnings():
            log.warning("note: %s", note)
        return rows

    def check_languages(self, names: Sequence[str], place: str) -> None:
        """A name that was typed for a whole input must be a language, or one that this model was trained on."""
        for name in names:
            if code_of(name) is None and normalise(name) not in self.languages:
                refuse_slip(name, place)
                raise UserError(f"{place}: {name[:40]!r} is no language. Give a code or a name, such as en or English.")

    def with_trained_columns(self, options: ReadOptions, table: Table) -> ReadOptions:
        """Where the user names no column, take the one that training named, if the table has it."""
        for role, name in self.trained_columns():
            if getattr(options, role) is None and table.find(name):
                options = replace(options, **{role: name})
        return options

    def with_trained_label_options(self, options: ReadOptions) -> ReadOptions:
        """An input's label cells are taken to be written as those in training were, unless the user says otherwise."""
        for name in ("label_separator", "unknown_values", "votes_out_of"):
            trained: Any = next(filter(None, (run.flags.get(name) for run in self.runs.values())), None)
            if getattr(options, name) is None:
                options = replace(options, **{name: trained})
        return options

    def trained_columns(self) -> list[tuple[str, Any]]:
        roles = ("text_column", "id_column", "language_column")
        return [(role, name) for run in self.runs.values() for role in roles if (name := run.flags.get(role))]

    def score(self, posts: Posts) -> Scored:
        return Scored(*map(np.concatenate, zip(*(scored for _, scored in self._in_chunks(posts)), strict=True)))

    def stream[Extra](
        self, chunks: Iterator[tuple[Posts, Extra]], read_ahead: bool, show: Callable[[float], None]
    ) -> Iterator[tuple[Extra, Scored]]:
        """Score each chunk, and each distinct input once. `show` is told how many rows are done.

        With `read_ahead`, another thread reads and tokenizes the next chunk meanwhile. Nothing can interrupt that
        thread, so it must not be given a source that may keep it waiting, such as a pipe.
        """
        # A row takes a key, a probability and a score for each label, a language, a likeness and a flag.
        memo, done = Memo(MEMO_BYTES // (8 * len(self.task.labels) + 25)), 0.0
        prepared = ((extra, self._prepare(posts, memo)) for posts, extra in chunks)

        def advance(rows_a_unit: float, work: int) -> None:
            nonlocal done
            done += rows_a_unit * work
            show(done)

        for extra, chunk in _one_ahead(prepared) if read_ahead else prepared:
            rows = len(chunk.lookup.places)
            end = done + rows
            with counting_work(functools.partial(advance, rows / max(self.loader.work(chunk.encoded), 1))):
                scored = self._score(chunk)
            show(done := end)
            yield extra, Scored(*memo.complete(chunk.lookup, scored))

    def decide(self, scored: Scored) -> np.ndarray:
        """Ungated, as submissions and official scores take them."""
        return self.ensemble.decide(scored.score, scored.langs) if self.ensemble else self.task.decide(scored.score)

    def columns(self, scored: Scored, with_scores: bool = False) -> dict[str, np.ndarray]:
        """A prediction table's columns. Its decisions are gated, so that no row contradicts itself."""
        decisions = self.task.gate(self.decide(scored)).astype(np.int8)
        columns: dict[str, np.ndarray] = {}
        for number, label in enumerate(self.task.labels):
            columns |= {f"prob_{label}": scored.prob[:, number], label: decisions[:, number]}
            if with_scores:
                columns[f"score_{label}"] = scored.score[:, number]
        return columns

    def _in_chunks(
        self, posts: Posts, advise: Callable[[int | None], str] | None = None
    ) -> Iterator[tuple[np.ndarray, Scored]]:
        """Each chunk's stated languages and scores. No posts make one empty chunk."""
        chunks = (posts.take(slice(row, row + ROWS_PER_CHUNK)) for row in range(0, len(posts) or 1, ROWS_PER_CHUNK))
        with Progress(lambda: len(posts), advise) as progress:
            yield from self.stream(((own, own.langs) for own in chunks), len(posts) > ROWS_PER_CHUNK, progress.show)

    def _prepare(self, posts: Posts, memo: Memo) -> Prepared:
        parts = (posts.langs, posts.texts, posts.column("before"), posts.column("after"))
        # Python hashes a string's bytes in memory, which "ok" shares with one Chinese character. Their lengths differ.
        inputs = zip(*parts, *(map(len, part) for part in parts), strict=True)
        lookup = memo.look_up(np.fromiter(map(hash, inputs), np.int64, len(posts)))
        posts = posts.take(lookup.new_rows)
        trained = self.languages - {UNKNOWN_LANGUAGE}
        looked_at = np.flatnonzero([lang not in trained for lang in posts.langs])
        langs, likeness = posts.langs.copy(), np.ones(len(posts))
        identified, likeness[looked_at] = self.identifier.identify(posts.texts[looked_at])
        stated: np.ndarray = langs[looked_at]
        langs[looked_at] = np.where(stated == UNKNOWN_LANGUAGE, identified, stated)
        encoded = {key: encoder.encode(posts) for key, encoder in self.loader.encoders.items()}
        return Prepared(lookup, replace(posts, langs=langs), likeness, encoded)

    def _score(self, chunk: Prepared) -> Scored:
        _, posts, likeness, encoded = chunk
        score = self._scorer(posts, encoded) if len(posts) else np.empty((0, len(self.task.labels)))
        score = score.astype(np.float32)
        prob = calibrate(self.task, self.calibration, score, Languages.of(posts.langs))
        truncated = np.any([np.zeros(len(posts), bool), *(tokens.truncated for tokens in encoded.values())], axis=0)
        return Scored(prob.astype(np.float32), score, posts.langs, likeness, truncated)

    def _load(self, source: hub.Source) -> tuple[Task, Scorer, Ensemble | None]:
        if (source.folder / ENSEMBLE_RECORD).exists():
            check_model_files(source.folder / ENSEMBLE_RECORD)
            ensemble = Ensemble.read(source.folder)
            members = [self._load(member) for member in ensemble.member_folders(source)]

            def combined(posts: Posts, encoded: Encoded) -> np.ndarray:
                return ensemble.combine(
                    [(task.labels, score(posts, encoded)) for task, score, _ in members], posts.langs
                )

            return ensemble.task, combined, ensemble
        run = self.runs[source.folder] = Run.read(source.folder)
        check_model_files(source.folder / RUN_RECORD)
        try:
            return run.task, MODEL_KINDS[run.kind].load(run, source.folder, self.loader), None
        except (SafetensorError, ValueError, KeyError, TypeError, FileNotFoundError) as error:
            raise damaged(source.folder / RUN_RECORD, repr(error)[:200]) from None


def _one_ahead[Extra](items: Iterator[Extra]) -> Iterator[Extra]:
    """While the caller works on an item, a thread makes the next."""
    with ThreadPoolExecutor(1) as reader:
        ready = next(items, None)
        while ready is not None:
            following = reader.submit(lambda: next(items, None))
            yield ready
            ready = following.result()
