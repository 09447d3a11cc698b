"""Layouts, labels, splits and the data check."""

import argparse
import csv
import functools
import http.server
import json
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROOT
from hub_server import hub  # noqa: F401
from running import stored, trained

from polarkit.data.check import describe
from polarkit.data.corpus import load_corpus, read_unlabelled
from polarkit.data.posts import Posts, concatenate
from polarkit.data.sources import read_posts, stream_posts
from polarkit.data.splits import assign_folds, stratify
from polarkit.errors import UserError
from polarkit.settings.config import DataOptions, ReadOptions
from polarkit.settings.flags import add_flags, config_from
from polarkit.shared_tasks.polar import CREDIT
from polarkit.tasks import TASKS

POLAR = TASKS["polar"]
POLAR_TASKS = ("polar", "polardetect", "polartype", "polarmanifest")
NAN = np.nan


def options_of(*words):
    parser = argparse.ArgumentParser()
    add_flags(parser, DataOptions)
    return config_from(parser.parse_args(list(map(str, words))), DataOptions)


def load(data, *flags):
    return load_corpus(options_of(*(["--data", data] if data else []), *flags))


def write(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def polar(folder, splits=("train", "dev", "test"), task=POLAR, blank=()):
    for split in splits:
        for lang in ("eng", "ita", "spa"):
            kept = [i for i in POLAR.columns(task.labels) if lang != "ita" or i < 6]
            rng = random.Random(split + lang)
            rows = [["id", "text", *(POLAR.labels[i] for i in kept)]]
            for n in range(60 if split == "train" else 20):
                labels = [n % 2, *(int(n % 2 and rng.random() < 0.4) for _ in range(11))]
                cells = ["" if split in blank else labels[i] for i in kept]
                rows.append([f"{lang}_{split}_{n}", f"{split} post\n{n} in {lang}", *cells])
            if kept:
                write(folder / split / f"{lang}.csv", *rows)
    return folder


def competition(folder, **options):
    for part in POLAR.subtasks:
        polar(folder / f"subtask{part.number}", task=part, **options)
    return folder


def labelled(tmp_path, cells, *flags):
    """The task, and gold in the file's order, for one column of labels."""
    rows = [[f"post {n}", cell] for n, cell in enumerate(cells * 3)]
    path = write(tmp_path / "posts.csv", ["text", "tag"], *rows)
    task = load(path, "--labels", "tag", *flags).task
    return task, read_posts(str(path), task, options_of(*flags)).gold[: len(cells)]


@pytest.mark.parametrize("task", POLAR_TASKS)
def test_both_polar_layouts_give_the_same_corpus(tmp_path, task):
    public, official = polar(tmp_path / "public"), competition(tmp_path / "official")
    corpus = load(public, "--task", task)
    assert corpus.fingerprint == load(official, "--task", task).fingerprint
    assert (len(corpus.train), len(corpus.validation)) == (120 if task == "polarmanifest" else 180, 60)
    italian = corpus.test.gold[corpus.test.langs == "ita"]
    assert np.isnan(italian).all(axis=0).tolist() == [label in POLAR.labels[6:] for label in corpus.task.labels]
    streamed = concatenate([posts for posts, _ in stream_posts(str(official), corpus.task, ReadOptions())])
    np.testing.assert_array_equal(streamed.gold, corpus.test.gold[np.isin(corpus.test.ids, streamed.ids)])


def test_polar_tasks_share_splits_samples_and_folds(tmp_path):
    data = competition(tmp_path, blank=("dev", "test"))
    flags = ("--max_train_samples", 90, "--max_eval_samples", 20)
    joint, *singles = (load(data, "--task", task, *flags) for task in POLAR_TASKS)
    assert (len(joint.train), len(joint.validation), len(joint.test)) == (90, 20, 20)
    assert set(joint.validation.langs) == {"eng", "ita", "spa"} and np.isnan(joint.test.gold).all()
    for single in singles:
        assert single.validation.ids.tolist() == joint.validation.ids.tolist()
        assert single.test.ids.tolist() == joint.test.ids.tolist()
        for pool in (lambda c: c.train, lambda c: concatenate([c.train, c.validation])):
            ours, theirs = (set(zip(pool(c).ids, c.folds(pool(c), 3), strict=True)) for c in (single, joint))
            assert ours <= theirs


def test_polar_faults(tmp_path):
    data = polar(tmp_path / "a")
    assert set(load(data, "--task", "polar", "--languages", "ES").test.langs) == {"spa"}
    with pytest.raises(UserError, match="no rows in fra"):
        load(data, "--task", "polar", "--languages", "eng,fra")
    with pytest.raises(UserError, match="no training row with both a text and a value in stereotype"):
        load(data, "--task", "polarmanifest", "--languages", "ita")
    write(data / "train" / "eng.csv", ["id", "text", "polarization"], ["a", "x", 1], ["b", "y", 0.5])
    with pytest.raises(UserError, match=r"eng.csv, line 3, column 'polarization': '0.5' is not 0 or 1"):
        load(data, "--task", "polardetect")
    with pytest.raises(UserError, match=r"eng.csv has no column 'political'"):
        load(data, "--task", "polartype")
    shutil.rmtree(competition(tmp_path / "b") / "subtask2")
    with pytest.raises(UserError, match="no folder subtask2"):
        load(tmp_path / "b", "--task", "polar")
    with pytest.raises(UserError, match="does not exist"):
        load("data/posts.csv", "--task", "polar")


def test_the_archive_is_downloaded_once(tmp_path, monkeypatch):
    config = pytest.importorskip("datasets").config
    monkeypatch.setattr(config, "DOWNLOADED_DATASETS_PATH", tmp_path / "cache")
    monkeypatch.setattr(config, "EXTRACTED_DATASETS_PATH", tmp_path / "cache" / "extracted")
    monkeypatch.setattr(config, "HF_HUB_OFFLINE", False)
    data = polar(tmp_path / "source" / "data-public-43789fd")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("POLARKIT_POLAR_URL", f"http://127.0.0.1:{server.server_port}/polar.zip")
        with pytest.raises(UserError, match=r"Could not download.*--data DIR"):
            load(None, "--task", "polar")
        (tmp_path / "polar.zip").write_text("<html>Log in to use this network</html>")
        with pytest.raises(UserError, match=r"did not give the POLAR archive.*--data DIR"):
            load(None, "--task", "polar")
        shutil.make_archive(str(tmp_path / "polar"), "zip", data.parent)
        fingerprint = load(None, "--task", "polar").fingerprint
        server.shutdown()
    assert load(None, "--task", "polar").fingerprint == fingerprint == load(data, "--task", "polar").fingerprint


def test_a_hub_dataset_with_class_labels(tmp_path, hub):  # noqa: F811
    features = {"info": {"features": {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}}}
    files = {"README.md": b"Reviews"}
    for split, labels in (("train", [0, 1] * 10), ("test", [-1, -1])):
        table = pa.table({"sentence": [f"{split} {n}" for n in range(len(labels))], "label": labels})
        pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), tmp_path / "shard")
        files[f"data/{split}-00000-of-00001.parquet"] = (tmp_path / "shard").read_bytes()
    hub.add("someone/reviews", files, kind="dataset")
    corpus = load("someone/reviews", "--labels", "label")
    assert (corpus.task.label_type, corpus.task.labels) == ("exclusive", ("neg", "pos"))
    assert corpus.train.gold[:, 1].tolist() == [int(text.split()[1]) % 2 for text in corpus.train.texts]
    assert len(corpus.test) == 2 and np.isnan(corpus.test.gold).all()


