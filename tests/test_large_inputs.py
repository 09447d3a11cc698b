"""Very long texts and very many classes take no more memory than the job needs, and give the same results."""

import re
import tracemalloc

import numpy as np
import pytest
from running import flags, predicted, python, trained
from test_data_corpus import write
from test_tfidf import fit, make_posts, score
from tiny import FILLER, polar_folder, tiny_backbone

from polarkit.data.in_memory import posts_from_texts
from polarkit.models.classic import ngrams
from polarkit.models.kinds import tfidf
from polarkit.models.neural.backend import load_tokenizer
from polarkit.models.neural.tokens import Encoder
from polarkit.tasks import custom_task

# Runs a script, and prints by how many kB its peak memory rose after the same script had run on a small input.
GROWTH = """
import resource, sys, predict
small, large = " ".join(sys.argv[1:]).split(" then ")
peaks = [predict.main(words.split()) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss for words in (small, large)]
print((peaks[1] - peaks[0]) // (1024 if sys.platform == "darwin" else 1))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    data, backbone = polar_folder(folder / "data", (30, 10, 5)), tiny_backbone(folder / "backbone")
    return trained(folder / "run", task="polardetect", data=data, model=backbone, max_steps=2)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("seed", range(3))
def test_a_long_text_gets_the_stock_tokens_and_is_counted_as_truncated(run, side, seed):
    random, tokenizer = np.random.default_rng(seed), load_tokenizer(run, truncation_side=side)
    pieces = [*FILLER, " " * 900, "x" * 150, "!?", "é"]
    texts = [" ".join(random.choice(pieces, size)) for size in random.integers(1, 400, 40)]
    texts += [" ".join(["bal"] * size) for size in (61, 62, 63)] + [" " * 20_000 + "bal", "x" * 20_000]
    tokens = Encoder(tokenizer, "raw").encode(posts_from_texts(texts))
    wanted = tokenizer(texts, truncation=True)["input_ids"]
    assert tokens.ids.tolist() == [token for row in wanted for token in row]
    assert tokens.truncated.tolist() == [len(row) > 64 for row in tokenizer(texts)["input_ids"]]


def test_prediction_says_how_many_rows_were_truncated(run, tmp_path, capsys):
    predicted(run, write(tmp_path / "a.csv", ["text"], *(["bal " * size] for size in (5, 62, 63, 500))))
    assert "2 of 4 rows were truncated" in capsys.readouterr().err


def test_texts_of_a_million_characters_take_little_more_memory_than_short_ones(run, tmp_path):
    commands = []
    for name, size in (("small", 100), ("large", 249_000)):
        path = write(tmp_path / f"{name}.csv", ["text"], *([f"{row} " + "bal " * size] for row in range(40)))
        commands += [*flags(model=run, input=path, output=tmp_path / "out.csv"), "then"]
    assert int(re.findall(r"\d+", python("-c", GROWTH, *commands[:-1]).stdout)[-1]) < 150_000


def test_counting_takes_long_texts_a_few_at_a_time(monkeypatch):
    texts = [" ".join(np.random.default_rng(row).choice(FILLER, 300)) for row in range(20)]
    whole, count, blocks = ngrams.count_ngrams(texts), ngrams._count_block, []
    monkeypatch.setattr(ngrams, "BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(ngrams, "_count_block", lambda block: blocks.append(len(block)) or count(block))
    assert (ngrams.count_ngrams(texts) != whole).nnz == 0 and blocks == [2] * 10


def many_classes(classes, rows):
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice(list("abcdefghijklmnop"), 6)) for _ in range(classes + 600)])
    posts = make_posts(np.zeros((rows, 1)))
    posts.texts[:] = [" ".join([words[row % classes], *random.choice(words[classes:], 5)]) for row in range(rows)]
    return posts, np.eye(classes)[np.arange(rows) % classes], custom_task(tuple(map(str, range(classes))), True)


def test_many_classes_take_about_the_memory_of_their_weights():
    posts, targets, task = many_classes(400, 1200)
    tracemalloc.start()
    model = fit("tfidf", posts, targets, task)
    right = score(model, posts).argmax(axis=1) == targets.argmax(axis=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Counting the n-grams' frequencies takes 50 MB, whatever the classes.
    assert right.mean() > 0.95 and peak < 60e6 + 4 * model.by_language["und"].weights.nbytes


def test_blocks_of_labels_give_the_same_model_and_the_weights_are_bounded(monkeypatch):
    posts, targets, task = many_classes(12, 120)
    whole = score(fit("tfidf", posts, targets, task), posts)
    monkeypatch.setattr(tfidf, "LABELS_A_BLOCK", 5)
    np.testing.assert_allclose(score(fit("tfidf", posts, targets, task), posts), whole, atol=0.01)
    monkeypatch.setattr(tfidf, "MAX_WEIGHTS", 1200)
    assert fit("tfidf", posts, targets, task).by_language["und"].weights.shape == (100, 12)
