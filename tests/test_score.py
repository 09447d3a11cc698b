"""Submissions, and scripts/score.py on them and on prediction tables."""

import csv
import json
import os
import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pyevall_oracle import write_items
from random_splits import EVERY_KIND, random_split
from sklearn.metrics import f1_score

from polarkit.data.probabilities import read_probabilities, write_probabilities
from polarkit.errors import UserError
from polarkit.evaluation.intervals import estimate_split
from polarkit.evaluation.submissions import write_submission
from scripts import score

POLAR, TYPE = EVERY_KIND["polar"], EVERY_KIND["polartype"]
ORACLE_CASES = Path(os.environ.get("POLARKIT_ORACLE_CASES", Path(__file__).with_name("pyevall_cases.jsonl")))


def ungated(task, split):
    return estimate_split(task, split, gated=False)


@pytest.fixture
def run(capsys):
    def scores(task, gold, pred, *flags):
        choice = ["--task", task] if task else []
        score.main([*choice, "--gold", str(gold), "--pred", str(pred), "--json", *flags])
        return json.loads(capsys.readouterr().out)

    return scores


def write_csv(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def polar_gold(folder, split):
    for lang in set(split.langs):
        own = split.take(split.langs == lang)
        known = {label: cells.astype(int) for label, cells in zip(own.labels, own.gold.T, strict=True) if cells[0] >= 0}
        write_csv(folder / f"{lang}.csv", {"id": own.ids, "text": ["two\nlines"] * len(own), **known})
    return folder


def prediction_table(path, task, split, **kept):
    prob = {f"prob_{label}": cells for label, cells in zip(task.labels, split.prob.T, strict=True)}
    decided = dict(zip(task.labels, task.decide(split.prob).T.astype(int), strict=True))
    return write_csv(path, {"id": split.ids, **prob, **decided, **kept})


@pytest.fixture
def polar(tmp_path):
    split = random_split(POLAR)
    split = replace(split, pred=split.prob >= 0.4)
    return split, polar_gold(tmp_path / "test", split)


def test_polar_zips_have_the_official_layout_and_ungated_decisions(tmp_path, polar):
    split, _ = polar
    paths = write_submission(tmp_path / "out.zip", POLAR, split)
    assert [path.name for path in paths] == [f"out_subtask_{number}.zip" for number in (1, 2, 3)]
    with zipfile.ZipFile(paths[1]) as types, zipfile.ZipFile(paths[2]) as manifestations:
        assert manifestations.namelist() == ["subtask_3/pred_eng.csv", "subtask_3/pred_spa.csv"]
        header, *lines = types.read("subtask_2/pred_ita.csv").decode().splitlines()
    italian = split.take(split.langs == "ita")
    assert header == "id,political,racial/ethnic,religious,gender/sexual,other"
    rows = zip(italian.ids, italian.pred[:, 1:6].astype(int), strict=True)
    assert lines == [",".join([id_, *map(str, row)]) for id_, row in rows]


@pytest.mark.parametrize("output", ["out.zip", "folder"])
def test_a_submission_gets_exactly_the_scores_of_metrics_json(tmp_path, run, polar, output):
    split, gold = polar
    expected = ungated(POLAR, split)
    paths = write_submission(tmp_path / output, POLAR, split.take(slice(None, None, -1)))
    joint = run("polar", gold, tmp_path / output)
    assert {part: joint[part] for part in expected} == expected
    assert joint["score"] == pytest.approx(np.mean([part["score"] for part in expected.values()]))
    for (part, scores), path in zip(expected.items(), paths, strict=True):
        with zipfile.ZipFile(path) as archive:
            archive.extractall(tmp_path / "unzipped")
        assert run(part, gold, path) == run(part, gold, tmp_path / "unzipped") == scores


def test_tables_probability_datasets_and_gold_itself_can_be_scored(tmp_path, run, polar):
    split, gold = polar
    plain = replace(split, pred=None)
    table = prediction_table(tmp_path / "scored.csv", POLAR, split)
    assert run("polartype", gold, table) == ungated(POLAR, plain)["polartype"]
    for rows in (split, plain):
        write_probabilities(tmp_path, {"test": rows})
        assert run("polarmanifest", gold, tmp_path / "test.parquet") == ungated(POLAR, rows)["polarmanifest"]
    assert run("polar", gold, gold)["score"] == 1


def test_some_languages_are_scored_only_when_named(tmp_path, run, polar):
    split, gold = polar
    spanish = split.take(split.langs == "spa")
    [whole], [part] = (write_submission(tmp_path / str(len(rows)), TYPE, rows) for rows in (split, spanish))
    with pytest.raises(SystemExit, match=r"none in eng, ita.*--languages"):
        run("polartype", gold, part)
    table = prediction_table(tmp_path / "scored.csv", POLAR, replace(split, prob=split.pred * 1.0))
    for source, pred in ((gold, part), (gold, whole), (gold, table), (gold / "spa.csv", whole)):
        assert run("polartype", source, pred, "--languages", "es") == ungated(POLAR, spanish)["polartype"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,polarization\n007,1\n", r"missing 1 of the ids .* such as '7'"),
        ("id,polarization\n007,1\n7,0\n8,0\n", r"pred_eng.csv, line 4: the id '8' is not in"),
        ("id,polarization\n007,1\n7,0\n007,0\n", r"line 4: duplicate id '007', first seen in .*line 2"),
        ("id,polarization\n007,1\n7,0.7\n", r"line 3, column 'polarization': '0.7' is not 0 or 1"),
        ("id,polarization\n007,1\n7,\n", r"line 3: no value for 'polarization'"),
        ("id,label\n007,1\n7,0\n", r"no predictions for polardetect.*columns are: id, label"),
        ("key,polarization\n007,1\n7,0\n", r"no column 'id'"),
        ("id,polarization\n", r"no predictions for polardetect"),
        ("", r"out.zip/subtask_1/pred_eng.csv is empty"),
    ],
)
def test_a_faulty_submission_gets_one_message(tmp_path, run, content, message):
    gold = write_csv(tmp_path / "eng.csv", {"id": ["007", "7"], "polarization": [1, 0]})
    with zipfile.ZipFile(tmp_path / "out.zip", "w") as archive:
        archive.writestr("subtask_1/pred_eng.csv", content)
        archive.writestr("__MACOSX/subtask_1/._pred_eng.csv", b"\xff\0")
    with pytest.raises(SystemExit, match=message):
        run("polardetect", gold, tmp_path / "out.zip")


