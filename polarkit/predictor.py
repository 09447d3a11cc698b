"""Scoring new text with a run or an ensemble, from a folder or the Hub."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError

from polarkit import hub, processes
from polarkit.combining.ensembles import ENSEMBLE_RECORD, Ensemble
from polarkit.data.posts import Posts
from polarkit.data.preparation import prepare
from polarkit.data.sources import posts_from_texts
from polarkit.errors import UserError
from polarkit.models.kinds import CLASSIC, classic_module
from polarkit.models.scoring import score_tokens
from polarkit.models.tokens import Encoder, Tokens
from polarkit.runs import Run, check_model_files, damaged
from polarkit.tasks import Task

Extra = TypeVar("Extra")
# A chunk's tokens, for each distinct tokenizer and text preparation.
Encoded = dict[str, Tokens]
Scorer = Callable[[Posts, Encoded], np.ndarray]


def task_of(ref: str) -> Task:
    """Without loading or downloading any weights."""
    folder = hub.model_source(ref, weights=False).folder
    return (Ensemble if (folder / ENSEMBLE_RECORD).exists() else Run).read(folder).task


class Predictor:
    def __init__(self, ref: str | Path, precision: str | None = None, budget: int | None = None) -> None:
        self.precision, self.budget = precision, budget
        self.encoders: dict[str, Encoder] = {}
        self.runs: list[Run] = []
        if processes.process_count() > 1:
            processes.join()
        self.task, self._scorer, self.ensemble = self._load(hub.model_source(str(ref)))

    def predict(self, texts: Iterable[str], languages: str | Sequence[str] | None = None) -> list[dict[str, Any]]:
        """For each text, `prob_<label>` and a 0/1 `<label>` for each label, as in predict.py's table.

        Ensembles, probes and TF-IDF do better when told the languages: one code for all texts, or one for each.
        """
        posts = posts_from_texts(texts, self.task, languages)
        columns = self.columns(self.score(posts), posts.langs)
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def score(self, posts: Posts) -> np.ndarray:
        return self._score(posts, self._encode(posts))

    def stream(self, chunks: Iterator[tuple[Posts, Extra]]) -> Iterator[tuple[Posts, Extra, np.ndarray]]:
        """Add each chunk's probabilities. The next chunk is read and tokenized meanwhile."""

        def read_ahead() -> tuple[Posts, Extra, Encoded] | None:
            chunk = next(chunks, None)
            return chunk and (*chunk, self._encode(chunk[0]))

        with ThreadPoolExecutor(1) as reader:
            ready = read_ahead()
            while ready:
                following = reader.submit(read_ahead)
                posts, extra, encoded = ready
                yield posts, extra, self._score(posts, encoded)
                ready = following.result()

    def decide(self, prob: np.ndarray, langs: np.ndarray) -> np.ndarray:
        """Ungated, as submissions and official scores take them."""
        return self.ensemble.decide(prob, langs) if self.ensemble else self.task.decide(prob)

    def columns(self, prob: np.ndarray, langs: np.ndarray) -> dict[str, np.ndarray]:
        """A prediction table's columns. Its decisions are gated, so that no row contradicts itself."""
        decisions = self.task.gate(self.decide(prob, langs)).astype(np.int8)
        columns: dict[str, np.ndarray] = {}
        for number, label in enumerate(self.task.labels):
            columns |= {f"prob_{label}": prob[:, number], label: decisions[:, number]}
        return columns

    def _encode(self, posts: Posts) -> Encoded:
        own = posts.take(processes.own_rows(len(posts)))
        return {key: encoder.encode(own) for key, encoder in self.encoders.items()}

    def _score(self, posts: Posts, encoded: Encoded) -> np.ndarray:
        own = posts.take(processes.own_rows(len(posts)))
        prob = self._scorer(own, encoded) if len(own) else np.empty((0, len(self.task.labels)))
        return processes.gather_rows(prob.astype(np.float32))

    def _load(self, source: hub.Source) -> tuple[Task, Scorer, Ensemble | None]:
        if (source.folder / ENSEMBLE_RECORD).exists():
            ensemble = Ensemble.read(source.folder)
            members = [self._load(member) for member in ensemble.member_folders(source)]

            def combined(posts: Posts, encoded: Encoded) -> np.ndarray:
                return ensemble.combine(
                    [(task.labels, score(posts, encoded)) for task, score, _ in members], posts.langs
                )

            return ensemble.task, combined, ensemble
        run = Run.read(source.folder)
        self.runs.append(run)
        check_model_files(source.folder)
        load = self._load_classic if run.kind in CLASSIC else self._load_network
        try:
            if run.kind == "probe":
                return run.task, self._load_probe(run, source.folder), None
            folds = [load(run, folder) for folder in run.model_folders(source.folder)]
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise damaged(source.folder, repr(error)[:200]) from None
        return run.task, lambda *chunk: np.mean([score(*chunk) for score in folds], axis=0, dtype=np.float64), None

    def _load_classic(self, run: Run, folder: Path) -> Scorer:
        model = classic_module(run.kind).load(folder, run.task)
        return lambda posts, _: model.score(prepare(posts, run.preparation), posts.langs)

    def _load_probe(self, run: Run, folder: Path) -> Scorer:
        from polarkit.models import probe
        from polarkit.models.pooling import Pooler, load_body

        heads = [probe.load(fold, run.task) for fold in run.model_folders(folder)]
        backbone = folder / probe.BACKBONE_FOLDER
        key = self._add_encoder(run, backbone)
        # The heads were fitted on states that integers would blur.
        precision = None if self.precision == "int8" else self.precision
        precision = precision or ("fp32" if run.flags["precision"] == "fp32" else None)
        pooler = Pooler(load_body(backbone), self.encoders[key].pad_id, processes.join().device, precision, self.budget)

        def score(posts: Posts, encoded: Encoded) -> np.ndarray:
            features = pooler.features(encoded[key])
            return _finite(np.mean([head.score(features, posts.langs) for head in heads], axis=0), folder)

        return score

    def _add_encoder(self, run: Run, folder: Path) -> str:
        from polarkit.models.transformer import load_tokenizer

        vocabulary = b"".join(path.read_bytes() for path in sorted(folder.glob("*token*.json")))
        # A few tokenizers, such as BERTweet's, keep their vocabulary in files of their own naming.
        known = (folder / "tokenizer.json").exists()
        key = run.preparation + (hashlib.sha256(vocabulary).hexdigest() if known else str(folder))
        if key not in self.encoders:
            self.encoders[key] = Encoder(load_tokenizer(folder), run.preparation)
        return key

    def _load_network(self, run: Run, folder: Path) -> Scorer:
        from polarkit.models.devices import SCORING_REMEDY, memory_advice
        from polarkit.models.transformer import TorchBackend, load_model

        key = self._add_encoder(run, folder)
        pad_id = self.encoders[key].pad_id
        backend: Any
        # The LSTM is small, and has nothing to gain from fewer bits.
        precision = self.precision if run.kind == "transformer" else "fp32"
        if precision == "int8":
            from polarkit.models.int8 import Int8Backend

            backend = Int8Backend(folder, pad_id, self.budget)
        else:
            backend = TorchBackend.finished(load_model(folder), pad_id, processes.join().device, precision, self.budget)

        def score(posts: Posts, encoded: Encoded) -> np.ndarray:
            with memory_advice(SCORING_REMEDY):
                return _finite(score_tokens(backend, run.task, encoded[key]), folder)

        return score


def _finite(prob: np.ndarray, folder: Path) -> np.ndarray:
    if not np.isfinite(prob).all():
        raise UserError(f"{folder} gives probabilities that are not finite. On a GPU, --fp32 may help.")
    return prob
