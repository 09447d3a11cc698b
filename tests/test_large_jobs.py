"""What makes a large scoring job bearable: copies, streams, progress, and a small student."""

import functools
import gzip
import logging
import os
import shlex
import threading
import time
from collections import deque
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from running import flags, predicted, read, scores, stored, texts_of, trained
from safetensors.numpy import load_file
from tiny import polar_folder, tiny_backbone

import polarkit
import train
from polarkit.data import row_count, sources
from polarkit.data.corpus import load_corpus, read_unlabelled
from polarkit.models.memo import Memo
from polarkit.models.neural.backend import TorchBackend
from polarkit.models.neural.streams import in_streams
from polarkit.models.neural.tokens import Encoder
from polarkit.predictor import Predictor
from polarkit.reports import progress
from polarkit.settings.config import MINILM, ReadOptions, TrainConfig
from polarkit.storage import files
from polarkit.training.plan import TrainingPlan


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    model = tiny_backbone(folder / "model", num_hidden_layers=3)
    return {"task": "polardetect", "data": polar_folder(folder / "data"), "model": model}


@pytest.fixture(scope="module")
def run(tmp_path_factory, job):
    return trained(tmp_path_factory.mktemp("runs") / "a run", **job, max_steps=60)


@pytest.fixture
def encoded(monkeypatch):
    """The texts that are tokenized from now on."""
    texts, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda own, posts: texts.extend(posts.texts) or encode(own, posts))
    return texts


@pytest.mark.parametrize("capacity", [1, 7, 60, 1000])
@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_a_memo_gives_each_row_its_own_result_within_its_capacity(capacity, ahead):
    random, memo, waiting, scored = np.random.default_rng(capacity + ahead), Memo(capacity), deque(), []
    # Many keys share their low bits.
    inputs = (random.integers(-(2**40), 2**40, 100) << 20) + random.integers(0, 5, 100)
    for turn in range(60 + ahead):
        if turn < 60:
            keys = random.choice(inputs, random.integers(0, 25))
            waiting.append((keys, memo.look_up(keys)))
        if turn >= ahead:
            keys, lookup = waiting.popleft()
            new = keys[lookup.new_rows]
            scored += new.tolist()
            pairs, names = memo.complete(lookup, [np.stack([new, -new], axis=1), new.astype(str).astype(object)])
            assert pairs.tolist() == [[key, -key] for key in keys] and names.tolist() == list(map(str, keys))
            assert max(map(len, [memo.keys, *memo.columns])) <= capacity
    assert (len(scored) == len(set(scored))) == (capacity >= 100)


def test_each_distinct_input_is_scored_once_with_the_same_output(job, run, tmp_path, monkeypatch, encoded, capsys):
    monkeypatch.setattr(sources, "stream_posts", functools.partial(sources.stream_posts, rows_per_chunk=37))
    once = pd.DataFrame({"text": [*texts_of(job["data"] / "test"), "bal " * 99]})
    many = pd.concat([once] * 10).sample(frac=1, random_state=0)
    for name, table in (("once", once), ("many", many)):
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    table = predicted(run, tmp_path / "many.csv", scores=True)
    assert sorted(encoded) == sorted(once.text) and table.id.is_unique
    assert "10 of 610 rows were truncated" in capsys.readouterr().err
    wanted = predicted(run, tmp_path / "once.csv", scores=True).iloc[many.index]
    np.testing.assert_allclose(table.iloc[:, 1:], wanted.iloc[:, 1:], atol=1e-6)


def test_a_text_in_another_language_is_another_input(job, tmp_path):
    model = polarkit.load(trained(tmp_path / "run", **job | {"model": "tfidf"}))
    rows = model.predict(["bal cuea"] * 3, ["eng", "spa", "eng"])
    assert rows[0] == rows[2] != rows[1] == model.predict("bal cuea", "spa")[0]


def test_texts_with_the_same_bytes_in_memory_are_other_inputs(run, encoded):
    twins = ["ok", b"ok".decode("utf-16-le"), "ab\1\0", "\u6261\1", "\U00016261"]
    assert len(set(map(hash, twins))) < len(twins)
    polarkit.load(run).predict(twins)
    assert encoded == twins


def test_a_probe_computes_the_features_of_each_distinct_text_once(job, tmp_path, monkeypatch):
    posts = pd.read_csv(job["data"] / "train" / "eng.csv")[["text", "polarization"]]
    pd.concat([posts] * 3).to_csv(tmp_path / "posts.csv", index=False)
    sizes, run = [], TorchBackend._run
    monkeypatch.setattr(TorchBackend, "_run", lambda own, batch: sizes.append(len(batch["pooled"])) or run(own, batch))
    trained(tmp_path / "run", data=tmp_path / "posts.csv", labels="polarization", model="probe", backbone=job["model"])
    # And those of the label's name.
    assert sum(sizes) == posts.text.nunique() + 1


def test_streams_keep_the_order_and_stop_soon_after_an_error():
    assert in_streams(lambda batch: -batch, range(50), 3) == [-batch for batch in range(50)]
    batches = iter(range(1000))
    with pytest.raises(ZeroDivisionError):
        in_streams(lambda batch: 1 / batch, batches, 2)
    assert next(batches) < 10


