"""Annotators' votes give the same labels in every shape, and the right agreement."""

import json
from collections import Counter
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from polarkit.ensemble import ensemble
from running import read, stored, trained
from test_cases import advised, refusal
from test_data_corpus import labelled, load, write

from polarkit.data.agreement import krippendorff_alpha
from polarkit.data.check import describe
from polarkit.data.posts import concatenate

NAN = np.nan


def saved(folder, records, suffix):
    """The records of one post each get an id and a text."""
    records = [{"id": f"p{n}", "text": f"post number {n}", **own} for n, own in enumerate(records)]
    path = folder / f"posts{suffix}"
    if suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif suffix == ".json":
        path.write_text(json.dumps({record.pop("id"): record for record in records}, indent=1))
    elif suffix == ".parquet":
        pd.DataFrame(records).to_parquet(path)
    else:
        header = list(dict.fromkeys(key for record in records for key in record))
        write(path, header, *([record.get(key, "") for key in header] for record in records))
    return path


def in_one_cell(cell, suffix=".csv", name="votes", *words):
    return lambda folder, votes, names: [
        saved(folder, [{name: cell(own, names)} for own in votes], suffix),
        "--labels",
        name,
        *words,
    ]


def in_columns(column):
    def shape(folder, votes, names):
        records = [{column.format(n + 1): vote for n, vote in enumerate(own)} for own in votes]
        return [saved(folder, records, ".csv"), "--labels", "x"]

    return shape


def as_counts(folder, votes, names):
    counted = ["1"] if names == ["0", "1"] else names
    records = [{"raters": len(own), **{name: own.count(name) for name in counted}} for own in votes]
    return [saved(folder, records, ".csv"), "--labels", ",".join(counted), "--votes_out_of", "raters"]


def each_vote(votes):
    """In the order of the annotators, so that a post's rows lie far apart."""
    return sorted((rater, n, vote) for n, own in enumerate(votes) for rater, vote in enumerate(own))


def in_rows(ids):
    def shape(folder, votes, names):
        rows = [
            [ids(row, n), f"post number {n}", f"r{rater}", vote]
            for row, (rater, n, vote) in enumerate(each_vote(votes))
        ]
        return [
            write(folder / "posts.csv", ["id", "text", "who", "x"], *rows),
            "--labels",
            "x",
            "--annotator_column",
            "who",
        ]

    return shape


def as_doccano(folder, votes, names):
    for rater in range(max(map(len, votes))):
        path = saved(folder, [{"label": own[rater : rater + 1], "Comments": []} for own in votes], ".jsonl")
        # Each of these names is also a language's code.
        path.rename(folder / f"{['ben', 'dan', 'sam', 'tom', 'ann', 'bo'][rater]}.jsonl")
    return [folder, "--labels", "label"]


def as_label_studio(folder, votes, names):
    def annotation(vote, skipped=False):
        result = [{"from_name": "x", "to_name": "text", "type": "choices", "value": {"choices": [vote]}}]
        return {"completed_by": 1, "was_cancelled": skipped, "result": result}

    tasks = [
        {
            "id": n,
            "data": {"text": f"post number {n}"},
            "annotations": [*map(annotation, own), annotation(names[0], True)],
        }
        for n, own in enumerate(votes)
    ]
    (folder / "export.json").write_text(json.dumps(tasks))
    return [folder / "export.json", "--labels", "x"]


def as_label_studio_csv(folder, votes, names):
    rows = [[row, rater, n, vote, f"post number {n}"] for row, (rater, n, vote) in enumerate(each_vote(votes), 1)]
    return [write(folder / "export.csv", ["annotation_id", "annotator", "id", "x", "text"], *rows), "--labels", "x"]


