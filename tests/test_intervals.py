"""Intervals hold the true score about as often as they say, and stand wherever a score is shown."""

import re
from dataclasses import replace

import numpy as np
import pytest
from members import combine, three_runs, world
from random_splits import EVERY_KIND, random_split
from running import trained
from scipy import stats
from tiny import polar_folder, tiny_backbone

from polarkit.evaluation.intervals import Tally, estimate_split, share_interval
from polarkit.evaluation.metrics import decisions_of, score_split, soft_by_row
from polarkit.tasks import TASKS, custom_task

FIGURE = r"\d\.\d{3} \[\d\.\d{3}, \d\.\d{3}\]"


@pytest.mark.parametrize("name", ["custom-binary", "custom-independent", "custom-exclusive", "implicitness"])
@pytest.mark.parametrize("rows", [30, 300])
def test_an_interval_covers_the_score_of_all_rows(name, rows):
    task, random = EVERY_KIND[name], np.random.default_rng(0)
    everything = replace(random_split(task, 20_000, langs=["eng"]), soft=None)
    truth = score_split(task, everything)[task.name]["score"]
    samples = (everything.take(random.integers(len(everything), size=rows)) for _ in range(200))
    low, high = np.array([estimate_split(task, sample)[task.name]["interval"] for sample in samples]).T
    assert 0.89 <= np.mean((low <= truth) & (truth <= high)) < 1


@pytest.mark.parametrize("name", EVERY_KIND)
def test_right_answers_alone_do_not_make_a_score_sure(name):
    task = EVERY_KIND[name]
    split = random_split(task, 30, langs=["eng"])
    for score in estimate_split(task, replace(split, prob=split.gold)).values():
        low, high = score["interval"]
        assert low < score["score"] - 0.03 and score["score"] <= high and (high == 1 or task.metric == "icm")


@pytest.mark.parametrize("name", EVERY_KIND)
def test_a_stream_in_any_order_gives_the_scores_of_the_whole(name):
    task = EVERY_KIND[name]
    split, tally = replace(random_split(task), soft=None), Tally(task)
    for rows in np.array_split(np.random.default_rng(0).permutation(len(split)), 7):
        part = split.take(rows)
        tally.add(part.langs, part.gold, decisions_of(task, part))
    assert tally.scores() == estimate_split(task, split)
    for part, score in score_split(task, split).items():
        assert score.items() <= tally.scores()[part].items()


def test_soft_scores_and_shares_have_the_textbook_intervals():
    task = TASKS["implicitness"]
    split = random_split(task)
    by_row = soft_by_row(task, split.soft.astype(float), split.prob.astype(float))
    wanted = stats.ttest_1samp(by_row, 0).confidence_interval()
    assert estimate_split(task, split)[task.name]["soft"]["interval"] == pytest.approx(list(wanted))
    assert share_interval(7, 10) == pytest.approx(stats.beta(7.5, 3.5).interval(0.95))
    assert share_interval(0, 10)[0] == 0 and share_interval(10, 10)[1] == 1


def test_training_shows_no_score_without_one(tmp_path, capsys):
    data = polar_folder(tmp_path / "data", (30, 15, 15))
    run = trained(tmp_path / "run", task="polardetect", data=data, model=tiny_backbone(tmp_path / "model"), max_steps=9)
    out, err = capsys.readouterr()
    assert re.search(f"validation score {FIGURE}", err)
    for shown in (out, (run / "README.md").read_text().split("\n---\n")[1]):
        assert len(re.findall(FIGURE, shown)) == 6 and not re.search(r"\b[01]\.\d{3}", re.sub(FIGURE, "", shown))


def test_an_ensemble_shows_the_rows_that_its_choice_was_made_on(tmp_path, capsys):
    task = custom_task(("a",))
    runs = three_runs(tmp_path, task, world(task, 150, splits=("train", "validation", "test")))
    _, _, splits = combine(tmp_path / "out", *runs, "--min_recall", 0.8)
    chosen_on, test, *_, notes = capsys.readouterr().out.split("\n\n")
    assert re.match(r"train and validation, .* chosen: 300 rows", chosen_on) and test.startswith("test: 150 rows")
    both = {key: np.concatenate([vars(splits[s])[key] for s in ("train", "validation")]) for key in ("gold", "pred")}
    langs = np.concatenate([splits[name].langs for name in ("train", "validation")])
    score = score_split(task, replace(splits["train"], ids=langs, langs=langs, prob=both["gold"], **both))["custom"]
    assert re.search(rf"this ensemble +{score['score']:.3f} \[", chosen_on)
    assert re.search(r"precision 0\.\d\d \[.*\] and recall 0\.\d\d \[.*\]", notes)