def test_torchs_streams_give_the_same_scores_and_leave_its_threads_alone(job, run, monkeypatch):
    threads, before, forward = [], torch.get_num_threads(), TorchBackend._run
    monkeypatch.setattr(TorchBackend, "_run", lambda *own: threads.append(torch.get_num_threads()) or forward(*own))
    torch.set_num_threads(2)
    try:
        table = predicted(run, job["data"] / "test", max_tokens_per_batch=40)
        assert set(threads) == {1} and torch.get_num_threads() == 2
        later = threading.Thread(target=lambda: threads.append(torch.get_num_threads()))
        later.start()
        later.join()
        assert threads[-1] == 2
    finally:
        torch.set_num_threads(before)
    np.testing.assert_allclose(table.prob_polarization, stored(run).prob_polarization, atol=1e-5)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.jsonl", "a.json", "a.parquet", "a.txt"])
@pytest.mark.parametrize("rows", [5, 30_000])
def test_the_rows_of_an_input_are_known_beforehand(tmp_path, name, rows):
    breaks = "" if name == "a.txt" else "\n"
    posts, path = pd.DataFrame({"text": [f"post {row}{breaks * (row % 3)}." for row in range(rows)]}), tmp_path / name
    if name == "a.txt":
        path.write_text("\n".join(posts.text) + "\n")
    elif name == "a.parquet":
        posts.to_parquet(path)
    elif "json" in name:
        posts.to_json(path, orient="records", lines=name == "a.jsonl")
    else:
        posts.to_csv(path)
    assert row_count.expected_rows(path, ReadOptions()) == pytest.approx(rows, rel=0.001)


def test_the_rows_of_a_large_input_are_estimated_from_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(row_count, "MOST_BLOCKS", 2)
    monkeypatch.setattr(row_count, "MOST_FILES", 2)
    lines = "".join(f"{number} {number}\n" for number in np.random.default_rng(0).integers(2**60, size=150_000))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(lines.encode(), 1))
    assert row_count.expected_rows(tmp_path / "a.txt.gz", ReadOptions()) == pytest.approx(150_000, rel=0.1)
    (tmp_path / "days").mkdir()
    for day in range(7):
        (tmp_path / "days" / f"day{day}.csv").write_text("text\n" + "a post\n" * 10)
    assert row_count.expected_rows(tmp_path / "days", ReadOptions()) == 70
    assert row_count.expected_rows(tmp_path / "days", ReadOptions(languages=("eng",))) is None


def test_counting_never_ends_a_job_or_repeats_a_note(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "QUIET", 0)
    monkeypatch.setattr(progress, "STEADY", 0)
    (tmp_path / "titled.csv").write_text("Exported,2024\ntext,polarization\n" + "bal,1\n" * 9)
    assert len(predicted(run, tmp_path / "titled.csv")) == 9
    assert sum("header of" in message for message in caplog.messages) == 1
    assert row_count.expected_rows(tmp_path / "titled.csv", ReadOptions(), ["polarization"]) == 9
    (tmp_path / "cut.parquet").write_text("text\nbal\n")
    assert row_count.expected_rows(tmp_path / "cut.parquet", ReadOptions()) is None
    assert row_count.expected_rows(tmp_path / "cut.parquet", ReadOptions(input_format="csv")) == 1


