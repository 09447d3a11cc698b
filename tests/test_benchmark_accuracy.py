"""The accuracy benchmark, on the systems that need no download."""

import json
import runpy
import sys

import pandas as pd
import pytest
from tiny import polar_folder

from scripts import benchmark_accuracy


def test_draws_do_not_overlap_while_the_file_lasts():
    table = pd.DataFrame({"row": range(25)})
    first, second, third = (set(benchmark_accuracy.draw_rows(table, 10, number).row) for number in range(3))
    assert not first & second and len(third) == 10 and len(first | second | third) == 25
    assert len(benchmark_accuracy.draw_rows(table, 99, 0)) == 25


@pytest.mark.parametrize("labels", ["polarization", "political,religious", "tone"])
def test_it_scores_each_type_of_label_and_goes_on_where_it_stopped(tmp_path, monkeypatch, capsys, labels):
    def in_this_process(words):
        monkeypatch.setattr(sys, "argv", list(map(str, words[1:])))
        runpy.run_path(str(words[1]), run_name="__main__")
        return 1.0

    monkeypatch.setattr(benchmark_accuracy, "timed", in_this_process)
    data, folder = polar_folder(tmp_path / "data", (150, 1, 60), ["eng"]), tmp_path / "sets" / "one"
    folder.mkdir(parents=True)
    for split in ("train", "test"):
        table = pd.read_csv(data / split / "eng.csv")
        table.assign(tone=table.polarization.map({0: "calm", 1: "rude"})).to_csv(folder / f"{split}.csv", index=False)
    words = f"{folder.parent} --output {tmp_path}/out --labels one={labels} --sizes 150 --draws 1 --systems".split()
    benchmark_accuracy.main([*words, "tfidf"])
    benchmark_accuracy.main([*words, "tfidf", "sklearn-tfidf"])
    results = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    assert [result["system"] for result in results] == ["tfidf", "sklearn-tfidf"]
    assert min(result["score"] for result in results) > 0.7 and "sklearn-tfidf" in capsys.readouterr().out
