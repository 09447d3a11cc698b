"""Retweets and other copies stay on one side of every split, and are reported where the user's splits part them."""

from pathlib import Path

import numpy as np
import pytest
from running import read, trained
from test_data_corpus import load, random_posts, write

from polarkit.data import preparation
from polarkit.data.check import describe
from polarkit.data.copies import copy_groups
from polarkit.data.in_memory import posts_from_texts
from polarkit.data.posts import Posts
from polarkit.data.splits import assign_folds

CASES = Path(__file__).parent / "cases"
LONG = "The council has once again put off the vote on the new harbour bridge, and nobody will say for how long it is"
WRAPPERS = (
    "{}",
    "RT @ann_1: {}",
    "RT @bo: RT @cy: {} https://t.co/a1",
    "@dee @eve.example.social {}",
    "{} via @fay www.example.org/x",
    "{} 😀👍🏽 pic.twitter.com/Ab1",
    "[USER] {} [URL]",
    "@user {} http",
)


def groups_of(*texts):
    return copy_groups([posts_from_texts(texts)])[0]


def test_random_labels_on_retweets_score_about_a_half(tmp_path):
    run = trained(tmp_path, data=CASES / "retweets.csv", labels="rude", model="tfidf", test_share=0.2, folds=5)
    for split in read(run, "metrics").values():
        assert abs(split["custom"]["score"] - 0.5) < 0.15


@pytest.mark.parametrize(
    "texts",
    [
        [wrapper.format("Hello  there") for wrapper in WRAPPERS],
        [LONG, f"RT @ann: {LONG[:95]}…", f"RT @a_longer_name: {LONG[:85]}…"],
        [wrapper.format("Hello there.") for wrapper in ("{}", "@bo, {}", ".@bo {}", "@bo - {}", "RT {}", "RT: {}")],
        [wrapper.format("Hi!") for wrapper in ("{}", 'MT @bo : "{}"', "{} (via @bo)", "{} (https://t.co/a)", "{} URL")],
        ["你好世界", "@小明 你好世界", "RT @小红：你好世界"],
        [LONG, f"RT @ann: {LONG[:95]}..."],
        ["😀", "RT @ann: 😀 https://t.co/a"],
        ["@ann 😀", "@ann 😡"],
        ["https://t.co/a", "https://t.co/a"],
    ],
)
def test_these_are_copies(texts):
    assert len(set(groups_of(*texts))) == 1


def test_these_are_not():
    texts = ["", "", "😀", "😡", "@ann", "@bo", "https://t.co/a", "https://t.co/b", "ann@a.org", "ann@b.org", "art"]
    texts += [
        "art @bo x",
        "a x",
        "yes",
        "yes!",
        "#yes",
        "yes.",
        "同意 @小明你好",
        "同意 @小红再见",
        "and/or",
        "and",
        f"{LONG} one",
        f"{LONG} two",
    ]
    assert len(set(groups_of(*texts))) == len(texts)


@pytest.mark.parametrize("seed", range(5))
def test_whatever_cleaning_makes_equal_is_a_copy(seed):
    random = np.random.default_rng(seed)
    pieces = ["a", "B", " ", " ", "@c", "RT ", "😀", "Ⓜ", "\u200d", "http://x", "WWW.y", "[URL]", ":", "é"]
    texts = ["".join(random.choice(pieces, size)) for size in random.integers(1, 5, 2000)]
    first = {}
    for text, group in zip(texts, groups_of(*texts), strict=True):
        if cleaned := preparation.clean(text):
            assert first.setdefault(cleaned, group) == group, text


def test_the_quick_look_misses_no_emoji():
    characters = map(chr, [*range(0xD800), *range(0xE000, 0x20000), *range(0xE0000, 0xE0100)])
    assert all(preparation.without_noise(c) == " " for c in characters if preparation._NOISE.match(c))


def test_posts_that_context_makes_equal_are_copies():
    texts, before = np.array(["b", "a b", "c"], object), np.array(["a", "", "a"], object)
    first, second, third = copy_groups([Posts(texts, texts, texts, np.zeros((3, 1)), before=before)])[0]
    assert first == second != third


@pytest.mark.parametrize("seed", range(10))
def test_folds_keep_copies_together_whatever_the_order(seed):
    random = np.random.default_rng(seed)
    originals = random.integers(0, 150, 300)
    posts = random_posts(random, 300, texts=np.array([random.choice(WRAPPERS).format(n) for n in originals], object))
    folds = assign_folds(posts, 4)
    assert len(set(zip(originals, folds, strict=True))) == len(set(originals))
    order = random.permutation(300)
    np.testing.assert_array_equal(assign_folds(posts.take(order), 4), folds[order])


def test_copies_in_supplied_splits_are_reported_and_in_extra_rows_left_out(tmp_path):
    write(tmp_path / "d" / "train.csv", ["text", "x"], ["one", 0], ["two", 1], ["RT @a: two", 0])
    write(tmp_path / "d" / "dev.csv", ["text", "x"], ["@b one https://t.co/1", 0], ["three", 1])
    extra = write(tmp_path / "extra.csv", ["text", "x"], ["RT @c: three", 1], ["four", 0])
    corpus = load(tmp_path / "d", "--labels", "x", "--extra_train", extra)
    assert "1 validation texts are also in train" in describe(corpus)
    assert "train 1, with 1 contradictory" in describe(corpus)
    assert corpus.training_rows(corpus.train, corpus.validation).texts[3:].tolist() == ["four"]


def test_a_file_without_copies_keeps_the_splits_and_the_fingerprint_of_release_0_2(tmp_path):
    def text(n):
        if n % 37 >= 3:
            return f"Post  {n % 37}"
        return f"@user{n % 7} post {n} 😀 https://example.org/{n}" if n < 37 else f"other {n}"

    rows = [[n, text(n), ("-1", "0", "1", "a b")[n * 7 % 11 % 4]] for n in range(60)]
    path = write(tmp_path / "a.csv", ["id", "text", "mood"], *rows)
    corpus = load(path, "--labels", "mood", "--label_format", "classes", "--test_share", 0.2)
    assert corpus.task.labels == ("0", "1", "-1", "a b")
    assert " ".join(corpus.validation.ids) == "0 10 12 15 19 31 47 49 52 56"
    assert "".join(map(str, corpus.folds(corpus.train, 3))) == "001110202201112222200210011110202201112"
    assert corpus.fingerprint.startswith("ddb17a878a2d835c")
