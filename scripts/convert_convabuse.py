"""Put ConvAbuse (Cercas Curry, Abercrombie and Rieser 2021, CC BY 4.0) into the layout of DETESTS-Dis.

python scripts/convert_convabuse.py FOLDER_OF_SPLIT_FILES OUTPUT_DIR

Abuse stands in for a stereotype, and the turns before an utterance become unlabelled rows that it refers to.
"""

import argparse
import csv
import math
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from polarkit.commands import command
from polarkit.errors import UserError
from polarkit.settings.flags import new_parser
from polarkit.storage.files import atomic_file

VOTED = ("stereotype", "implicit")
HEADER = [
    *("source", "id", "comment_id", "text", "level1", "level2", "level3", "level4"),
    *(label + suffix for label in VOTED for suffix in ("_a1", "_a2", "_a3", "", "_soft")),
]
Row = dict[str, str]


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds ConvAbuseEMNLPtrain.csv, ...valid.csv and ...test.csv")
    parser.add_argument("output_dir", type=Path, help="gets train.csv and test.csv")
    return parser.parse_args(argv)


def read_split(folder: Path, split: str) -> list[Row]:
    with (folder / f"ConvAbuseEMNLP{split}.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def three_votes(row: Row) -> list[tuple[int, int]]:
    """(abusive, implicit) from three annotators. More are drawn from, and of two, one counts twice."""

    def said(column: str) -> bool:
        # Of a repeated vote, such as "1, 0", the first counts.
        return row[column].startswith("1")

    votes = []
    for annotator in (column.removesuffix("_is_abuse.1") for column in row if column.endswith("_is_abuse.1")):
        if row[f"{annotator}_is_abuse.1"]:
            abusive = any(said(f"{annotator}_is_abuse.-{level}") for level in (1, 2, 3))
            votes.append((int(abusive), int(abusive and said(f"{annotator}_implicit"))))
    random.Random(row["example_id"]).shuffle(votes)
    return (votes * 3)[:3]


def labels(row: Row) -> Iterator[float]:
    for votes in zip(*three_votes(row), strict=True):
        # The corpus's `_soft` columns are a softmax of the vote counts.
        yield from (*votes, int(sum(votes) >= 2), round(1 / (1 + math.exp(3 - 2 * sum(votes))), 4))


def convert(rows: list[Row]) -> Iterator[list[object]]:
    opened = set()
    for row in sorted(rows, key=lambda row: float(row["example_id"])):
        name, opening = f"u_{float(row['example_id']):.0f}", f"c_{row['conv_id'].removesuffix('.0')}"
        # The opening is referred to even where it has no text, because that keeps a conversation together.
        turns = {f"{name}_agent": row["agent"], f"{name}_user": row["prev_user"], opening: row["prev_agent"]}
        for turn, text in turns.items():
            if text != "_" and turn not in opened:
                yield ["convabuse", turn, turn, text, 0, 0, 0, 0, *[""] * 10]
        opened.add(opening)
        yield ["convabuse", name, name, row["user"], *turns, 0, *labels(row)]


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if taken := [path for name in ("train", "test") if (path := args.output_dir / f"{name}.csv").exists()]:
        raise UserError(f"{taken[0]} exists. Choose another folder.")
    try:
        train, valid, test = (read_split(args.folder, split) for split in ("train", "valid", "test"))
        # The published splits share some conversations, whose turns are each other's context.
        tested = {row["conv_id"] for row in test}
        splits = {"train": [row for row in train + valid if row["conv_id"] not in tested], "test": test}
        converted = {name: list(convert(rows)) for name, rows in splits.items()}
    except (KeyError, ValueError) as error:
        raise UserError(f"The files in {args.folder} are not ConvAbuse's split files ({error!r}).") from None
    for name, lines in converted.items():
        path = args.output_dir / f"{name}.csv"
        with atomic_file(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([HEADER, *lines])
        print(f"{path}: {len(splits[name]):,} labelled utterances.")


if __name__ == "__main__":
    main()