@pytest.mark.parametrize("task", ["stereotype", "implicitness"])
@pytest.mark.parametrize("layout", ["csv", "parquet"])
def test_a_hub_dataset_in_the_columns_of_detests_trains_by_id(tmp_path, hub, task, layout):  # noqa: F811
    sample = ROOT / "examples" / "detests-sample"
    files = {file.name: file.read_bytes() for file in sample.glob("*.csv")}
    if layout == "parquet":
        tables = {name: pd.read_csv(sample / f"{name}.csv").to_parquet() for name in ("train", "test")}
        files = {f"data/{name}-00000-of-00001.parquet": table for name, table in tables.items()}
    hub.add("CLiC-UB/DETESTS-Dis", files, kind="dataset")
    options = {"task": task, "model": "tfidf", "text_preparation": "context"}
    by_id = trained(tmp_path / "by id", data="CLiC-UB/DETESTS-Dis", **options)
    pd.testing.assert_frame_equal(stored(by_id), stored(trained(tmp_path / "local", data=sample, **options)))


def test_a_dataset_card_names_the_splits_and_configurations(tmp_path):
    for size, name in enumerate(("a", "b", "more/c", "train"), 4):
        write(tmp_path / "set" / f"{name}.csv", ["text", "x"], *([f"{name} {n}", n % 2] for n in range(size)))
    write(tmp_path / "outside.csv", ["text", "x"], ["a", 0], ["b", 1])
    named = {"train": "a.csv", "dev": ["b.csv"], "test": "more/**"}
    configs = [
        {"config_name": "main", "data_files": [{"split": split, "path": path} for split, path in named.items()]},
        {"config_name": "whole", "data_files": "train.csv"},
        {"config_name": "stray", "data_files": "../outside.csv"},
        {"config_name": "odd", "data_files": [{"split": "train"}]},
    ]
    (tmp_path / "set" / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")

    def sizes(*flags):
        corpus = load(tmp_path / "set", "--labels", "x", *flags)
        return len(corpus.train), len(corpus.validation), len(corpus.test)

    assert sizes("--dataset_config_name", "main") == (4, 5, 6)
    assert sum(sizes("--dataset_config_name", "whole")) == 7
    assert len(read_posts(str(tmp_path / "set"), None, ReadOptions(dataset_config_name="main"))) == 6
    for name, message in {"": "configurations main, whole", "stray": "no table", "odd": "can't be read"}.items():
        with pytest.raises(UserError, match=message):
            sizes("--dataset_config_name", name)


@pytest.mark.parametrize("clash", ["id", "prob_en"])
def test_a_class_cannot_take_the_name_of_a_prediction_column(tmp_path, clash):
    path = write(tmp_path / "a.csv", ["text", "code"], *([f"post {n}", ("en", clash)[n % 2]] for n in range(20)))
    with pytest.raises(UserError, match=f"column 'code': a label can't be named '{clash}'"):
        load(path, "--labels", "code")


def test_a_class_is_the_same_however_its_accent_is_stored(tmp_path):
    classes = ("caf\u00e9", "caf\u00e9", "cafe\u0301", "tea")
    path = write(tmp_path / "a.csv", ["text", "drink"], *([f"post {n}", classes[n % 4]] for n in range(20)))
    assert load(path, "--labels", "drink").task.labels == ("caf\u00e9", "tea")


def test_split_names_in_files_and_in_a_column(tmp_path, caplog):
    for size, name in enumerate(("MyDATAtrain", "posts_valid", "test", "test_predictions", "protest"), 2):
        write(tmp_path / "a" / f"{name}.csv", ["text", "x"], *([f"{name} {n}", n % 2] for n in range(size)))
    corpus = load(tmp_path / "a", "--labels", "x")
    assert (len(corpus.train), len(corpus.validation), len(corpus.test)) == (2, 3, 4)
    assert "protest.csv, test_predictions.csv" in caplog.text

    rows = [["text", "x", "Split"], ["a", 0, "train"], ["b", 1, "dev"], ["c", 1, "Train"], ["d", 0, "test"]]
    corpus = load(write(tmp_path / "b.csv", *rows), "--labels", "x")
    assert ["".join(posts.texts) for posts in (corpus.train, corpus.validation, corpus.test)] == ["ac", "b", "d"]
    with pytest.raises(UserError, match="line 6, column 'split'"):
        load(write(tmp_path / "b.csv", *rows, ["e", 0, "tset"]), "--labels", "x")


@pytest.mark.parametrize(
    ("cells", "flags", "kind", "labels", "gold"),
    [
        (["1.0", "no", "TRUE", "0,4", "", "NA"], [], "binary", ("tag",), [[1], [0], [1], [0], [NAN], [NAN]]),
        (
            ["spam", "ham", "Spam ", "spam", ""],
            [],
            "exclusive",
            ("ham", "spam"),
            [[0, 1], [1, 0], [0, 1], [0, 1], [NAN] * 2],
        ),
        (["Health, safety", "none"], [], "exclusive", ("Health, safety", "none"), [[1, 0], [0, 1]]),
        (["a; b", "b", "none", ""], [], "independent", ("a", "b"), [[1, 1], [0, 1], [0, 0], [NAN] * 2]),
        (['["a", "b, c"]', "['a' 'b, c']", "[]"], [], "independent", ("a", "b, c"), [[1, 1], [1, 1], [0, 0]]),
        (["0", "1", "2.0"], ["--label_format", "classes"], "exclusive", ("0", "1", "2"), np.eye(3)),
    ],
)
def test_one_label_column(tmp_path, cells, flags, kind, labels, gold):
    task, found = labelled(tmp_path, cells, *flags)
    assert (task.label_type, task.labels) == (kind, labels)
    np.testing.assert_array_equal(found, gold)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["0", "1", "2"], "line 4, column 'tag': '2'.*--label_format classes"),
        (["yes", "no", "mabye"], "line 4, column 'tag': 'mabye'"),
        (["spam", ""], "no two classes"),
        ([f"class {n}" for n in range(1001)], "limit of 1,000 labels"),
    ],
)
def test_doubtful_label_columns_are_refused(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        labelled(tmp_path, cells)


def test_blanks_can_be_declared_negative(tmp_path):
    rows = [[f"post {n}", "a; b" if n % 4 == 0 else "a" * (n % 4 == 1), "1" * (n % 2)] for n in range(20)]
    path = write(tmp_path / "a.csv", ["text", "tags", "flag"], *rows)
    for column in ("tags", "flag"):
        corpus = load(path, "--labels", column, "--blank_is_zero")
        gold = concatenate([corpus.train, corpus.validation]).gold
        assert (gold == 0).all(axis=1).sum() == 10 and len(gold) == 20
    assert "--blank_is_zero" in describe(load(path, "--labels", "tags"))


def test_annotators_columns_become_soft_labels(tmp_path):
    header = ["text", "Annotator1_rude", "Annotator2_rude", "Annotator1_rude_word"]
    path = write(tmp_path / "a.csv", header, ["a", 1, "", 0], ["b", "1, 0", 0, 1], ["c", 0, 0, 1], ["d", 1, 1, 0])
    posts = read_posts(str(path), load(path, "--labels", "rude").task, ReadOptions())
    assert posts.soft[:, 0].tolist() == [1, 0.25, 0, 1] and posts.gold[:, 0].tolist() == [1, 0, 0, 1]
    with pytest.raises(UserError, match=r"no column 'rudeness'.*under the names: rude, rude_word"):
        load(path, "--labels", "rudeness")


def test_detests_layout(tmp_path):
    header = ["source", "id", "comment_id", "text", "level1", "level2", "level3", "level4"]
    header += [name + end for name in ("stereotype", "implicit") for end in ("_a1", "_a2", "_a3", "", "_soft")]
    none, some = [0, 0, 0, 0, 0.0474], [1, 0, 1, 1, 0.7311]
    rows = []
    for t in range(12):
        rows += [
            ["d", f"a{t}_01", f"a{t}", f"A{t}.", 0, 0, 0, "news", *none, *none],
            ["d", f"a{t}_02", f"a{t}", f"B{t}.", f"a{t}_01", 0, 0, "news", *some, *some],
            ["d", f"b{t}_01", f"b{t}", f"C{t}.", 0, f"a{t}", f"a{t}", "news", *some, *none],
            ["d", f"c{t}_01", f"c{t}", f"D{t}.", "lost", "gone" + str(t), f"a{t}", "news", *none, *none],
        ]
        rows[-1][4] += str(t)
    path = write(tmp_path / "train.csv", header, *rows)
    write(tmp_path / "test.csv", header[:8], *(row[:8] for row in rows[:4]))
    write(tmp_path / "level4.csv", ["id", "text"], ["news", "An article."])
    task = TASKS["implicitness"]
    posts = concatenate([p for p, _ in stream_posts(str(path), task, ReadOptions(), context=True, rows_per_chunk=1)])
    assert posts.before[:4].tolist() == ["", "A0.", "A0. B0.", ""]
    assert posts.after[:4].tolist() == ["", "", "A0. B0.", "A0. B0."]
    assert posts.gold[:3].tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0]]
    np.testing.assert_allclose(posts.soft[:3], [[0, 0, 1], [4 / 9, 2 / 9, 1 / 3], [0, 2 / 3, 1 / 3]], atol=1e-6)

    corpus = load(tmp_path, "--task", "stereotype")
    threads = [{text[1:] for text in split.texts} for split in (corpus.train, corpus.validation)]
    assert threads[1] and not threads[0] & threads[1]
    np.testing.assert_allclose(np.unique(corpus.train.soft), [0, 2 / 3])
    assert corpus.test.before[1] == "A0." and np.isnan(corpus.test.gold).all()


