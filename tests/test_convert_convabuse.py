import csv

import numpy as np
import pytest
from conftest import ROOT

from polarkit.data.sources import read_posts
from polarkit.settings.config import ReadOptions
from polarkit.tasks import TASKS
from scripts import convert_convabuse

LEVELS = ("is_abuse.1", "is_abuse.0", "is_abuse.-1", "is_abuse.-2", "is_abuse.-3", "implicit")
VOTES = {
    "fine": ["1", "0", "0", "0", "0", "0"],
    "unsure": ["0", "1", "0", "0", "0", "1"],
    "explicit": ["0, 1", "0, 0", "0, 0", "1, 0", "0, 0", "0, 0"],
    "implicit": ["0", "0", "1", "0", "0", "1"],
    "absent": [""] * 6,
}


def write_split(folder, split, *rows):
    voters = [f"Annotator{voter}_{level}" for voter in range(1, 5) for level in LEVELS]
    with (folder / f"ConvAbuseEMNLP{split}.csv").open("w", newline="") as file:
        write = csv.writer(file).writerow
        write(["example_id", "conv_id", "prev_agent", "prev_user", "agent", "user", *voters])
        for *cells, votes in rows:
            write([*cells, *(cell for vote in votes.split() for cell in VOTES[vote])])


def test_votes_context_and_conversations_carry_over(tmp_path):
    write_split(
        tmp_path,
        "train",
        ("1.0", "7.0", "Hello.", "hi", "Go on.", "first", "implicit absent explicit unsure"),
        ("2.0", "9.0", "_", "_", "_", "shares a conversation with test", "fine fine absent absent"),
    )
    write_split(tmp_path, "valid", ("3.0", "7.0", "Go on.", "_", "Why?", "second", "implicit absent absent implicit"))
    write_split(tmp_path, "test", ("4.0", "9.0", "_", "_", "_", "third", "fine fine fine fine"))
    convert_convabuse.main([str(tmp_path), str(tmp_path / "out")])

    posts = read_posts(str(tmp_path / "out/train.csv"), TASKS["implicitness"], ReadOptions())
    posts = posts.take(~np.isnan(posts.gold[:, 0]))
    assert list(posts.texts) == ["first", "second"]
    assert list(zip(posts.before, posts.after, strict=True)) == [("Go on. hi", "Hello."), ("Why?", "Hello.")]
    assert posts.groups[0] == posts.groups[1]
    np.testing.assert_array_equal(posts.gold, [[0, 1, 0], [1, 0, 0]])
    np.testing.assert_allclose(posts.soft, [[2 / 9, 4 / 9, 1 / 3], [1, 0, 0]], atol=1e-6)
    sample = ROOT / "examples/detests-sample/train.csv"
    assert (tmp_path / "out/test.csv").read_text().split()[0] == sample.read_text(encoding="utf-8").split()[0]
    with pytest.raises(SystemExit, match=r"train\.csv exists"):
        convert_convabuse.main([str(tmp_path), str(tmp_path / "out")])


def test_other_files_are_refused(tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / f"ConvAbuseEMNLP{split}.csv").write_text("text\nhello\n")
    with pytest.raises(SystemExit, match="not ConvAbuse's split files"):
        convert_convabuse.main([str(tmp_path), str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()
