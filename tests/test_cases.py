"""Files in the shapes that corpora and annotation tools use. Each is read right, or refused with advice that works.

Every text in cases/ is invented. Counts are of positives in the whole file.
"""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from running import flags, predicted, trained
from test_data_corpus import load

from polarkit.data.posts import concatenate
from polarkit.errors import UserError
from scripts import score

CASES = Path(__file__).parent / "cases"
RUDE, TONES = {"rude": 8}, {"calm": 12, "rude": 8}
TOPICS = {"food": 8, "sport": 8, "travel": 8}
BY_POSITION = {"labels.0": 8, "labels.1": 8, "labels.2": 8}


def summary(corpus):
    posts = concatenate([corpus.train, corpus.validation, corpus.test])
    positives = dict(zip(corpus.task.labels, (posts.gold == 1).sum(axis=0).tolist(), strict=True))
    return corpus.task.label_type, len(posts), positives


def refusal(action):
    with pytest.raises((UserError, SystemExit)) as refused:
        action()
    return str(refused.value)


def advised(message, flag, number=0):
    """A flag and its value, as a shell would read them from a message."""
    words = re.findall(rf"{flag}[ =](?:'[^']*'|\S*[^\s.,])", message)[number]
    return shlex.split(words)


@pytest.mark.parametrize(
    ("name", "words", "wanted"),
    [
        ("vote_list.csv", "--labels votes", ("exclusive", 20, TONES)),
        ("vote_string.csv", "--labels votes", ("binary", 20, {"votes": 8})),
        ("hash_joined.csv", "--labels label", ("independent", 20, TOPICS)),
        ("choices_cell.csv", "--labels topic", ("independent", 20, TOPICS)),
        ("label_object.jsonl", "--labels cats", ("independent", 20, TOPICS)),
        ("share_object.jsonl", "--labels soft_label", ("binary", 20, {"soft_label": 8})),
        ("accept_reject.jsonl", "--labels label", ("exclusive", 16, {"food": 6, "sport": 4, "travel": 6})),
        ("null_class.tsv", "--labels aim", ("exclusive", 8, {"PERSON": 5, "THING": 3})),
        ("null_class.tsv", "--labels aim --label_format classes", ("exclusive", 8, {"PERSON": 5, "THING": 3})),
        ("keyed_by_id.json", "--labels hard_label", ("binary", 20, {"hard_label": 8})),
        ("keyed_by_id.json", "--labels soft_label", ("binary", 20, {"soft_label": 8})),
        (
            "token_lists.json",
            "--labels annotators --text_column post_tokens",
            ("exclusive", 10, {"calm": 6, "rude": 4}),
        ),
        (
            "token_lists.json",
            "--labels annotators.label --text_column post_tokens",
            ("exclusive", 10, {"calm": 6, "rude": 4}),
        ),
        ("annotation_tasks.json", "--labels tone", ("exclusive", 10, {"calm": 6, "rude": 4})),
        ("annotation_tasks.json", "--labels tone --text_column data.text", ("exclusive", 10, {"calm": 6, "rude": 4})),
        ("prefixed_labels.txt", "--labels label", ("exclusive", 20, TONES)),
        ("file_per_text", "--labels rude", ("binary", 6, {"rude": 3})),
        ("numbered_voters.csv", "--labels rude", ("binary", 20, RUDE)),
    ],
)
def test_read_as_it_is(name, words, wanted):
    assert summary(load(CASES / name, *words.split())) == wanted


