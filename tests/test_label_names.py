"""Signs and commas in the names of classes."""

import json
from pathlib import Path

import numpy as np
import pytest
from running import flags, trained
from test_data_corpus import labelled, load

import predict
from polarkit.data.posts import concatenate
from polarkit.data.tables import canonical
from polarkit.errors import UserError
from scripts import score

CASES = Path(__file__).parent / "cases"


def sizes(corpus):
    counts = concatenate([corpus.train, corpus.validation]).gold.sum(axis=0)
    return corpus.task.label_type, dict(zip(corpus.task.labels, counts, strict=True))


def test_signs_are_five_classes_from_training_to_scoring(tmp_path, capsys):
    data = CASES / "signs.csv"
    assert sizes(load(data, "--labels", "mood")) == ("exclusive", dict.fromkeys(["+", "++", "-", "--", "o"], 8))
    run = trained(tmp_path / "run", data=data, labels="mood", model="tfidf")
    predict.main(flags(model=run, input=data, output=tmp_path / "scored.csv"))
    capsys.readouterr()
    score.main(flags(labels="mood", gold=data, pred=tmp_path / "scored.csv", json=True))
    assert json.loads(capsys.readouterr().out)["f1_by_label"] == dict.fromkeys(["+", "++", "-", "--", "o"], 1)


def test_only_a_mark_between_words_is_a_mere_separator():
    same = ["hate speech", "Hate-Speech", "hate_speech", " hate  speech", "hate / speech", "hate/speech"]
    same += ["hate__speech", "hate- speech"]
    assert len(set(map(canonical, same))) == 1
    different = ["-", "--", "_", "/", "A-", "A--", "A", "1/2", "1-2", "1 2", "score -1", "score 1", "-1", "_1"]
    assert len(set(map(canonical, different))) == len(different)


def test_a_comma_that_could_be_either_is_asked_about_and_both_answers_work():
    data = CASES / "comma_in_class.csv"
    with pytest.raises(UserError, match=r"'Health, safety' could be .* classes or --label_format lists"):
        load(data, "--labels", "topic")
    classes, lists = (sizes(load(data, "--labels", "topic", "--label_format", way)) for way in ("classes", "lists"))
    assert classes == ("exclusive", {"Health": 10, "Health, safety": 10, "Sport": 10})
    assert lists == ("independent", {"Health": 20, "safety": 10, "Sport": 10})


@pytest.mark.parametrize(
    ("cells", "labels", "gold"),
    [
        (["a, b", "a", "b"], "a|b", [[1, 1], [1, 0], [0, 1]]),
        (["a, b", "b, c", "c, a", "a, rare"], "a|b|c|rare", [[1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 1, 0], [1, 0, 0, 1]]),
        (["Health, safety; Sport", "Sport", "Health, safety"], "Health, safety|Sport", [[1, 1], [0, 1], [1, 0]]),
        (["a; b", "b, a", "a"], "a|b", [[1, 1], [1, 1], [1, 0]]),
        (["a, b", "a", "[]"], "a|b", [[1, 1], [1, 0], [0, 0]]),
    ],
)
def test_lists_that_are_plainly_lists(tmp_path, cells, labels, gold):
    task, found = labelled(tmp_path, cells)
    assert (task.label_type, "|".join(task.labels)) == ("independent", labels)
    np.testing.assert_array_equal(found, gold)


def test_a_comma_among_other_separators_is_asked_about(tmp_path):
    cells = ["food, sport", "food;travel", "travel"]
    with pytest.raises(UserError, match=r"'food, sport' could be one label, or several.*--label_format lists"):
        labelled(tmp_path, cells)
    assert labelled(tmp_path, cells, "--label_format", "lists")[0].labels == ("food", "sport", "travel")
    assert labelled(tmp_path, ['["food, sport"]', '["food", "x"]'])[0].labels == ("food", "food, sport", "x")
