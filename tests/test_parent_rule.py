"""A parent label in a language where some of its children were never marked, as in POLAR's Italian."""

import numpy as np
import pandas as pd
import pytest
from members import combine, opinions, world, write_run
from running import stored, trained
from tiny import polar_folder, tiny_backbone

from polarkit.models.runs import Run
from polarkit.tasks import TASKS
from scripts import benchmark_parent_rule

POLAR, CELL = TASKS["polar"], ("ita", "polarization")


@pytest.mark.parametrize(
    ("task", "langs", "gold"),
    [
        (POLAR, ["eng", "spa"], 0),
        (POLAR, ["ita", "ita", "ita", "und"], 0),
        (POLAR, ["eng", "ita"], 1),
        (POLAR.trusting_all_labels(), ["eng", "ita"], 0),
        (TASKS["polardetect"], ["eng", "ita"], 0),
        (TASKS["polartype"], ["eng", "ita"], 0),
    ],
)
def test_nothing_changes_without_a_hidden_child_a_parent_or_enough_other_rows(task, langs, gold):
    assert task.doubting_parent(np.full((len(langs), len(task.labels)), gold), np.array(langs)) == task


def test_the_parent_is_unknown_in_that_language_alone():
    gold, langs = np.zeros((3, len(POLAR.labels))), np.array(["ita", "eng", "ita"])
    task = POLAR.doubting_parent(gold, langs)
    unknown = np.isnan(task.mask_unreliable(gold, langs))
    assert unknown[:, 0].tolist() == [True, False, True] and unknown.sum(axis=1).tolist() == [3, 0, 3]
    assert task.doubting_parent(gold, langs) == task


def test_a_pretrained_model_learns_the_parent_from_the_other_languages_and_tfidf_keeps_it(tmp_path):
    data = polar_folder(tmp_path / "data", (120, 20, 60), ("eng", "ita"))
    for split in ("train", "dev"):
        rows = pd.read_csv(data / split / "ita.csv")
        rows[list(POLAR.labels)] = 0
        rows.to_csv(data / split / "ita.csv", index=False)
    probe = {"model": "probe", "backbone": tiny_backbone(tmp_path / "base")}
    accuracy = {}
    for name, flags in {"probe": probe, "trusting": probe | {"trust_all_labels": True}}.items():
        test = stored(trained(tmp_path / name, task="polar", data=data, **flags)).query("lang == 'ita'")
        accuracy[name] = (test["pred_polarization"] == test["gold_polarization"]).mean()
    assert accuracy["probe"] > 0.9 and accuracy["trusting"] < 0.8
    tfidf = trained(tmp_path / "tfidf", task="polar", data=data, model="tfidf")
    assert CELL in Run.read(tmp_path / "probe").task.unreliable_cells
    assert CELL not in Run.read(tfidf).task.unreliable_cells


def test_an_ensemble_is_not_calibrated_to_the_narrow_parent(tmp_path):
    truth = world(POLAR, rows=600)
    truth["validation"].gold[truth["validation"].langs == "ita", :6] = 0
    run = write_run(tmp_path / "run", POLAR, opinions(POLAR, truth, 1))
    record, _, wary = combine(tmp_path / "wary", run)
    trusting = combine(tmp_path / "trusting", run, "--trust_all_labels")[2]
    italian = wary["test"].langs == "ita"
    assert trusting["test"].prob[italian, 0].mean() < 0.2 < 0.35 < wary["test"].prob[italian, 0].mean()
    assert "ita polarization" in " ".join(record["notes"])


def test_the_trial_finds_the_posts_that_had_only_a_hidden_type(tmp_path, capsys):
    data, base = polar_folder(tmp_path / "data", (150, 20, 1)), tiny_backbone(tmp_path / "base")
    benchmark_parent_rule.main([str(data), "--languages", "eng,spa", "--hide", "spa", "--backbone", str(base)])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    detect = {title: float(hidden) for title, hidden, *_ in rows}
    assert all(detect[f"{own}, with the rule"] > detect[f"{own}, without the rule"] for own in ("Probe", "Ensemble"))
    assert TASKS["polar"] == POLAR