def test_the_wrong_files_get_one_message(tmp_path, run, polar):
    split, gold = polar
    [types] = write_submission(tmp_path / "types.zip", TYPE, split)
    (tmp_path / "cut.zip").write_bytes(types.read_bytes()[:200])
    for task, source, pred, message in [
        ("polar", gold, types, "no predictions for polardetect.*--task"),
        ("polartype", gold, tmp_path / "cut.zip", "cannot be unzipped"),
        ("polartype", gold, tmp_path / "absent.zip", "absent.zip does not exist"),
        ("polartype", write_csv(tmp_path / "a.csv", {"id": [1], "text": ["x"]}), types, "labelled split"),
        ("polartype", write_csv(tmp_path / "b.csv", {"id": [1], "other": [1]}), types, "no values in political"),
        ("polardetect", write_csv(tmp_path / "c.csv", {"id": [1], "polarization": [0.6]}), types, "must be 0 or 1"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(task, source, pred)


@pytest.mark.parametrize(
    ("task", "output", "langs", "options", "message"),
    [
        ("custom-binary", "out.zip", ["eng"], {}, "Only the shared tasks"),
        ("polar", "out.zip", ["eng"], {"soft": True}, "only 0/1"),
        ("polar", "out.csv", ["eng"], {}, "must end in .zip"),
        ("polar", "out.zip", ["eng", "und"], {}, "--language_column"),
        ("polar", "out.zip", ["../up"], {}, "--language_column"),
        ("polarmanifest", "out.zip", ["ita"], {}, "nothing to submit"),
        ("stereotype", "out.zip", ["spa"], {"team": "a/b"}, "--team"),
    ],
)
def test_a_refused_submission_leaves_no_file(tmp_path, task, output, langs, options, message):
    with pytest.raises(UserError, match=message):
        write_submission(tmp_path / output, EVERY_KIND[task], random_split(EVERY_KIND[task], langs=langs), **options)
    assert not list(tmp_path.iterdir())


def test_the_four_detests_metrics_equal_pyevall(tmp_path, run):
    cases = [json.loads(line) for line in ORACLE_CASES.read_text().splitlines()]
    assert len({(case["task"], case["track"]) for case in cases}) == 4
    for case in cases:
        files = (write_items(tmp_path / f"{side}.json", case[side]) for side in ("gold", "pred"))
        assert run(case["task"], *files)["score"] == pytest.approx(case["score"], abs=1e-9)


@pytest.mark.parametrize(
    ("task", "track", "expected"),
    [
        ("stereotype", "t1_hard", 0.8),
        ("stereotype", "t1_soft", 1.5808285223),
        ("implicitness", "t2_hard", 0),
        ("implicitness", "t2_soft", -10.5764902864),
    ],
)
def test_the_organisers_samples(run, shared_data, task, track, expected):
    files = (shared_data / "detests-submissions" / f"example_{side}_{track}.json" for side in ("gold", "pred"))
    assert run(task, *files)["score"] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ["stereotype", "implicitness"])
def test_detests_submissions_and_tables_against_the_corpus_layout(tmp_path, run, name):
    task = EVERY_KIND[name]
    split = random_split(task, langs=["und"])
    stereotype = np.random.default_rng(0).integers(2, size=(3, len(split)))
    implicit = stereotype * np.random.default_rng(1).integers(2, size=stereotype.shape)
    s, i = stereotype.mean(axis=0, dtype=np.float32), implicit.mean(axis=0, dtype=np.float32)
    votes = {f"{x}_a{n + 1}": v[n] for x, v in (("stereotype", stereotype), ("implicit", implicit)) for n in range(3)}
    gold = write_csv(tmp_path / "gold.csv", {"id": split.ids, **votes, "stereotype": s > 0.5, "implicit": i > 0.5})
    hard, soft = [s > 0.5], [s]
    if name == "implicitness":
        hard, soft = [i > 0.5, (s > 0.5) & (i < 0.5), s < 0.5], [s * i, s * (1 - i), 1 - s]
    split = replace(split, gold=np.array(hard, np.float32).T, soft=np.array(soft).T)
    expected = ungated(task, split)[name]

    [hard_zip], [soft_zip] = (write_submission(tmp_path / "out", task, split, soft=x, team="Us") for x in (False, True))
    with zipfile.ZipFile(hard_zip) as archive:
        first = json.loads(archive.read(f"Us_t{task.number}_hard_run1.json"))[0]
    assert first == {"test_case": "DETESTS-Dis", "id": "000", "value": first["value"]}
    assert run(name, gold, hard_zip) == {key: value for key, value in expected.items() if key != "soft"}
    assert run(name, gold, soft_zip) == expected["soft"]
    assert run(name, gold, tmp_path / "out") == expected
    assert run(name, gold, prediction_table(tmp_path / "scored.csv", task, split, **votes)) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["Stereotype", "Implicit"], "'Implicit' is not a hard value of stereotype"),
        (["Stereotype", {"Stereotype": 1, "NoStereotype": 0}], "not a hard value"),
        ([{"Stereotype": 0.5}] * 2, "not a soft value"),
        ([{"Stereotype": 3, "NoStereotype": "0"}] * 2, "not a soft value"),
        ([{"Stereotype": float("nan"), "NoStereotype": 1}] * 2, "not a soft value"),
        ([{"Stereotype": 0.5, "NoStereotype": 0.5}] * 2, "holds soft values, but .* only hard"),
        (["Stereotype"], "missing 1 of the ids"),
    ],
)
def test_faulty_detests_values_get_one_message(tmp_path, run, values, message):
    gold = write_items(tmp_path / "gold.json", ["Stereotype", "NoStereotype"])
    with pytest.raises(SystemExit, match=message):
        run("stereotype", gold, write_items(tmp_path / "pred.json", values))