def test_progress_moves_within_a_chunk_and_shows_the_total(job, run, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    shown, show = [], progress.Progress.show
    monkeypatch.setattr(progress.Progress, "show", lambda own, done: shown.append(done) or show(own, done))
    predicted(run, job["data"] / "test" / "eng.csv", max_tokens_per_batch=40)
    assert len(shown) > 5 and shown[-2:] == [pytest.approx(30), 30] and shown[:-1] == sorted(shown[:-1])
    screen = capsys.readouterr().err
    assert "30/30 [00:00<00:00" in screen and "will take" not in screen


def test_a_long_job_says_how_long_and_names_a_command_that_works(job, run, tmp_path, monkeypatch, caplog):
    source = tmp_path / "new posts; all.csv"
    pd.DataFrame({"text": texts_of(polar_folder(tmp_path / "new", seed=1) / "train") * 2}).to_csv(source, index=False)
    clock = iter(range(0, 10**6, 100))
    with monkeypatch.context() as patched, caplog.at_level(logging.WARNING):
        patched.setattr(progress, "monotonic", lambda: next(clock))
        for name, value in (("WORTH_A_STUDENT", 0), ("STUDENT_TEXTS", 50), ("STUDENT_LAYERS", 2)):
            patched.setattr(progress, name, value)
        predicted(run, source, max_tokens_per_batch=100)
    (note,) = [message for message in caplog.messages if "rows a second" in message]
    assert "the remaining 6" in note and "will take about 78" in note and "minutes. On a CPU, --int8 is faster." in note

    scored, score = [], Predictor.score
    monkeypatch.setattr(Predictor, "score", lambda own, posts: scored.extend(posts.texts) or score(own, posts))
    given = {"DATA": job["data"], MINILM: job["model"], "runs/student": tmp_path / "student"}
    train.main([str(given.get(word, word)) for word in shlex.split(note.splitlines()[-1])[2:]])
    assert read(tmp_path / "student", "config")["num_hidden_layers"] == 2
    new = [text for text in scored if text in set(pd.read_csv(source).text)]
    assert len(new) == len(set(new)) == 50


def test_unlabelled_texts_are_sampled_alike_from_the_whole_of_a_long_file(job, tmp_path):
    texts = [f"post {number}" for number in range(30_000)]
    corpus, samples = load_corpus(TrainConfig(task=job["task"], data=str(job["data"]))), []
    for order in (texts, texts[::-1] * 2):
        (tmp_path / "posts.txt").write_text("\n".join(order))
        samples.append(sorted(read_unlabelled(str(tmp_path / "posts.txt"), corpus, ReadOptions(), 300).texts))
    assert samples[0] == samples[1] and len(set(samples[0])) == 300
    assert np.bincount([int(text[5:]) // 10_000 for text in samples[0]]).min() > 70


def test_the_recipe_counts_the_unlabelled_texts(job, run, tmp_path):
    (tmp_path / "posts.txt").write_text("\n".join(f"bal kon {number}" for number in range(30_000)))
    config = TrainConfig(task=job["task"], data=str(job["data"]), model=str(job["model"]), teacher=str(run))
    few, many = (
        TrainingPlan(own, load_corpus(config)).recipe
        for own in (config, replace(config, unlabelled=str(tmp_path / "posts.txt")))
    )
    assert many.num_train_epochs < few.num_train_epochs and many.tokens_per_step > few.tokens_per_step


def test_a_job_of_unknown_size_is_told_its_rate_once_it_is_long(monkeypatch, caplog):
    clock = iter([0, 100, 700, 800])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with progress.Progress(lambda: None) as own:
        for done in (10_000, 70_000, 80_000):
            own.show(done)
    assert caplog.messages == ["note: at 100 rows a second, a million rows take about 2.8 hours."]


@pytest.mark.parametrize("family", ["bert", "deberta-v2", "modernbert", "llama", "gpt2", "distilbert"])
def test_a_shortened_model_is_a_stock_one_with_the_first_layers(job, tmp_path, family):
    model = tiny_backbone(tmp_path / "model", family, num_hidden_layers=3)
    run = trained(tmp_path / "run", **job | {"model": model}, layers=2, max_steps=1, learning_rate=1e-9)
    whole = load_file(model / "model.safetensors")
    own = {name.partition(".")[2]: value for name, value in load_file(run / "model.safetensors").items()}
    assert all((".2." in name) == (name not in own) for name in whole if "pooler" not in name)
    for name in set(whole) & set(own):
        np.testing.assert_allclose(own[name], whole[name], atol=1e-6)
    texts = texts_of(job["data"] / "test")[:5]
    rows = transformers.pipeline("text-classification", str(run))(texts, top_k=None)
    wanted = [one["score"] for row in rows for one in row if one["label"] == "polarization"]
    table = pd.DataFrame(polarkit.load(run).predict(texts, scores=True))
    np.testing.assert_allclose(scores(table)[:, 0], wanted, atol=1e-4)


def test_a_probe_takes_a_shortened_backbone(job, tmp_path):
    run = trained(tmp_path / "run", **job | {"model": "probe"}, backbone=job["model"], layers=2)
    assert read(run / "backbone", "config")["num_hidden_layers"] == 2
    table = predicted(run, job["data"] / "test")
    np.testing.assert_allclose(table.prob_polarization, stored(run).prob_polarization, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 4}, "has only 3 layers"),
        ({"layers": 2, "lora": True}, "can't go with --lora"),
        ({"layers": 2, "model": "tfidf"}, "tfidf has none"),
        ({"layers": 2, "model": "auto"}, "give it to one model as --teacher"),
        ({"layers": 1, "model": "bart"}, "not one stack of layers"),
        ({"max_unlabelled_samples": 5}, "limits --unlabelled"),
    ],
)
def test_a_student_that_can_not_be_made_is_refused(job, tmp_path, options, message):
    if options.get("model") == "bart":
        options = options | {"model": tiny_backbone(tmp_path / "bart", "bart")}
    with pytest.raises(SystemExit, match=message):
        train.main(flags(**job | options, output_dir=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_large_weights_are_hashed_again_only_once_they_are_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "WORTH_REMEMBERING", 3)
    path, reads, digest = tmp_path / "weights", [], files._digest
    monkeypatch.setattr(files, "_digest", lambda own: reads.append(own) or digest(own))
    path.write_bytes(b"first")
    first, stamp = files.content_hash(tmp_path, [path]), path.stat()
    files._remembered_digest.cache_clear()
    assert files.content_hash(tmp_path, [path]) == first and len(reads) == 1
    # Longer than a tick of the clock that stamps files.
    time.sleep(0.05)
    path.write_bytes(b"other")
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    changed = files.content_hash(tmp_path, [path])
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(path / "no folder"))
    files._remembered_digest.cache_clear()
    assert first != changed == files.content_hash(tmp_path, [path])
