"""--windows: the end of a long text counts."""

import numpy as np
import pandas as pd
import pytest
from running import flags, predicted, read, scores, trained
from tiny import FILLER, tiny_backbone

import ensemble
import polarkit
from polarkit.data.in_memory import posts_from_texts
from polarkit.data.posts import Posts
from polarkit.models.kinds.probe import _nearest
from polarkit.models.neural.backend import load_tokenizer
from polarkit.models.neural.scoring import strongest
from polarkit.models.neural.tokens import Encoder
from polarkit.tasks import custom_task


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    # Every post fills a window, so that a model can't go by its length.
    words = np.random.default_rng(0).choice(FILLER, (400, 22))
    words[np.arange(200), np.arange(200) % 22] = "cuea"
    posts = pd.DataFrame({"text": map(" ".join, words), "polarization": np.repeat([1, 0], 200)})
    posts.to_csv(folder / "posts.csv", index=False)
    return {"labels": "polarization", "data": folder / "posts.csv", "model": tiny_backbone(folder / "model")}


@pytest.fixture(scope="module")
def run(tmp_path_factory, job):
    return trained(tmp_path_factory.mktemp("runs") / "run", **job, max_length=24)


def scored(model, texts, **options):
    return scores(pd.DataFrame(polarkit.load(model, **options).predict(texts, "eng", scores=True)))[:, 0]


@pytest.mark.parametrize("seed", range(3))
def test_windows_are_full_overlap_by_half_and_cover_the_text(job, seed):
    random, tokenizer = np.random.default_rng(seed), load_tokenizer(job["model"], model_max_length=12)
    texts = [" ".join(random.choice(FILLER, size)) for size in (0, 10, 11, 15, 16, *random.integers(1, 400, 10))]
    tokens = Encoder(tokenizer, "raw", windows=True).encode(posts_from_texts(texts))
    rows = iter(np.split(tokens.ids, tokens.starts[1:]))
    for text, count in zip(texts, tokens.windows, strict=True):
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        assert count == 1 + max(0, -(-(len(ids) - 10) // 5))
        for number in range(count):
            start = min(5 * number, max(0, len(ids) - 10))
            assert next(rows).tolist() == [0, *ids[start : start + 10], 2]
    assert next(rows, None) is None and not tokens.truncated.any()


def test_with_context_only_the_text_itself_gets_windows(job):
    tokenizer, long = load_tokenizer(job["model"], model_max_length=12), " ".join(FILLER[:20])
    texts, around = np.array(["kon", long], object), np.array([long, "cuea"], object)
    posts = Posts(texts, texts, texts, np.zeros((2, 1)), before=around, after=around)
    tokens, cut = (Encoder(tokenizer, "context", windows).encode(posts) for windows in (True, False))
    assert tokens.windows.tolist() == [1, 3] and tokens.truncated.tolist() == [True, False]
    assert tokens.ids[:24].tolist() == cut.ids.tolist()


def test_the_strongest_is_each_labels_highest_or_the_surest_windows_classes():
    prob, windows = np.array([[0.5, 0.4, 0.1], [0.2, 0.5, 0.3], [0.1, 0.1, 0.8], [0.6, 0.3, 0.1]]), np.array([1, 3])
    assert strongest(custom_task(("a", "b", "c")), prob, windows).tolist() == [[0.5, 0.4, 0.1], [0.6, 0.5, 0.8]]
    assert strongest(custom_task(("a", "b", "c"), exclusive=True), prob, windows).tolist() == prob[[0, 2]].tolist()


def test_a_sure_window_of_the_common_class_does_not_hide_a_rare_one(job, tmp_path):
    posts = pd.read_csv(job["data"])[140:]
    posts.assign(tone=np.where(posts.polarization, "hateful", ["calm", "calm", "calm", "odd"] * 65)).to_csv(
        tmp_path / "a.csv"
    )
    run = trained(tmp_path / "run", **job | {"data": tmp_path / "a.csv", "labels": "tone"}, max_steps=1)
    task, rates = polarkit.load(run).task, read(run, "run")["data"]["rates"]
    assert dict(zip(task.labels, rates, strict=True)) == pytest.approx(
        {"calm": 0.58, "hateful": 0.23, "odd": 0.19}, abs=0.02
    )
    prob = np.array([[0.98, 0.01, 0.01], [0.05, 0.9, 0.05]])
    assert strongest(task, prob, np.array([2]), rates).tolist() == prob[1:].tolist()


def test_the_windows_of_two_backbones_are_paired_by_their_place():
    assert _nearest(np.array([1, 2, 3]), np.array([2, 4, 3])).tolist() == [0, 0, 1, 1, 2, 2, 3, 4, 5]


def test_the_end_of_a_long_text_counts(run, tmp_path, capsys):
    texts = ["bal cuea kon", "bal kon", "bal kon " * 40 + "cuea " * 5, "cuea " * 5 + "bal kon " * 40, "bal kon " * 40]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "posts.csv", index=False)
    cut = predicted(run, tmp_path / "posts.csv", scores=True)
    assert "3 of 5 rows were truncated to the length that the model reads. With --windows" in capsys.readouterr().err
    whole = predicted(run, tmp_path / "posts.csv", scores=True, windows=True)
    assert "truncated" not in capsys.readouterr().err
    assert cut.polarization.tolist()[2:] == [0, 1, 0] and whole.polarization.tolist()[2:] == [1, 1, 0]
    np.testing.assert_allclose(scores(whole)[:2], scores(cut)[:2], atol=1e-6)
    words = texts[2].split()
    parts = [" ".join(words[start : start + 22]) for start in (*range(0, 63, 11), 63)]
    assert scores(whole)[2, 0] == pytest.approx(scored(run, parts).max(), abs=1e-5)


def test_a_probe_and_an_ensemble_read_windows_and_tfidf_needs_none(job, run, tmp_path):
    probe = trained(tmp_path / "probe", **job | {"model": "probe"}, backbone=job["model"], max_length=24)
    tfidf = trained(tmp_path / "tfidf", **job | {"model": "tfidf"})
    ensemble.main([*map(str, (run, probe, tfidf)), *flags(method="soft", output_dir=tmp_path / "all")])
    texts = ["bal kon", "bal kon " * 40 + "cuea " * 5, "cuea"]
    for model in (probe, tmp_path / "all"):
        whole, cut = scored(model, texts, windows=True), scored(model, texts)
        assert whole[1] > cut[1] + 0.01
        np.testing.assert_allclose(whole[::2], cut[::2], atol=1e-5)
    assert scored(tfidf, texts, windows=True).tolist() == scored(tfidf, texts).tolist()