@pytest.mark.parametrize(
    ("name", "labels", "flag", "number", "wanted"),
    [
        ("multi_hot.csv", "labels", "--label_format", 1, ("independent", 20, BY_POSITION)),
        ("multi_hot_with_none.csv", "labels", "--label_format", 1, ("independent", 25, BY_POSITION)),
        ("multi_hot.csv", "labels", "--label_format", 0, ("binary", 20, {"labels": 4})),
        ("underscore_joined.csv", "topic", "--label_separator", 0, ("independent", 20, TOPICS)),
        ("minus_one", "rude,spam", "--unknown_values", 0, ("independent", 20, {"rude": 7, "spam": 4})),
        ("minus_one", "rude", "--unknown_values", 0, ("binary", 20, {"rude": 7})),
        ("file_per_annotator", "label", "--annotator_column", 0, ("exclusive", 20, TONES)),
        ("row_per_annotator.csv", "rude", "--annotator_column", 0, ("binary", 10, {"rude": 4})),
        ("headerless.tsv", "label", "--column_names", 0, ("exclusive", 20, {"CALM": 12, "RUDE": 8})),
        ("headerless.txt", "label", "--column_names", 0, ("exclusive", 20, {"CALM": 12, "RUDE": 8})),
    ],
)
def test_read_once_the_refusals_advice_is_followed(name, labels, flag, number, wanted):
    message = refusal(lambda: load(CASES / name, "--labels", labels))
    assert summary(load(CASES / name, "--labels", labels, *advised(message, flag, number))) == wanted


def test_joined_names_may_be_classes_after_all():
    data = CASES / "underscore_joined.csv"
    advice = advised(refusal(lambda: load(data, "--labels", "topic")), "--label_format")
    assert "food_sport" in load(data, "--labels", "topic", *advice).task.labels


@pytest.mark.parametrize("total", ["3", "raters"])
def test_counts_need_their_total(total):
    data = CASES / "vote_counts.csv"
    message = refusal(lambda: load(data, "--labels", "rude,spam"))
    assert "give --votes_out_of their total" in message and "--unknown_values" not in message
    corpus = load(data, "--labels", "rude,spam", "--votes_out_of", total)
    assert summary(corpus) == ("independent", 20, {"rude": 8, "spam": 5})
    assert "no count of votes out of 2" in refusal(lambda: load(data, "--labels", "rude", "--votes_out_of", 2))


def sizes(corpus):
    return [(len(posts), int((posts.gold == 1).sum())) for posts in (corpus.train, corpus.validation, corpus.test)]


@pytest.mark.parametrize("name", ["dotted_splits", "splits.zip"])
def test_a_test_file_stays_out_of_training(name):
    train, validation, test = sizes(load(CASES / name, "--labels", "rude"))
    assert (train[0] + validation[0], train[1] + validation[1], test) == (15, 6, (5, 2))


def test_split_names_may_have_a_suffix():
    assert sizes(load(CASES / "suffixed_split.csv", "--labels", "rude")) == [(10, 4), (5, 2), (5, 2)]


def test_parallel_files_are_joined_by_the_advised_command(tmp_path, monkeypatch):
    message = refusal(lambda: load(CASES / "parallel_files", "--labels", "rude"))
    monkeypatch.chdir(tmp_path)
    subprocess.run(re.search("`(.*)`", message)[1], shell=True, check=True)
    assert sizes(load(None, *re.search(r"pass (--data .*)\.$", message)[1].split())) == [(10, 4), (5, 2), (5, 2)]


def test_ids_come_from_keys_and_from_the_names_of_files():
    def ids(name, label):
        corpus = load(CASES / name, "--labels", label)
        return {*corpus.train.ids, *corpus.validation.ids}

    assert ids("keyed_by_id.json", "hard_label") == {str(number) for number in range(1, 21)}
    assert ids("file_per_text", "rude") == {f"n{number}" for number in range(1, 7)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("cases") / "plain", data=CASES / "plain.csv", labels="rude", model="tfidf")


FIXING = "Thanks for fixing the gate"
WHOLE = "The bridge reopens in spring, and only a turnip would park on it"