def random_posts(rng, size, groups=None, texts=None):
    names = np.array([f"p{n}" for n in range(size)], object)
    langs = rng.choice(np.array(["eng", "spa", "zho"], object), size, p=[0.6, 0.3, 0.1])
    gold = (rng.random((size, 4)) < [0.5, 0.2, 0.05, 0.02]).astype(np.float32)
    return Posts(names, langs, names if texts is None else texts, gold, groups=groups)


@pytest.mark.parametrize("seed", range(20))
def test_folds_keep_relatives_together_whatever_the_order(seed):
    rng = np.random.default_rng(seed)
    size, k = rng.integers(40, 400), rng.integers(2, 6)
    twins, groups = rng.integers(0, 3 * size, size), rng.integers(0, size, size)
    texts = np.array([rng.choice(["Post {}", "post  {} "]).format(n) for n in twins], object)
    posts = random_posts(rng, size, np.array([f"g{n}" if n % 3 else "" for n in groups], object), texts)
    folds = assign_folds(posts, k)
    assert set(folds) == set(range(k))
    for ties, kept in ((twins, twins >= 0), (groups, groups % 3 > 0)):
        assert len(set(zip(ties[kept], folds[kept], strict=True))) == len(set(ties[kept]))
    order = rng.permutation(size)
    np.testing.assert_array_equal(assign_folds(posts.take(order), k), folds[order])


