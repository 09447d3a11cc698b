"""Simulate studies on stored probabilities: how often the intervals hold the truth, and how many labels they save.

    python scripts/benchmark_shares.py RUN/probabilities [MORE ...] [--draws 1000]

A cell is one label, in one language or in all together, with 30, 100 or 300 labels. The posts are a probability
dataset's test rows, and their gold stands in for a person's answers. If ppi-python is installed, it is measured too.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from scipy.stats import binom

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from polarkit.commands import command
from polarkit.data.posts import language_rows
from polarkit.data.probabilities import read_probabilities
from polarkit.study.design import chances, draw
from polarkit.study.estimator import LEVELS, from_counts, levels_of, wilson

SIZES = (30, 100, 300)
# Ways to spoil a model, given its probabilities and a random generator.
MODELS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "as it is": lambda prob, _: prob,
    "shuffled": lambda prob, random: random.permutation(prob),
    "inverted": lambda prob, _: 1 - prob,
    "overconfident": lambda prob, _: expit(8 * logit(prob)),
}


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("datasets", nargs="+", type=Path, help="folders of probabilities, with gold")
    add("--split", default="test")
    add("--draws", type=int, default=1000, help="samples for each cell")
    add("--spoiled_every", type=int, default=10, help="of the cells in one language, spoil the model in every Nth")
    add("--output", type=Path, help="a CSV file for every cell's figures")
    return parser.parse_args(argv)


def populations(folder: Path, split_name: str) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    split = read_probabilities(folder)[split_name]
    for lang, rows in {"all": np.arange(len(split)), **language_rows(split.langs)}.items():
        for label, prob, gold in zip(split.labels, split.prob[rows].T, split.gold[rows].T, strict=True):
            if (known := ~np.isnan(prob + gold)).sum() > max(SIZES):
                yield lang, label, prob[known], gold[known].astype(np.float64)


def our_intervals(prob: np.ndarray, gold: np.ndarray, rows: int, draws: int, random: np.random.Generator) -> np.ndarray:
    """Each draw is estimated as a group of its own, so that all go at once."""
    one_group, levels = np.zeros(len(prob), int), levels_of(prob)
    chance = chances(prob[:, None], one_group, rows)
    drawn = np.concatenate([draw(prob[:, None], one_group, chance, random) for _ in range(draws)])
    posts = np.tile(np.bincount(levels, minlength=len(LEVELS)), (draws, 1))
    return np.array(
        from_counts(posts, np.arange(draws).repeat(rows), levels[drawn], gold[drawn], 1 / chance[drawn])[1:3]
    )


def ppi_intervals(prob: np.ndarray, gold: np.ndarray, rows: int, draws: int, random: np.random.Generator) -> np.ndarray:
    """PPI++ on a plain random sample, as its documentation shows."""
    from ppi_py import ppi_mean_ci

    bounds = []
    for _ in range(draws):
        labelled, rest = np.split(random.permutation(len(prob)), [rows])
        bounds.append(np.ravel(ppi_mean_ci(gold[labelled], prob[labelled], prob[rest], alpha=0.05)))
    return np.array(bounds).T.clip(0, 1)


def random_width(share: float, rows: int, posts: float = np.inf) -> float:
    """The mean width of Wilson's interval from random labels alone. With `posts`, it is corrected for a finite set."""
    hits = np.arange(rows + 1)
    low, high = wilson(hits / rows, rows / max(1 - rows / posts, 1e-9))
    return float(binom.pmf(hits, rows, share) @ (high - low))


def random_rows_for(width: float, share: float, posts: float = np.inf) -> int:
    few, enough = 1, int(min(posts, 20_000))
    while enough - few > 1:
        middle = (few + enough) // 2
        few, enough = (middle, enough) if random_width(share, middle, posts) > width else (few, middle)
    return enough


def measure(bounds: np.ndarray, gold: np.ndarray, rows: int) -> dict[str, float]:
    share, (low, high) = gold.mean(), bounds
    width = float((high - low).mean())
    return {
        "coverage": float(((low <= share + 1e-6) & (share - 1e-6 <= high)).mean()),
        "width": width / random_width(share, rows),
        "saving": random_rows_for(width, share) / rows,
        "finite_saving": random_rows_for(width, share, len(gold)) / rows,
    }


def simulate(args: argparse.Namespace) -> Iterator[dict[str, object]]:
    random, has_ppi = np.random.default_rng(0), importlib.util.find_spec("ppi_py")
    for folder in args.datasets:
        for number, (lang, label, prob, gold) in enumerate(populations(folder, args.split)):
            in_depth = lang == "all" or number % args.spoiled_every == 0
            trials = [("polarkit", our_intervals, model) for model in (MODELS if in_depth else ["as it is"])]
            trials += [("ppi-python", ppi_intervals, "as it is")] if has_ppi and in_depth else []
            for method, intervals, model in trials:
                spoiled = MODELS[model](prob, random)
                for rows in SIZES:
                    cell = {"dataset": folder.name, "lang": lang, "label": label, "rows": rows, "share": gold.mean()}
                    figures = measure(intervals(spoiled, gold, rows, args.draws, random), gold, rows)
                    yield {"method": method, "model": model, **cell, **figures}


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    cells = pd.DataFrame(simulate(args))
    if args.output:
        cells.to_csv(args.output, index=False)
    cells["posts"] = np.where(cells["lang"] == "all", "all languages", "one language")
    summary = cells.groupby(["posts", "method", "model"], sort=False).agg(
        cells=("coverage", "size"),
        least_coverage=("coverage", "min"),
        mean_coverage=("coverage", "mean"),
        median_width=("width", "median"),
        widest=("width", "max"),
        median_saving=("saving", "median"),
        finite_saving=("finite_saving", "median"),
    )
    print(summary.round(3).to_string())
    print("\nA width is relative to Wilson's interval on as many random labels. A saving is how many times as many")
    print("random labels give the same width. The finite one lets them correct for the limited number of posts too.")


if __name__ == "__main__":
    main()