@pytest.mark.parametrize(
    ("name", "options", "rows", "second"),
    [
        ("dotted_splits", {}, 5, "The bridge reopens in spring"),
        ("prefixed_labels.txt", {}, 20, "The market opens at nine"),
        ("text_pieces.jsonl", {}, 4, FIXING),
        ("chat_export.json", {}, 4, FIXING),
        ("chat_export.json", {"text_column": "messages.text"}, 4, FIXING),
        ("cut_text.jsonl", {}, 3, WHOLE),
        ("cut_text.jsonl", {"text_column": "extended_tweet.full_text"}, 3, WHOLE),
        ("api_pages.jsonl", {}, 6, "The market opens at nine"),
        ("api_pages.jsonl", {"text_column": "data.text", "id_column": "data.id"}, 6, "The market opens at nine"),
        ("comments.zst", {}, 5, FIXING),
        ("token_lists.json", {"text_column": "post_tokens"}, 10, "the market opens at nine"),
    ],
)
def test_prediction_scores_the_posts_themselves(run, name, options, rows, second):
    import polarkit

    column = options.get("text_column", "body" if name == "comments.zst" else "text")
    table = predicted(run, CASES / name, keep_columns=column, **options)
    assert len(table) == rows and table.id.is_unique and table[column][1] == second and all(table[column])
    assert table.prob_rude[1] == pytest.approx(polarkit.load(run).predict(second)[0]["prob_rude"])


def test_ids_are_those_of_the_posts_in_a_page_or_an_archive(run):
    assert predicted(run, CASES / "api_pages.jsonl").id.tolist() == [str(number) for number in range(100, 106)]
    assert predicted(run, CASES / "comments.zst").id.tolist() == [f"c{number}" for number in range(5)]


@pytest.mark.parametrize(
    ("name", "given", "flag", "rows"),
    [("headerless.txt", {}, "--column_names", 20), ("parallel_files", {}, "--input", 5)],
)
def test_prediction_works_once_the_advice_is_followed(run, name, given, flag, rows):
    _, value = advised(refusal(lambda: predicted(run, CASES / name)), flag)
    source, options = (value, {}) if flag == "--input" else (CASES / name, {flag[2:]: value})
    texts = predicted(run, source, keep_columns="text", **options).text
    assert len(texts) == rows and texts[0].startswith("Your s") and not texts.str.contains("\t").any()


@pytest.mark.parametrize(("name", "column"), [("api_pages.jsonl", "data"), ("chat_export.json", "messages")])
def test_a_page_of_json_is_never_a_text(run, name, column):
    message = refusal(lambda: predicted(run, CASES / name, text_column=column))
    assert "holds JSON, not a text" in message and f"{column}.text" in message


def test_gold_without_a_header_is_scored_once_its_columns_are_named(run, tmp_path, capsys):
    folder = CASES / "gold_without_header"
    table = predicted(run, folder / "posts.tsv").assign(rude=[1, 0, 1, 0, 1])
    table.to_csv(tmp_path / "scored.csv", index=False)
    words = flags(labels="rude", gold=folder / "gold.csv", pred=tmp_path / "scored.csv", json=True)
    assert advised(refusal(lambda: score.main(words)), "--column_names") == ["--column_names", "id,label"]
    capsys.readouterr()
    score.main([*words, "--column_names", "id,rude"])
    scores = json.loads(capsys.readouterr().out)
    assert (scores["rows"], scores["f1_by_label"]) == (5, {"rude": 0.8})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vote_list.csv", {"labels": "votes"}),
        ("vote_string.csv", {"labels": "votes"}),
        ("multi_hot.csv", {"labels": "labels", "label_format": "lists"}),
        ("hash_joined.csv", {"labels": "label"}),
        ("underscore_joined.csv", {"labels": "topic", "label_separator": "_"}),
        ("label_object.jsonl", {"labels": "cats"}),
        ("vote_counts.csv", {"labels": "rude,spam", "votes_out_of": "raters"}),
        ("annotation_tasks.json", {"labels": "tone"}),
        ("numbered_voters.csv", {"labels": "rude"}),
    ],
)
def test_training_prediction_and_scoring_read_a_file_alike(tmp_path, capsys, caplog, name, options):
    run = trained(tmp_path / "run", data=CASES / name, model="tfidf", **options)
    capsys.readouterr()
    predicted(run, CASES / name)
    shown = re.search(r"overall +(\S+)", capsys.readouterr().out)[1]
    score.main(flags(gold=CASES / name, pred=tmp_path / "run-scored.parquet", json=True, **options))
    assert f"{json.loads(capsys.readouterr().out)['score']:.3f}" == shown and float(shown) > 0.8
    assert "count as unknown" not in caplog.text
    assert not any(re.search(r'[{"\[]', column) for column in pd.read_parquet(tmp_path / "run-scored.parquet"))