SHAPES = {
    "JSON list": in_one_cell(lambda own, _: own, ".jsonl"),
    "Parquet list": in_one_cell(lambda own, _: own, ".parquet"),
    "Python list": in_one_cell(lambda own, _: str(own)),
    "NumPy list": in_one_cell(lambda own, _: str(np.array(own))),
    "commas": in_one_cell(lambda own, _: ",".join(own)),
    "semicolons": in_one_cell(lambda own, _: "; ".join(own)),
    "told": in_one_cell(lambda own, _: "|".join(own), ".csv", "x", "--label_format", "votes"),
    "own separator": in_one_cell(lambda own, _: "~".join(own), ".csv", "votes", "--label_separator", "~"),
    "abstentions": in_one_cell(lambda own, _: [*own, "-1"], ".jsonl", "votes", "--unknown_values", "-1"),
    "records": in_one_cell(lambda own, _: [{"label": v, "annotator_id": n} for n, v in enumerate(own)], ".json", "x"),
    "by annotator": in_one_cell(lambda own, _: {f"Ann{n}": v for n, v in enumerate(own)}, ".json", "x"),
    "object of counts": in_one_cell(lambda own, names: {name: own.count(name) for name in names}, ".jsonl"),
    "object of shares": in_one_cell(lambda own, names: {n: own.count(n) / len(own) for n in names}, ".csv", "x"),
    "voter columns": in_columns("x_a{}"),
    "voters first": in_columns("Annotator{}_x"),
    "numbered columns": in_columns("x_{}"),
    "counts": as_counts,
    "rows": in_rows(lambda row, post: post),
    "rows with their own ids": in_rows(lambda row, post: row),
    "rows without ids": in_rows(lambda row, post: ""),
    "doccano": as_doccano,
    "Label Studio": as_label_studio,
    "Label Studio CSV": as_label_studio_csv,
}


def alpha_by_pairs(votes):
    """Krippendorff's definition, from the coincidence of every pair of votes."""
    units = [own for own in votes if len(own) > 1]
    values = [vote for own in units for vote in own]
    within = sum(sum(a != b for a, b in permutations(own, 2)) / (len(own) - 1) for own in units)
    return 1 - within / (sum(a != b for a, b in permutations(values, 2)) / (len(values) - 1))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("shape", SHAPES)
def test_random_votes_read_back_alike_from_every_shape(tmp_path, shape, seed):
    random = np.random.default_rng(seed)
    names = [["0", "1"], ["calm", "rude"], ["calm", "odd one", "rude"]][seed % 3]
    counts = random.integers(1, 7, 40) if seed < 3 else np.full(40, seed - 1)
    votes = [random.choice(names, count, p=random.dirichlet(np.ones(len(names)))).tolist() for count in counts]
    corpus = load(*SHAPES[shape](tmp_path, votes, names))
    posts = concatenate([corpus.train, corpus.validation])
    posts = posts.take(np.argsort([int(text.split()[-1]) for text in posts.texts]))

    shares = np.array([[own.count(name) / len(own) for name in names] for own in votes])
    if names == ["0", "1"]:
        assert corpus.task.label_type == "binary"
        shares, gold = shares[:, 1:], shares[:, 1:] >= 0.5
    else:
        assert (corpus.task.label_type, corpus.task.labels) == ("exclusive", tuple(names))
        leads = shares == shares.max(axis=1, keepdims=True)
        gold = np.where(leads.sum(axis=1, keepdims=True) == 1, leads, NAN)
    np.testing.assert_allclose(posts.soft, shares, atol=1e-6)
    np.testing.assert_array_equal(posts.gold, gold)
    if shape != "object of shares":
        assert f"0 is chance): {alpha_by_pairs(votes):.3f}" in describe(corpus)


def test_alpha_is_that_of_krippendorffs_own_example():
    """From "Computing Krippendorff's Alpha-Reliability": four observers, twelve units, and some values missing."""
    observers = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]
    counts = [[Counter(unit)[value] for value in "12345"] for unit in zip(*observers, strict=True)]
    assert krippendorff_alpha(np.array(counts)) == pytest.approx(0.743, abs=5e-4)
    assert np.isnan(krippendorff_alpha(np.array([[3, 0], [2, 0]])))


def test_tied_classes_are_trained_on_and_not_scored(tmp_path, capsys):
    votes = [["a", "a"], ["b", "b"], ["a", "b"]] * 30
    data = saved(tmp_path, [{"votes": own} for own in votes], ".jsonl")
    run = trained(tmp_path / "run", data=data, labels="votes", model="tfidf", folds=2)
    assert "In 30 rows the votes are tied" in capsys.readouterr().err
    assert sum(read(run, "run")["data"]["rows"].values()) == 90
    tied = (table := stored(run, "validation")).soft_a == 0.5
    assert tied.any() and table.gold_a[tied].isna().all()
    for folder in (run, ensemble([run], output_dir=tmp_path / "both")):
        assert read(folder, "metrics")["validation"]["custom"]["rows"] == (~tied).sum()


