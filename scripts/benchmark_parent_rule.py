"""Judge the parent rule out of fold, by giving other languages of POLAR the fault of its Italian labels.

    python scripts/benchmark_parent_rule.py POLAR --languages eng,deu,spa,pol,tur,arb,rus,zho,hin,nep --hide deu,spa,tur

Two types are set to 0, and polarization to whether any other type holds. TF-IDF and the probe learn from those labels,
and their out-of-fold decisions are scored against the true ones. No test row is read.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ensemble import ensemble
from polarkit.commands import command
from polarkit.data.probabilities import read_probabilities
from polarkit.errors import UserError
from polarkit.evaluation.metrics import decisions_of
from polarkit.settings.flags import argument_type, new_parser
from polarkit.settings.values import names
from polarkit.shared_tasks.polar import DETECT, JOINT, MANIFEST, TYPE
from polarkit.tasks import Task
from train import train

HIDDEN = [label for _, label in TYPE.unreliable_cells]
FOLDS = 3


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    flag = parser.add_argument
    flag("data", type=Path, help="POLAR's folder, with train/ and dev/")
    flag("--languages", type=argument_type(names), required=True, help="those to train on")
    flag("--hide", type=argument_type(names), required=True, help="those of them that get the fault")
    flag("--backbone", help="the probe's (default: LaBSE)")
    return parser.parse_args(argv)


def write_faulty(args: argparse.Namespace, folder: Path) -> pd.DataFrame:
    """Returns the true training rows, by id."""
    true_rows = []
    for split in ("train", "dev"):
        (folder / split).mkdir(parents=True)
        for lang in args.languages:
            rows = pd.read_csv(args.data / split / f"{lang}.csv", keep_default_na=False)
            if split == "train":
                true_rows.append(rows.copy())
            if lang in args.hide:
                rows[HIDDEN] = 0
                rows[JOINT.parent] = rows[list(TYPE.labels)].max(axis=1)
                # Italian has none of these either.
                rows[list(MANIFEST.labels)] = np.nan
            rows.to_csv(folder / split / f"{lang}.csv", index=False)
    return pd.concat(true_rows).set_index("id")


def systems(args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Path]]:
    shared = {"task": JOINT.name, "data": folder / "data", "folds": FOLDS, "refit": True}
    tfidf = train(**shared, model="tfidf", output_dir=folder / "tfidf")
    rules = {"without the rule": lambda task, *_: task, "with the rule": Task.doubting_parent}
    for title, rule in rules.items():
        with mock.patch.object(Task, "doubting_parent", rule):
            probe = train(**shared, model="probe", backbone=args.backbone, output_dir=folder / f"probe {title}")
            yield f"Probe, {title}", probe
            yield f"Ensemble, {title}", ensemble([tfidf, probe], output_dir=folder / f"ensemble {title}")


def scores(args: argparse.Namespace, run: Path, truth: pd.DataFrame) -> list[str]:
    split = read_probabilities(run / "probabilities")["train"]
    decisions, cells = decisions_of(JOINT, split), []
    for subtask in (DETECT, TYPE):
        gold, pred = truth.loc[split.ids, list(subtask.labels)].to_numpy(), decisions[:, JOINT.columns(subtask.labels)]
        by_language = {
            lang: f1_score(gold[split.langs == lang], pred[split.langs == lang], average="macro", zero_division=0)
            for lang in args.languages
        }
        others = np.mean([score for lang, score in by_language.items() if lang not in args.hide])
        cells += [" / ".join(f"{by_language[lang]:.3f}" for lang in args.hide), f"{others:.4f}"]
    return cells


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if not set(args.hide) < set(args.languages):
        raise UserError("--hide must name some of --languages, and not all.")
    faulty = msgspec.structs.replace(JOINT, unreliable_cells=tuple(product(args.hide, HIDDEN)))
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(JOINT.rules, "tasks", (*JOINT.subtasks, faulty)),
        contextlib.redirect_stdout(sys.stderr),
    ):
        truth = write_faulty(args, Path(scratch, "data"))
        rows = [[title, *scores(args, run, truth)] for title, run in systems(args, Path(scratch))]
    hidden = " / ".join(args.hide)
    header = ["System", f"Detect, {hidden}", "Detect, others", f"Type, {hidden}", "Type, others"]
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