def test_stratification_is_as_even_as_the_reference_package():
    reference = pytest.importorskip("iterstrat.ml_stratifiers")
    posts = random_posts(np.random.default_rng(0), 3000)
    langs = posts.langs[:, None] == np.unique(posts.langs)
    cells = (langs[:, :, None] * posts.gold[:, None, :]).reshape(len(posts), -1)
    splitter = reference.MultilabelStratifiedShuffleSplit(1, test_size=0.15, random_state=0)
    theirs = next(splitter.split(posts.gold, np.hstack([posts.gold, langs])))[1]
    ours = np.flatnonzero(stratify(posts, [0.85, 0.15]))
    errors = [np.abs(cells[rows].sum(axis=0) - 0.15 * cells.sum(axis=0)) for rows in (ours, theirs)]
    assert abs(len(ours) - 450) <= 1 and errors[0].max() <= 1.5 and errors[0].sum() <= errors[1].sum()


def test_a_single_file_is_split_with_groups_together(tmp_path):
    rows = [[f"post {n}", n % 2, "big" if n < 100 else n // 2, "same"] for n in range(200)]
    path = write(tmp_path / "a.csv", ["text", "x", "author", "site"], *rows)
    corpus = load(path, "--labels", "x", "--group_column", "author", "--test_share", 0.2)
    splits = corpus.train, corpus.validation, corpus.test
    assert [len(posts) for posts in splits] == [130, 30, 40]
    assert sum(len(set(posts.groups)) for posts in splits) == 51
    with pytest.raises(UserError, match="finer --group_column"):
        load(path, "--labels", "x", "--group_column", "site")


def test_extra_rows_never_give_away_held_out_rows(tmp_path):
    header = ["id", "text", "x"]
    write(tmp_path / "d" / "train.csv", header, ["a", "A", 0], ["b", "B", 1], ["twin", "v", 1], ["c", "C", 1])
    write(tmp_path / "d" / "dev.csv", header, ["v", "V", 1], ["w", "W", 0])
    sources = ["a", "b", "twin", "v", "w"]
    rows = [*([f"{name}-de", f"{name} auf Deutsch", 1, name] for name in sources), ["copy", "w", 0, ""]]
    extra = write(tmp_path / "extra.csv", [*header, "source_id"], *rows)
    corpus = load(tmp_path / "d", "--labels", "x", "--extra_train", extra, "--max_eval_samples", 1)
    own, held_out = corpus.train.take(np.array([0, 3])), corpus.train.take(np.array([1]))
    assert corpus.training_rows(own, held_out).ids.tolist() == ["a", "c", "a-de"]
    assert corpus.fingerprint != load(tmp_path / "d", "--labels", "x", "--max_eval_samples", 1).fingerprint


def test_the_data_check_counts_and_shows_no_text(tmp_path):
    header = ["id", "lang", "text", "rude", "rare"]
    train = [[1, "en", "secret", 1, 0], [2, "en", "Secret", 0, 0], [3, "es", "b", 1, 0], [4, "es", "b", 1, ""]]
    write(tmp_path / "train.csv", header, *train, [5, "en", "", 1, 0], [6, "en", "c", "", ""])
    write(tmp_path / "dev.csv", header, [7, "en", "secret", 1, 0], [8, "en", "", 0, 0])
    report = " ".join(describe(load(tmp_path, "--labels", "rude,rare"), {"train": 1, "validation": 0}).split())
    for expected in (
        "4 train, 2 validation",
        "eng 2 2 50.0% 0.0% spa 2 0 100.0% 0.0%",
        "1 train rows with no text",
        "1 train rows with no known label",
        "train 2, with 1 contradictory texts (such as id 1)",
        "1 validation texts are also in train",
        "nothing can be learnt for: rare",
        "--max_length: 1 train (25.0%).",
    ):
        assert expected in report
    assert "secret" not in report.lower()
    with pytest.raises(UserError, match="nothing to learn"):
        describe(load(tmp_path, "--labels", "rare"))


def test_real_polar(shared_data):
    corpus = load(shared_data / "polar", "--task", "polarmanifest", "--max_eval_samples", 22)
    assert len(corpus.train) == 73_681 - 11_962 and len(set(corpus.validation.langs)) == 22
    assert corpus.credit == CREDIT


def test_a_folder_that_is_opened_twice_is_remarked_on_once(tmp_path, caplog):
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv").write_text(f"text\n{split}\n")
    assert [read_posts(str(tmp_path), None, ReadOptions()).texts[0] for _ in range(2)] == ["test"] * 2
    assert caplog.text.count("Reading test") == 1


def test_unlabelled_texts_keep_their_context_and_may_lie_in_the_competitions_layout(tmp_path):
    sample = Path(__file__).parent.parent / "examples" / "detests-sample"
    corpus = load(polar(tmp_path / "public"), "--task", "polardetect")
    wanted = read_posts(str(sample / "test.csv"), None, ReadOptions())
    assert wanted.before.any()
    found = read_unlabelled(str(sample / "test.csv"), corpus, ReadOptions())
    assert found.column("before").tolist() == wanted.before.tolist()
    found = read_unlabelled(str(competition(tmp_path / "official")), corpus, ReadOptions())
    assert found.texts.tolist() == corpus.test.texts.tolist()
