"""What benchmark_accuracy.py compares polarkit with: scikit-learn and SetFit, as their own docs use them.

It imports nothing of polarkit, so it can run in an environment of its own:

    pip install pandas scikit-learn sentence-transformers setfit
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The pairs that SetFit draws for each row. Its time grows in proportion.
ITERATIONS = 10


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("system", choices=["sklearn-tfidf", "sklearn-embeddings", "setfit"])
    parser.add_argument("backbone")
    parser.add_argument("model", type=Path, help="a scratch folder, which --train writes and --score reads")
    parser.add_argument("--train", type=Path, help="a CSV file with `text`, and a 0/1 column for each label or class")
    parser.add_argument("--score", nargs=2, type=Path, metavar=("INPUT", "OUTPUT"))
    return parser.parse_args(argv)


def inputs_of(args: argparse.Namespace, texts: list[str]) -> Any:
    if args.system != "sklearn-embeddings":
        return texts
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(args.backbone).encode(texts)


def train_setfit(args: argparse.Namespace, texts: list[str], targets: np.ndarray) -> None:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    strategy = "one-vs-rest" if targets.ndim == 2 else None
    model = SetFitModel.from_pretrained(args.backbone, multi_target_strategy=strategy)
    settings = TrainingArguments(str(args.model), num_iterations=ITERATIONS, save_strategy="no", report_to="none")
    Trainer(model, settings, Dataset.from_dict({"text": texts, "label": targets.tolist()})).train()
    model.save_pretrained(args.model)


def train(args: argparse.Namespace) -> None:
    table = pd.read_csv(args.train, keep_default_na=False)
    texts, marks = table.pop("text").tolist(), table.to_numpy()
    exclusive = marks.shape[1] > 1 and (marks.sum(axis=1) == 1).all()
    targets = marks.argmax(axis=1) if exclusive else marks[:, 0] if marks.shape[1] == 1 else marks
    args.model.mkdir()
    head = None
    if args.system == "setfit":
        train_setfit(args, texts, targets)
    else:
        head = LogisticRegression(class_weight="balanced", max_iter=1000)
        head = OneVsRestClassifier(head) if targets.ndim == 2 else head
        if args.system == "sklearn-tfidf":
            head = make_pipeline(TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 5), sublinear_tf=True), head)
        head.fit(inputs_of(args, texts), targets)
    joblib.dump((head, list(table), exclusive), args.model / "head.joblib")


def score(args: argparse.Namespace) -> None:
    head, labels, exclusive = joblib.load(args.model / "head.joblib")
    if args.system == "setfit":
        from setfit import SetFitModel

        head = SetFitModel.from_pretrained(str(args.model))
    texts = pd.read_csv(args.score[0], keep_default_na=False)["text"].tolist()
    decided = np.asarray(head.predict(inputs_of(args, texts)))
    marks = np.eye(len(labels), dtype=int)[decided] if exclusive else decided.reshape(len(texts), -1)
    pd.DataFrame(marks, columns=labels).to_csv(args.score[1], index=False)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    (train if args.train else score)(args)


if __name__ == "__main__":
    main()
