"""Nested JSON, exports, archives and files without a header. test_cases.py has the published examples of each."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from test_cases import advised, refusal, summary
from test_data_corpus import load, write
from test_data_files import save, streamed

from polarkit.data import archives
from polarkit.data.formats import ROWS_PER_CHUNK
from polarkit.data.posts import concatenate
from polarkit.data.sources import read_posts
from polarkit.settings.config import ReadOptions

POSTS = [{"id": "a", "text": "one"}, {"id": "b", "text": "two"}]
FRAME = pd.DataFrame(POSTS)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def ids_and_texts(path, **options):
    posts = concatenate(streamed(str(path), ReadOptions(**options), rows_per_chunk=1))
    return list(zip(posts.ids, posts.texts, strict=True))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (json.dumps({"a": {"text": "one"}, "b": {"text": "two"}}), {}),
        (FRAME.to_json(), {}),
        (FRAME.to_json(orient="index", indent=1), {}),
        (FRAME.to_json(orient="table"), {}),
        (json.dumps(FRAME.to_dict("list")), {}),
        (lines({"meta": {}}, {"data": POSTS[:1], "includes": {"tweets": POSTS}}, {"data": POSTS[1:]}), {}),
        (
            json.dumps({"id": 9, "chats": {"list": [{"messages": [post]} for post in POSTS]}}),
            {"text_column": "chats.list.messages.text"},
        ),
        (lines({"id": 9, "text": "a title", "replies": POSTS}), {"text_column": "replies.text"}),
        (lines(*({"post": post} for post in POSTS)), {"text_column": "post.text", "id_column": "post.id"}),
        (lines(*({"id": post["id"], "turns": ["x", post["text"]]} for post in POSTS)), {"text_column": "turns.1"}),
        (
            lines(*({"id": post["id"], "text": json.dumps({"user": post["text"]})} for post in POSTS)),
            {"text_column": "text.user"},
        ),
        (lines(*({"id": post["id"], "a.b": {"c": post["text"]}} for post in POSTS)), {"text_column": "a.b.c"}),
    ],
)
def test_json_layouts(tmp_path, content, options):
    assert ids_and_texts(save(tmp_path, content, "posts.json"), **options) == [("a", "one"), ("b", "two")]


def test_a_path_leads_into_parquet_and_into_json_in_a_csv_cell(tmp_path):
    frame = pd.DataFrame({"post": POSTS})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    for name in ("a.parquet", "a.csv"):
        assert "one of: post.id, post.text" in refusal(lambda name=name: ids_and_texts(tmp_path / name))
        assert ids_and_texts(tmp_path / name, text_column="post.text", id_column="post.id") == [
            ("a", "one"),
            ("b", "two"),
        ]


def test_the_path_of_a_nested_text_is_advised_and_a_misspelt_one_refused(tmp_path, caplog):
    path = save(tmp_path, lines(*({"id": post["id"], "item": post} for post in POSTS), {"id": "c"}), "a.jsonl")
    _, column = advised(refusal(lambda: ids_and_texts(path)), "--text_column")
    assert ids_and_texts(path, text_column=column) == [("a", "one"), ("b", "two"), ("c", "")]
    assert "have no item.text" in caplog.text
    assert "no column 'item.txt'. Its columns are: item.text" in refusal(
        lambda: ids_and_texts(path, text_column="item.txt")
    )


def test_two_lists_of_posts_are_asked_about(tmp_path):
    path = save(tmp_path, json.dumps({"train": POSTS, "test": POSTS[:1]}), "a.json")
    assert "any of: train.text, test.text" in refusal(lambda: ids_and_texts(path))
    assert ids_and_texts(path, text_column="test.text") == [("a", "one")]


def test_a_post_that_is_json_stays_a_post_but_a_column_of_token_lists_is_joined(tmp_path):
    texts = ['{"a": 1}', "plain", '["b"]', "more", "[sic] yes"]
    assert (
        read_posts(str(write(tmp_path / "a.csv", ["text"], *zip(texts))), None, ReadOptions()).texts.tolist() == texts
    )
    tokens = write(tmp_path / "b.csv", ["text"], [["it's", "two"]], [["x"]])
    assert read_posts(str(tokens), None, ReadOptions()).texts.tolist() == ["it's two", "x"]


def test_label_studios_exports_of_several_choices_agree(tmp_path):
    chosen = [["food, drink"], ["food, drink", "sport"], [], ["travel, far"], None] * 3

    def result(own):
        span = {"from_name": "x", "type": "labels", "value": {"start": 0, "end": 2, "labels": ["PER"]}}
        return [span, *[{"from_name": "topic", "type": "choices", "value": {"choices": own}}] * bool(own)]

    tasks = [
        {"id": n, "data": {"text": f"post {n}"}, "annotations": [] if own is None else [{"result": result(own)}]}
        for n, own in enumerate(chosen)
    ]
    cells = [own[0] if len(own or ()) == 1 else json.dumps({"choices": own}) if own else "" for own in chosen]
    rows = [["" if chosen[n] is None else n + 1, 1, n, f"post {n}", cell] for n, cell in enumerate(cells)]
    table = write(tmp_path / "a.csv", ["annotation_id", "annotator", "id", "text", "topic"], *rows)
    for path in (save(tmp_path, json.dumps(tasks), "a.json"), table):
        wanted = ("independent", 12, {"food, drink": 6, "sport": 3, "travel, far": 3})
        assert summary(load(path, "--labels", "topic")) == wanted


def test_doccanos_zip_loads_as_it_is(tmp_path):
    labels = [["rude"], ["calm"], []] * 4
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        records = ({"id": n, "text": f"post {n}", "label": own, "Comments": []} for n, own in enumerate(labels))
        archive.writestr("admin.jsonl", lines(*records))
    assert summary(load(tmp_path / "export.zip", "--labels", "label")) == ("exclusive", 8, {"calm": 4, "rude": 4})


def test_prodigys_one_label_is_learnt_from_its_answers_as_the_note_says(tmp_path, caplog):
    answers = ["accept", "reject", "reject", "ignore"] * 3
    path = save(
        tmp_path,
        lines(*({"text": f"post {n}", "label": "RUDE", "answer": own} for n, own in enumerate(answers))),
        "a.jsonl",
    )
    assert "no two classes" in refusal(lambda: load(path, "--labels", "label"))
    words = [*advised(caplog.text, "--labels"), *advised(caplog.text, "--unknown_values")]
    assert summary(load(path, *words)) == ("exclusive", 9, {"accept": 3, "reject": 6})


def test_a_cell_cannot_name_a_text_file_in_another_folder(tmp_path):
    (tmp_path / "set" / "texts").mkdir(parents=True)
    (tmp_path / "private.txt").write_text("a secret")
    path = write(tmp_path / "set" / "labels.csv", ["name", "x"], ["../../private", 1], [tmp_path / "private", 0])
    assert "no column 'text'" in refusal(lambda: load(path, "--labels", "x"))


def long_window(content):
    """As Pushshift wrote its dumps: streamed, so that the frame asks for its whole window."""
    packer = archives.zstd.ZstdCompressor(options={archives.zstd.CompressionParameter.window_log: 31})
    return packer.compress(content) + packer.flush()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [(".gz", gzip.compress), (".zst", long_window), (".bz2", bz2.compress), (".xz", lzma.compress)],
)
def test_a_compressed_file_is_read_whole_or_refused(tmp_path, suffix, compress):
    content = b"".join(compress(lines(post).encode()) for post in POSTS)
    for name in (f"a.jsonl{suffix}", f"RC_2020-01{suffix}"):
        assert ids_and_texts(save(tmp_path, content, name)) == [("a", "one"), ("b", "two")]
    assert "cut off or damaged" in refusal(lambda: ids_and_texts(save(tmp_path, content[:-5], f"b.jsonl{suffix}")))


def test_a_zip_that_is_damaged_or_too_large_is_refused(tmp_path, monkeypatch):
    assert "cannot be unzipped" in refusal(lambda: ids_and_texts(save(tmp_path, "no zip", "a.zip")))
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("a.jsonl", lines(*POSTS))
    monkeypatch.setattr(archives, "MAX_UNZIPPED_BYTES", 10)
    assert "Unzip it, and give the folder" in refusal(lambda: ids_and_texts(tmp_path / "b.zip"))


@pytest.mark.parametrize(
    "content", ['a\tone, two\nb\t"x"\n', "a;one, two\nb;x\n", 'ID,Text\na,"one, two"\nb,x\n', '\na,"one, two"\nb,x']
)
def test_column_names_stand_in_for_a_header(tmp_path, monkeypatch, content):
    wanted = [("a", "one, two"), ("b", "x")]
    assert ids_and_texts(save(tmp_path, content, "a.txt"), column_names=("id", "text")) == wanted
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert ids_and_texts("-", column_names=("id", "text")) == wanted
    assert "--column_names has 4" in refusal(lambda: ids_and_texts(tmp_path / "a.txt", column_names=tuple("abcd")))


def test_a_workbook_without_a_header(tmp_path):
    pd.DataFrame([[7, "one post", 1], [8, "two posts", 1], [9, "a third", 0]]).to_excel(
        tmp_path / "a.xlsx", header=False, index=False
    )
    _, names = advised(refusal(lambda: ids_and_texts(tmp_path / "a.xlsx")), "--column_names")
    assert ids_and_texts(tmp_path / "a.xlsx", column_names=names.split(","))[0] == ("7", "one post")


def test_lines_that_all_hold_a_tab_may_be_texts_after_all(tmp_path):
    path = save(tmp_path, "me\tsaid so\nme\tsaid no\n", "a.txt")
    _, form = advised(refusal(lambda: ids_and_texts(path)), "--input_format")
    assert ids_and_texts(path, input_format=form)[0][1] == "me\tsaid so"


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (["0", "1"], "line 2, column 'split': '0' is not"),
        (["train", "train/test"], "line 3"),
        (["dev", "test"], "no row is for training"),
    ],
)
def test_a_split_column_that_cannot_be_understood_is_an_error(tmp_path, splits, message):
    rows = [[f"post {n}", n % 4 // 2, own] for n, own in enumerate(splits * 5)]
    assert message in refusal(lambda: load(write(tmp_path / "a.csv", ["text", "x", "split"], *rows), "--labels", "x"))
    corpus = load(write(tmp_path / "a.csv", ["text", "x", "part"], *rows), "--labels", "x")
    assert np.array_equal([len(corpus.train) + len(corpus.validation), len(corpus.test)], [10, 0])


def test_prodigys_question_for_each_label_gives_independent_labels(tmp_path):
    answers = [("accept", "accept"), ("reject", "accept"), ("reject", "ignore")] * 4
    records = (
        {"text": f"post {n}", "label": label, "answer": answer, "_annotator_id": "jo"}
        for n, own in enumerate(answers)
        for label, answer in zip(("RUDE", "SPAM"), own, strict=True)
    )
    corpus = load(save(tmp_path, lines(*records), "a.jsonl"), "--labels", "label")
    assert summary(corpus) == ("independent", 12, {"RUDE": 4, "SPAM": 8})
    assert np.isnan(concatenate([corpus.train, corpus.validation]).gold).sum(axis=0).tolist() == [0, 4]


def test_columns_that_only_resemble_an_export_are_left_alone(tmp_path):
    odd = {"data": {"text": "other"}, "annotations": [{"result": 1}]}
    records = ({"text": f"post {n}", "x": n % 2, "answer": "reject", **odd} for n in range(10))
    corpus = load(save(tmp_path, lines(*records), "a.jsonl"), "--labels", "x")
    assert summary(corpus) == ("binary", 10, {"x": 5}) and corpus.train.texts[0].startswith("post")


def test_a_whole_tweet_its_id_and_its_language_are_found_beside_the_text(tmp_path):
    cut = {"id": "a", "lang": "es", "text": "o…", "note_tweet": {"text": "one"}}
    passed_on = {
        "id": "b",
        "lang": "es",
        "text": "RT @x: t…",
        "retweeted_status": {"text": "tw…", "extended_tweet": {"full_text": "two"}},
    }
    for content in (lines({"data": cut}, {"data": passed_on}), lines({"data": [cut, passed_on]})):
        posts = read_posts(save(tmp_path, content, "a.jsonl"), None, ReadOptions(text_column="data.text"))
        assert [*posts.ids, *posts.texts, *posts.langs] == ["a", "b", "one", "two", "spa", "spa"]


def test_the_advised_path_of_a_text_in_pieces_is_that_of_the_whole(tmp_path):
    messages = [{"id": 1, "text": ["see ", {"type": "link", "text": "this"}]}, {"id": 2, "text": "two"}]
    path = save(tmp_path, json.dumps({"about": "", "chats": {"list": [{"messages": messages}]}}), "a.json")
    _, column = advised(refusal(lambda: ids_and_texts(path)), "--text_column")
    assert ids_and_texts(path, text_column=column) == [("1", "see this"), ("2", "two")]


def test_a_taxonomy_keeps_its_branches_apart_and_late_tasks_may_be_undone(tmp_path):
    paths = [[["Food", "Other"]], [["Sport", "Other"]]] * 4
    undone = [{"id": n, "data": {"text": f"post {n}"}, "annotations": []} for n in range(8, ROWS_PER_CHUNK + 20)]
    done = [
        {
            "id": n,
            "data": {"text": f"post {n}"},
            "annotations": [{"result": [{"from_name": "x", "value": {"taxonomy": own}}]}],
        }
        for n, own in enumerate(paths)
    ]
    flat = [{"id": task["id"], **task["data"]} for task in undone]
    flat += [
        {"id": n, "text": f"post {n}", "x": [{"taxonomy": own}], "annotator": 1, "annotation_id": n}
        for n, own in enumerate(paths)
    ]
    for tasks in (done + undone, flat):
        corpus = load(save(tmp_path, json.dumps(tasks), "a.json"), "--labels", "x")
        assert summary(corpus) == ("exclusive", 8, {"Food > Other": 4, "Sport > Other": 4})


def test_a_later_piece_of_a_file_is_read_as_the_first_was(tmp_path):
    path = write(tmp_path / "a.csv", ["text", "toxic"], ["plain", "1,1"], ['{"a": 1}', "0,1"])
    posts = concatenate(streamed(str(path), rows_per_chunk=1))
    assert posts.texts.tolist() == ["plain", '{"a": 1}'] and posts.soft.ravel().tolist() == [1, 0.5]


def test_other_refusals_name_their_cause(tmp_path):
    headed = write(tmp_path / "a.csv", ["tweet", "class"], ["one", "x"])
    assert "looks like a header" in refusal(lambda: ids_and_texts(headed, column_names=("text", "label")))
    wide = save(tmp_path, lines(*({"text": "a", f"key{n}": 1} for n in range(5001))), "b.jsonl")
    assert "over 5,000 different keys" in refusal(lambda: read_posts(wide, None, ReadOptions()))
    write(tmp_path / "set" / "a.csv", ["text"], ["one"])
    save(tmp_path / "set", json.dumps({"first": ["a"], "second": ["b"]}), "divisions.json")
    assert "give the file that does" in refusal(lambda: ids_and_texts(tmp_path / "set"))
