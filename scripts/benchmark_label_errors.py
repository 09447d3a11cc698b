"""Make labels wrong at random, and count how many of them polarkit and cleanlab rank first.

    pip install cleanlab
    python scripts/benchmark_label_errors.py --data posts.csv --labels toxic --rows 2000 --seeds 20

Each seed changes one label in each of --share of the rows, and trains --model with five folds. Both tools then rank
the rows from the run's stored probabilities. cleanlab takes only hard labels, so rows with an unknown one are left out.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from polarkit.commands import command
from polarkit.data.corpus import load_corpus
from polarkit.data.posts import Posts, concatenate
from polarkit.data.probabilities import Probabilities, joined, read_probabilities
from polarkit.data.splits import sample
from polarkit.reports.label_columns import label_columns
from polarkit.settings.config import DataOptions
from polarkit.settings.flags import add_flags, config_from, new_parser
from polarkit.storage.output_folder import ERRORS_TABLE
from polarkit.tasks import Task
from train import train


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=2000, help="taken from the training and validation rows")
    add("--share", type=float, default=0.05, help="of the rows, which get a wrong label")
    add("--top", type=int, default=50, help="how many of the first rows are looked at")
    add("--seeds", type=int, default=20, help="each chooses other rows to make wrong")
    add("--model", default="tfidf", help="as in train.py")
    add("--backbone", help="as in train.py")
    add_flags(parser, DataOptions)
    return parser.parse_args(argv)


def flipped(task: Task, gold: np.ndarray, share: float, seed: int) -> np.ndarray:
    rng, gold, width = np.random.default_rng(seed), gold.copy(), len(task.labels)
    for row in rng.choice(len(gold), round(share * len(gold)), replace=False):
        if task.label_type == "exclusive":
            gold[row] = np.roll(gold[row], rng.integers(1, width))
        else:
            label = rng.integers(width)
            gold[row, label] = 1 - gold[row, label]
    return gold


def cleanlab_rankings(task: Task, gold: np.ndarray, prob: np.ndarray) -> dict[str, np.ndarray]:
    import cleanlab.multilabel_classification

    tools, prob = cleanlab, prob.astype(np.float64)
    labels: object = gold.argmax(axis=1)
    if task.label_type == "independent":
        tools, labels = cleanlab.multilabel_classification, [np.flatnonzero(row).tolist() for row in gold]
    elif task.label_type == "binary":
        labels, prob = gold[:, 0].astype(int), np.hstack([1 - prob, prob])
    return {
        "issues": tools.filter.find_label_issues(labels, prob, return_indices_ranked_by="self_confidence", n_jobs=1),
        "quality": np.argsort(tools.rank.get_label_quality_scores(labels, prob), kind="stable"),
    }


def trained(task: Task, posts: Posts, args: argparse.Namespace) -> tuple[np.ndarray, Probabilities]:
    """The ids in the order of the run's own table, and its stored probabilities."""
    data = pd.DataFrame({"id": posts.ids, "lang": posts.langs, "text": posts.texts, **label_columns(task, posts)})
    shape = "classes" if task.label_type == "exclusive" else "lists" if task.column else None
    settings = {"task": args.task, "labels": args.labels, "label_format": shape, "backbone": args.backbone}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run = train(data, **settings, model=args.model, folds=5, output_dir=Path(folder, "run"))
        ranked = pd.read_csv(run / ERRORS_TABLE, dtype=str).id.to_numpy()
        return ranked, joined(list(read_probabilities(run / "probabilities").values()))


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    corpus = load_corpus(config_from(args, DataOptions))
    task, posts = corpus.task, concatenate([corpus.train, corpus.validation])
    posts = sample(posts.take(~np.isnan(task.mask_unreliable(posts.gold, posts.langs)).any(axis=1)), args.rows)
    posts = replace(posts, ids=np.arange(len(posts)).astype(str).astype(object), soft=None)
    found = []
    for seed in range(args.seeds):
        gold = flipped(task, posts.gold, args.share, seed)
        wrong = set(posts.ids[(gold != posts.gold).any(axis=1)])
        ranked, stored = trained(task, replace(posts, gold=gold), args)
        rankings = {"polarkit": ranked}
        for column, prob in (("prob", stored.prob), ("score", stored.uncalibrated().prob)):
            for name, rows in cleanlab_rankings(task, stored.gold, prob).items():
                rankings[f"{name}, {column}_"] = stored.ids[rows]
        found.append({name: len(wrong.intersection(ids[: args.top])) for name, ids in rankings.items()})

    counts = pd.DataFrame(found).rename_axis("seed")
    lead = counts.rsub(counts["polarkit"], axis=0)
    summary = {"mean": counts.mean(), "polarkit ahead": (lead > 0).sum(), "polarkit behind": (lead < 0).sum()}
    print(f"Wrong labels among the first {args.top} of {len(posts):,} rows. The other columns are cleanlab's.")
    print(counts.to_string(), pd.DataFrame(summary).round(2).to_string(), sep="\n\n")


if __name__ == "__main__":
    main()