def test_own_label_columns_with_an_own_id_column(tmp_path, run):
    task = EVERY_KIND["custom-independent"]
    split = random_split(task, langs=["und"])
    gold = write_csv(tmp_path / "gold.csv", {"key": split.ids, "toxic": split.gold[:, 0], "spam": split.gold[:, 1]})
    table = prediction_table(tmp_path / "scored.csv", task, split)
    result = run(None, gold, table, "--labels", "toxic,spam", "--id_column", "key")
    assert result["score"] == pytest.approx(f1_score(split.gold, split.prob >= 0.5, average="macro"))


def test_own_classes_include_one_that_only_the_model_knows(tmp_path, run):
    task = EVERY_KIND["custom-exclusive"]
    split = random_split(task, langs=["und"])
    labels = np.array(task.labels)
    truth, said = labels[split.gold[:, :3].argmax(axis=1)], labels[split.prob.argmax(axis=1)]
    gold = write_csv(tmp_path / "gold.csv", {"id": split.ids, "side": truth})
    # The first table carries gold along in `side`, which must not be taken for the prediction.
    tables = prediction_table(tmp_path / "a.csv", task, split, side=truth), tmp_path / "b.csv"
    write_csv(tables[1], {"id": split.ids, "side": said})
    for table in tables:
        assert run(None, gold, table, "--labels", "side")["score"] == pytest.approx(
            f1_score(truth, said, average="macro")
        )


def test_real_submissions_get_the_scores_of_their_probabilities(tmp_path, run, shared_data):
    split = read_probabilities(shared_data / "probabilities" / "xlmr-paper")["validation"]
    write_submission(tmp_path, POLAR, split)
    result = run("polar", shared_data / "polar" / "dev", tmp_path)
    assert {part.name: result[part.name] for part in POLAR.subtasks} == ungated(POLAR, split)


def test_the_script_prints_a_table_from_anywhere_without_torch(tmp_path, polar):
    command = [
        sys.executable,
        "-X",
        "importtime",
        score.__file__,
        "--task",
        "polar",
        "--gold",
        "test",
        "--pred",
        "test",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.search(r"^overall( +1\.0000 \[0\.\d{4}, 1\.0000\]){3}$", done.stdout, re.MULTILINE)
    assert " torch" not in done.stderr
