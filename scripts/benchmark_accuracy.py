"""Score and time polarkit and its peers on a few hundred labels, for each data set in a folder.

    python scripts/benchmark_accuracy.py DATA_SETS --output accuracy.jsonl --labels edos=sexist

Each subfolder holds a train.csv and a test.csv, with a `text` column. A *draw* is --sizes rows of train.csv, and draws
do not overlap while the file lasts. Every system learns from the draw alone, in a process of its own, and then scores
the same test rows. Results are added to --output one by one, so an interrupted benchmark goes on where it stopped.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from polarkit.commands import command  # noqa: E402
from polarkit.errors import UserError  # noqa: E402
from polarkit.settings.flags import new_parser  # noqa: E402

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
OURS = ("auto", "tfidf", "probe", "fine-tuned")
PEERS = ("sklearn-tfidf", "sklearn-embeddings", "setfit")
NOT_LABELS = ("id", "text", "lang")


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="with a subfolder for each data set")
    add("--output", type=Path, required=True, help="a JSON line for each system, data set, size and draw")
    add("--labels", nargs="+", default=[], metavar="SET=A,B", help="default: all columns but id, text and lang")
    add("--systems", nargs="+", default=[*OURS, *PEERS], choices=[*OURS, *PEERS])
    add("--sizes", nargs="+", type=int, default=[100, 500, 2000], help="labelled rows")
    add("--draws", nargs="+", type=int, default=[3, 3, 1], help="for each of --sizes")
    add("--test_rows", type=int, default=1200, help="the first rows of test.csv")
    add("--backbone", default=MINILM, help="for every system but auto, which chooses its own")
    add("--peer_python", default=sys.executable, help="one that has scikit-learn, sentence-transformers and setfit")
    return parser.parse_args(argv)


def draw_rows(table: pd.DataFrame, size: int, number: int) -> pd.DataFrame:
    order = np.random.default_rng(0).permutation(len(table))
    size = min(size, len(table))
    return table.iloc[order.take(np.arange(number * size, (number + 1) * size), mode="wrap")]


def indicators(table: pd.DataFrame, labels: Sequence[str]) -> pd.DataFrame:
    """A 0/1 column for each label, or for each class where one column names them."""
    return pd.get_dummies(table[labels[0]], dtype=int) if table[labels[0]].dtype.kind not in "if" else table[labels]


def macro_f1(gold: pd.DataFrame, decided: pd.DataFrame) -> float:
    """For one binary label, the mean over both of its classes."""
    decided = decided.reindex(columns=gold.columns, fill_value=0)
    return float(f1_score(gold.squeeze(axis=1), decided.squeeze(axis=1), average="macro", zero_division=0))


def commands(system: str, work: Path, labels: Sequence[str], args: argparse.Namespace) -> list[list[Any]]:
    """The one that trains on train.csv, and the one that scores test.csv into decided.csv."""
    data, model, test, decided = (work / name for name in ("train.csv", "model", "test.csv", "decided.csv"))
    if system in PEERS:
        peer = [args.peer_python, ROOT / "scripts" / "accuracy_peers.py", system, args.backbone, model]
        return [[*peer, "--train", work / "indicators.csv"], [*peer, "--score", test, decided]]
    choice = {"fine-tuned": [args.backbone], "probe": [system, "--backbone", args.backbone]}.get(system, [system])
    data_flags = ["--data", data, "--labels", ",".join(labels), "--output_dir", model]
    return [
        [sys.executable, ROOT / "train.py", *data_flags, "--model", *choice],
        [sys.executable, ROOT / "predict.py", "--model", model, "--input", test, "--output", decided],
    ]


def timed(words: Sequence[Any]) -> float:
    start = time.perf_counter()
    finished = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if finished.returncode:
        raise UserError(f"{' '.join(map(str, words))} failed:\n{finished.stderr[-2000:]}")
    return round(time.perf_counter() - start, 1)


def measure(
    system: str, train: pd.DataFrame, test: pd.DataFrame, labels: list[str], args: argparse.Namespace
) -> dict[str, float]:
    inputs = [name for name in NOT_LABELS if name in train]
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        train[[*inputs, *labels]].to_csv(work / "train.csv", index=False)
        train[["text"]].join(indicators(train, labels)).to_csv(work / "indicators.csv", index=False)
        test[inputs].to_csv(work / "test.csv", index=False)
        training, scoring = map(timed, commands(system, work, labels, args))
        score = macro_f1(indicators(test, labels), pd.read_csv(work / "decided.csv"))
    return {"score": round(score, 4), "training_seconds": training, "scoring_seconds": scoring}


def summary(results: pd.DataFrame) -> str:
    """Draws are averaged first, so that each data set counts once."""
    by_set = results.groupby(["size", "system", "data"]).mean(numeric_only=True)
    table = by_set["score"].unstack("data").round(3)
    means = by_set.groupby(["size", "system"]).mean().round({"score": 3, "training_seconds": 0, "scoring_seconds": 0})
    return table.join(means.drop(columns="draw").rename(columns={"score": "mean"})).to_string()


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    folders = sorted(path.parent for path in args.folder.glob("*/train.csv"))
    if not folders or not all((folder / "test.csv").is_file() for folder in folders):
        raise UserError(f"{args.folder} needs a subfolder for each data set, each with a train.csv and a test.csv.")
    if len(args.draws) != len(args.sizes):
        raise UserError(f"--draws needs one value for each of the {len(args.sizes)} --sizes.")
    named = {name: columns.split(",") for name, _, columns in (own.partition("=") for own in args.labels)}
    results = list(map(json.loads, args.output.read_text().splitlines())) if args.output.exists() else []

    for (size, draws), folder in itertools.product(zip(args.sizes, args.draws, strict=True), folders):
        train, test = (pd.read_csv(folder / name, keep_default_na=False) for name in ("train.csv", "test.csv"))
        labels = named.get(folder.name) or [name for name in train if name not in NOT_LABELS]
        for draw, system in itertools.product(range(draws), args.systems):
            case = {"system": system, "data": folder.name, "size": size, "draw": draw}
            if not any(case.items() <= result.items() for result in results):
                rows = draw_rows(train, size, draw)
                results.append(case | measure(system, rows, test.head(args.test_rows), labels, args))
                with args.output.open("a") as output:
                    print(json.dumps(results[-1]), file=output)
                print(*results[-1].values(), file=sys.stderr)
    print(summary(pd.DataFrame(results)))


if __name__ == "__main__":
    main()