def test_each_annotator_may_choose_several_labels(tmp_path):
    votes = [[["a", "b"], ["a"], [], ["a"]], [["b"], ["b"], ["UNKNOWN"], ["a"]]] * 5
    data = saved(tmp_path, [{"x": own} for own in votes], ".jsonl")
    corpus = load(data, "--labels", "x", "--unknown_values", "unknown")
    assert (corpus.task.label_type, corpus.task.labels) == ("independent", ("a", "b"))
    assert {tuple(row) for row in corpus.train.soft.astype(float).round(2).tolist()} == {(0.75, 0.25), (0.33, 0.67)}


@pytest.mark.parametrize(
    ("cells", "words", "label_type", "labels", "gold"),
    [
        (["0,5", "0,1", "1,0"], [], "binary", ("tag",), [[1], [0], [1]]),
        (["['a'\n 'b']", "('a',)", "()"], [], "independent", ("a", "b"), [[1, 1], [1, 0], [0, 0]]),
        (["[np.int64(3), np.int64(4)]", "[np.int64(3)]"], [], "independent", ("3", "4"), [[1, 1], [1, 0]]),
        (
            ['{"label": 1, "score": 0.6}', '{"label": 0, "score": 0.9}'],
            [],
            "binary",
            ("tag",),
            [[1], [0]],
        ),
        (["1", "", "-1"], ["--blank_is_zero", "--unknown_values", "-1"], "binary", ("tag",), [[1], [0], [NAN]]),
        (["0,0", "0,1", "1,1"], ["--label_format", "votes"], "binary", ("tag",), [[0], [1], [1]]),
        (["['YES', 'NO', 'NO']", "['YES', 'YES', 'NO']"], [], "binary", ("tag",), [[0], [1]]),
        (["[1, 2, 2]", "[3, 3, 1]"], ["--label_format", "classes"], "exclusive", tuple("123"), [[0, 1, 0], [0, 0, 1]]),
        (["1,2,2", "3,3,1"], ["--label_format", "classes"], "exclusive", tuple("123"), [[0, 1, 0], [0, 0, 1]]),
        (["[0]", "[0, 1]", "[1]"], [], "independent", ("0", "1"), [[1, 0], [1, 1], [0, 1]]),
        (["[1 0]", "[1 1]"], ["--label_format", "lists"], "independent", ("tag.0", "tag.1"), [[1, 0], [1, 1]]),
        (['{"a": true, "b": true}', '{"a": false}'], [], "independent", ("a", "b"), [[1, 1], [0, NAN]]),
        (['{"a": 1, "b": 0}', '{"b": 1}'], [], "exclusive", ("a", "b"), [[1, 0], [0, 1]]),
        (
            ['{"a": 2, "b": 2}', '{"a": 0, "b": 1}'],
            ["--votes_out_of", "3"],
            "independent",
            ("a", "b"),
            [[1, 1], [0, 0]],
        ),
        (['{"jo": "a", "al": "a"}', '{"jo": "b"}'], ["--label_format", "votes"], "exclusive", ("a", "b"), np.eye(2)),
        (["C#", "C", "#C"], [], "exclusive", ("#C", "C", "C#"), [[0, 0, 1], [0, 1, 0], [1, 0, 0]]),
        (["hate", "not_hate", "nan"], [], "exclusive", ("hate", "not_hate"), [[1, 0], [0, 1], [NAN] * 2]),
        (["[deleted]", "kept"], ["--label_format", "classes"], "exclusive", ("[deleted]", "kept"), np.eye(2)),
        (
            ["a", "b", "Skip", "-9.0"],
            ["--unknown_values", "skip,-9"],
            "exclusive",
            ("a", "b"),
            [[1, 0], [0, 1], [NAN] * 2, [NAN] * 2],
        ),
        (["a b", "b", "none"], ["--label_separator", " "], "independent", ("a", "b"), [[1, 1], [0, 1], [0, 0]]),
    ],
)
def test_cells(tmp_path, cells, words, label_type, labels, gold):
    task, found = labelled(tmp_path, cells, *words)
    assert (task.label_type, task.labels) == (label_type, labels)
    np.testing.assert_array_equal(found, gold)


@pytest.mark.parametrize(
    ("cells", "flag", "number", "label_type", "labels"),
    [
        (["0,0", "0,1", "1,0"], "--label_format", 0, "binary", ("tag",)),
        (["food", "food#price", "drink"], "--label_format", 0, "exclusive", ("drink", "food", "food#price")),
        (["food", "food#price", "drink"], "--label_separator", 0, "independent", ("drink", "food", "price")),
        (["27", "8,20", "0"], "--label_format", 0, "independent", ("0", "20", "27", "8")),
        (["calm", "calm.", "rude"], "--label_format", 0, "exclusive", ("calm", "calm.", "rude")),
        (['["a"]', '["b"]'] * 9 + ['["a", "a"]'], "--label_format", 1, "independent", ("a", "b")),
        (["[1, 0]", "[1, 1]"] * 15 + ["[1]"], "--label_format", 0, "binary", ("tag",)),
        (['[["a"]]', '[["b"]]', "[[]]"], "--label_format", 0, "exclusive", ("a", "b")),
        (['[["a"]]', '[["b"]]', "[[]]"], "--label_format", 1, "independent", ("a", "b")),
        (["EU", "NA", "NA", "AS"], "--label_format", 0, "exclusive", ("AS", "EU", "NA")),
        (["EU", "NA", "NA", "AS"], "--unknown_values", 0, "exclusive", ("AS", "EU")),
        (["a;a", "a;b", "b;c", "c"], "--label_format", 0, "exclusive", ("a", "b", "c")),
        (["a;a", "a;b", "b;c", "c"], "--label_format", 1, "independent", ("a", "b", "c")),
        (['{"a": 2, "b": 1}', '{"a": 0, "b": 2}'], "--label_format", 0, "exclusive", ("a", "b")),
        (['{"jo": "a", "al": "b"}', '{"jo": "b"}', '{"jo": "a"}'], "--label_format", 0, "exclusive", ("a", "b")),
        (["1", "0", "-1"], "--label_format", 0, "exclusive", ("0", "1", "-1")),
        (["1", "0", "1", "-?"], "--unknown_values", 0, "binary", ("tag",)),
        (["[1, 2, 2]", "[0, 0, 1]"], "--label_format", 0, "exclusive", ("0", "1", "2")),
    ],
)
def test_each_reading_that_a_refusal_names_works(tmp_path, cells, flag, number, label_type, labels):
    advice = advised(refusal(lambda: labelled(tmp_path, cells)), flag, number)
    task, _ = labelled(tmp_path, cells, *advice)
    assert (task.label_type, task.labels) == (label_type, labels)


@pytest.mark.parametrize("label_format", [[], ["--label_format", "classes"], ["--label_format", "lists"]], ids=str)
@pytest.mark.parametrize(
    "cell",
    [
        '[[0, 5, "PER"]]',
        '[{"label": "a", "score": 0.9}]',
        '{"tone": "a", "aim": "b"}',
        '{"a": 1,, }',
        '["a", "b',
        '{"a": {"b": 1}}',
    ],
)
def test_json_source_is_never_a_class(tmp_path, cell, label_format):
    assert "JSON" in refusal(lambda: labelled(tmp_path, [cell, "a", "b"], *label_format))


def test_the_path_that_a_refusal_names_leads_to_the_label(tmp_path):
    data = saved(tmp_path, [{"meta": {"tone": tone, "by": "me"}} for tone in ["calm", "rude"] * 5], ".csv")
    assert "one of: meta.tone, meta.by" in refusal(lambda: load(data, "--labels", "meta"))
    assert load(data, "--labels", "meta.tone").task.labels == ("calm", "rude")


def test_a_column_for_each_class(tmp_path):
    rows = [[f"post {n}", n % 2, 1 - n % 2] for n in range(10)]
    words = ["--labels", "a,b", "--label_format", "classes"]
    assert load(write(tmp_path / "a.csv", ["text", "a", "b"], *rows), *words).task.label_type == "exclusive"
    data = write(tmp_path / "a.csv", ["text", "a", "b"], *rows, ["both", 1, 1])
    message = refusal(lambda: load(data, *words))
    assert (
        "line 12" in message
        and load(data, *words[:2], *advised(message, "--label_format")).task.label_type == "independent"
    )


def test_numbered_columns_that_never_agree_are_asked_about(tmp_path):
    rows = [[f"post {n}", *own] for n, own in enumerate([["a", "b"], ["b", ""], ["c", "a"], ["none", "none"]] * 3)]
    data = write(tmp_path / "a.csv", ["text", "topic1", "topic2"], *rows)
    advice = advised(refusal(lambda: load(data, "--labels", "topic")), "--label_format")
    assert load(data, "--labels", "topic", *advice).task.label_type == "exclusive"


def test_rows_that_may_be_votes_are_asked_about_even_without_ids(tmp_path, caplog):
    rows = [[f"post {n}", rater, n % 2] for n in range(10) for rater in "ab"]
    data = write(tmp_path / "a.csv", ["text", "WorkerId", "x"], *rows, ["post 0", "a", 1])
    message = refusal(lambda: load(data, "--labels", "x"))
    merged, apart = (load(data, "--labels", "x", *advised(message, "--annotator_column", n)) for n in (0, 1))
    assert [len(own.train) + len(own.validation) for own in (merged, apart)] == [10, 21]
    assert "1 rows of" in caplog.text and 0.5 in concatenate([merged.train, merged.validation]).soft


def test_one_id_for_two_texts_is_refused_with_a_remedy(tmp_path):
    rows = [[n // 2, f"post {n}", rater, n % 2] for n in range(10) for rater in "ab"]
    words = [write(tmp_path / "a.csv", ["id", "text", "who", "x"], *rows), "--labels", "x", "--annotator_column", "who"]
    message = refusal(lambda: load(*words))
    corpus = load(*words, *advised(message, "--id_column", 0))
    assert "line 4" in message and len(corpus.train) + len(corpus.validation) == 10


def test_files_named_for_annotators_name_no_languages(tmp_path):
    for name, flag in (("ben", 1), ("bo", 0), ("dan", 0)):
        write(tmp_path / f"{name}.csv", ["text", "x"], *([f"post {n}", n % 2 or flag] for n in range(10)))
    corpus = load(tmp_path, "--labels", "x", "--annotator_column", "file")
    assert len(corpus.train) + len(corpus.validation) == 10 and set(corpus.train.langs) == {"und"}
    assert set(corpus.train.soft.astype(float).round(2).ravel()) == {0.33, 1}


def test_blank_is_zero_fills_an_annotators_row_but_not_their_column(tmp_path):
    rows = [[f"post {n}", rater, "1" if n % 2 and rater == "a" else ""] for n in range(10) for rater in "abcd"]
    by_row = write(tmp_path / "a.csv", ["text", "who", "x"], *rows)
    assert set(load(by_row, "--labels", "x", "--annotator_column", "who", "--blank_is_zero").train.soft.ravel()) == {
        0,
        0.25,
    }
    by_column = write(
        tmp_path / "b.csv", ["text", "x", "x_a1", "x_a2"], *([f"post {n}", "", "1" * (n % 2), ""] for n in range(10))
    )
    assert set(load(by_column, "--labels", "x", "--blank_is_zero").train.gold.ravel()) == {0, 1}


def test_an_object_of_flags_under_a_name_for_votes_is_asked_about(tmp_path):
    data = saved(tmp_path, [{"votes": {"jo": n % 2, "al": n % 2}} for n in range(10)], ".jsonl")
    message = refusal(lambda: load(data, "--labels", "votes"))
    labels = [load(data, "--labels", "votes", *advised(message, "--label_format", n)).task.labels for n in (0, 1)]
    assert labels == [("votes",), ("al", "jo")]


def test_a_row_of_totals_is_no_post(tmp_path):
    data = write(
        tmp_path / "a.csv", ["text", "n", "x"], *([f"post {n}", 3, n % 4] for n in range(8)), ["Total", 24, 12]
    )
    assert "line 10, column 'n' adds up" in refusal(lambda: load(data, "--labels", "x", "--votes_out_of", "n"))


def test_the_check_counts_the_rows_in_which_half_voted_for_a_label(tmp_path):
    data = saved(tmp_path, [{"votes": own} for own in [[1, 1], [0, 0], [0, 1]] * 4], ".jsonl")
    assert "In 4 rows a label has exactly half" in describe(load(data, "--labels", "votes"))


def test_a_class_that_never_wins_is_not_said_to_be_unlearnable(tmp_path):
    data = saved(tmp_path, [{"votes": own} for own in [["a", "a", "c"], ["b", "b", "c"]] * 6], ".jsonl")
    assert "nothing can be learnt" not in describe(load(data, "--labels", "votes"))
