"""ensemble.py from members on disk to a saved ensemble, and back."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROOT
from members import METHODS, by_id, combine, only, opinions, three_runs, world, write_run
from sklearn.metrics import f1_score

from polarkit.data.probabilities import read_probabilities, write_probabilities
from polarkit.ensembling.ensembles import Ensemble
from polarkit.ensembling.fit_data import FitData, Languages
from polarkit.ensembling.fitted import Candidate, fit_candidates
from polarkit.ensembling.members import load_member
from polarkit.ensembling.method import FitOptions
from polarkit.errors import UserError
from polarkit.registry import ENSEMBLE_METHODS
from polarkit.settings.config import OutputOptions
from polarkit.storage.files import read_json, write_json
from polarkit.storage.hub import Source, model_source
from polarkit.storage.records import weights_hash
from polarkit.tasks import TASKS, custom_task
from polarkit.upload import push

PAIR, DETECT, POLAR = custom_task(("toxic", "spam")), TASKS["polardetect"], TASKS["polar"]
FITTED = ("methods", "weights", "calibration", "thresholds", "member_thresholds", "stackers", "notes")


@pytest.fixture
def runs(tmp_path):
    return three_runs(tmp_path, PAIR, world(PAIR, rows=150))


def applied(source, ids, langs):
    """What prediction does, with each member's stored test rows in place of its model."""
    saved = Ensemble.read(source.folder)
    members = [load_member(member.repo_id or str(member.folder)) for member in saved.member_folders(source)]
    prob = saved.combine([(member.labels, by_id(member.splits["test"], ids).prob) for member in members], langs)
    return prob, saved.decide(prob, langs)


def assert_repeats(source, test):
    prob, pred = applied(source, test.ids, test.langs)
    assert np.array_equal(prob, test.prob, equal_nan=True) and np.array_equal(pred, test.pred)


def edit(run, split, change):
    file = run / "probabilities" / f"{split}.parquet"
    change(pq.read_table(file).to_pandas()).to_parquet(file)


@pytest.mark.parametrize("method", ["auto", *METHODS])
@pytest.mark.parametrize("task", [PAIR, TASKS["stereotype"], TASKS["implicitness"]], ids=lambda task: task.label_type)
def test_a_moved_ensemble_repeats_its_test_rows_and_serves_unknown_languages(tmp_path, task, method):
    truth = world(task, rows=210)
    _, _, splits = combine(tmp_path / "old/out", *three_runs(tmp_path / "old", task, truth), "--method", method)
    source, test = Source((tmp_path / "old").rename(tmp_path / "new") / "out"), splits["test"]
    assert_repeats(source, test)
    assert abs(test.prob - by_id(truth["test"], test.ids).prob).mean() < 0.12
    unknown, unseen = (applied(source, test.ids, np.full(len(test), lang, object)) for lang in ("und", "fra"))
    assert np.array_equal(unknown, unseen) and (unknown[1] == test.pred).mean() > 0.85
    if task.label_type == "exclusive":
        assert np.allclose(test.prob.sum(axis=1), 1) and (test.pred.sum(axis=1) == 1).all()


def test_given_weights_and_a_global_threshold_are_a_plain_average(tmp_path, runs):
    record, metrics, splits = combine(tmp_path / "out", *runs, "--weights", "7,3,0", "--thresholds", "global")
    test = splits["test"]
    first, second = (by_id(read_probabilities(run / "probabilities")["test"], test.ids).prob for run in runs[:2])
    assert test.prob == pytest.approx(0.7 * first + 0.3 * second, abs=1e-6)
    each = [
        f1_score(test.gold[test.langs == x], test.prob[test.langs == x] >= 0.5, average="macro") for x in {*test.langs}
    ]
    assert metrics["test"]["custom"]["score"] == pytest.approx(np.mean(each))
    assert record["method"] == "weighted" and [member["path"] for member in record["members"]] == ["../m0", "../m1"]
    assert not any(str(tmp_path) in (tmp_path / "out" / name).read_text() for name in ("ensemble.json", "report.html"))


def test_test_labels_change_nothing_that_is_fitted_or_predicted(tmp_path):
    truth, results = world(PAIR, rows=210), []
    gold = truth["test"].gold
    for name, labels in (("kept", gold), ("shuffled", gold[::-1]), ("removed", gold * np.nan)):
        runs = three_runs(tmp_path / name, PAIR, {**truth, "test": replace(truth["test"], gold=labels)})
        record, metrics, splits = combine(tmp_path / name / "out", *runs)
        assert ("test" in metrics) == (name != "removed")
        results.append((record, [(split.prob.tolist(), split.pred.tolist()) for split in splits.values()]))
    assert results[0] == results[1] == results[2]
    runs = three_runs(tmp_path / "absent", PAIR, {"validation": truth["validation"]})
    record, _, splits = combine(tmp_path / "absent/out", *runs)
    assert list(splits) == ["validation"] and all(record[key] == results[0][0][key] for key in FITTED)


def test_auto_keeps_the_adaptive_vote_for_twins_and_finds_a_clear_gain(tmp_path):
    truth = world(DETECT, rows=400)
    twins = [write_run(tmp_path / name, DETECT, opinions(DETECT, truth, 1)) for name in "ab"]
    assert combine(tmp_path / "twins", *twins)[0]["method"] == "adaptive"
    good = write_run(
        tmp_path / "good", DETECT, {name: replace(s, prob=0.45 + s.gold / 10) for name, s in truth.items()}
    )
    record, metrics, splits = combine(tmp_path / "out", *twins, good, "--thresholds", "global")
    assert record["method"] != "adaptive"
    assert metrics["test"]["polardetect"]["score"] == 1
    assert_repeats(Source(tmp_path / "out"), splits["test"])


def test_an_ensemble_in_which_one_member_won_loads_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("polarkit.ensembling.selection.offered_methods", lambda: [ENSEMBLE_METHODS["soft"]])
    truth = world(DETECT, rows=400)
    runs = [write_run(tmp_path / f"m{n}", DETECT, opinions(DETECT, truth, n, noise)) for n, noise in enumerate((9, 0))]
    record, _, splits = combine(tmp_path / "out", *runs, "--thresholds", "global")
    assert (record["method"], record["weights"]) == ("member", {"polardetect": [0, 1]})
    shutil.rmtree(runs[0])
    assert Ensemble.read(tmp_path / "out").member_folders(Source(tmp_path / "out")) == [Source(runs[1])]
    assert_repeats(Source(tmp_path / "out"), splits["test"])


@pytest.mark.parametrize("method", ["soft", "weighted", "hard", "stack"])
def test_members_may_cover_different_labels_and_languages(tmp_path, method):
    truth = world(POLAR, rows=150)
    runs = [write_run(tmp_path / p.name, p, only(opinions(POLAR, truth, 1), p.labels[::-1])) for p in POLAR.subtasks]
    joint = opinions(POLAR, truth, 2)
    for split in joint.values():
        split.prob[split.langs == "spa", 6:] = np.nan
    runs.append(write_run(tmp_path / "joint", POLAR, joint))
    record, metrics, splits = combine(tmp_path / "out", *runs, "--method", method)
    test = splits["test"]
    assert record["task"] == "polar" and list(metrics["test"]) == [part.name for part in POLAR.subtasks]
    assert abs(test.prob - by_id(truth["test"], test.ids).prob).mean(axis=0).max() < 0.17
    assert_repeats(Source(tmp_path / "out"), test)


def test_cells_that_no_member_covers_stay_unknown(tmp_path, runs, capsys):
    for run in runs:
        for split in ("validation", "test"):
            edit(run, split, lambda table: table.assign(prob_spam=table.prob_spam.where(table.lang != "spa")))
    for method in METHODS:
        test = combine(tmp_path / method, *runs, "--method", method)[2]["test"]
        assert np.array_equal(np.isnan(test.prob[:, 1]), test.langs == "spa")
        assert not test.pred[test.langs == "spa", 1].any()
    assert "no member gives a probability" in capsys.readouterr().out


def test_the_stack_finds_a_member_that_wins_some_languages_and_loses_others(tmp_path):
    task = TASKS["polardetect"]
    truth = world(task, rows=6000, langs=("khm", "tur"))
    strong, weak = ([opinions(task, truth, seed, noise=noise) for seed in (1, 2)] for noise in (0.3, 3.0))
    runs = []
    for number, wins in enumerate(("khm", "tur")):
        # One seed gives both views the same order of rows.
        splits = {
            name: replace(own, prob=np.where(own.langs[:, None] == wins, own.prob, weak[number][name].prob))
            for name, own in strong[number].items()
        }
        runs.append(write_run(tmp_path / wins, task, splits))
    record, metrics, _ = combine(tmp_path / "auto", *runs)
    stacker = record["stackers"]["polarization"]
    khmer, turkish = (np.add(stacker["weights"][:3], stacker["by_language"][lang][:3])[1:] for lang in ("khm", "tur"))
    assert khmer[0] > 2 * khmer[1] and turkish[1] > 2 * turkish[0]
    vote = combine(tmp_path / "vote", *runs, "--method", "adaptive")[1]
    assert metrics["test"][task.name]["score"] > vote["test"][task.name]["score"] + 0.01


def test_the_italian_cells_enter_the_fit_only_on_request(tmp_path):
    task = TASKS["polartype"]
    truth = world(task)
    truth["validation"].gold[truth["validation"].langs == "ita", 0] = 0
    run = write_run(tmp_path / "run", task, opinions(task, truth, 1))
    wary, trusting = (
        combine(tmp_path / str(len(flag)), run, *flag)[2]["test"] for flag in ([], ["--trust_all_labels"])
    )
    italian = wary.langs == "ita"
    assert trusting.prob[italian, 0].mean() < 0.2 < 0.3 < wary.prob[italian, 0].mean()


def test_out_of_fold_rows_join_the_fit_only_when_all_members_have_them(tmp_path):
    truth = world(PAIR, rows=90, splits=("validation", "test", "train"))
    runs = three_runs(tmp_path, PAIR, truth)
    edit(runs[1], "train", lambda table: table[:80])
    with_train, _, splits = combine(tmp_path / "all", *runs)
    assert len(splits["train"]) == 80
    (runs[2] / "probabilities/train.parquet").unlink()
    mixed, _, splits = combine(tmp_path / "mixed", *runs)
    assert "train" not in splits and "(--folds): m2." in mixed["notes"][-1]
    for run in runs[:2]:
        (run / "probabilities/train.parquet").unlink()
    assert combine(tmp_path / "none", *runs)[0]["calibration"] == mixed["calibration"] != with_train["calibration"]


def test_an_ensemble_is_a_member_and_a_change_at_any_depth_is_noticed(tmp_path, runs):
    combine(tmp_path / "inner", *runs[:2])
    _, _, splits = combine(tmp_path / "outer", tmp_path / "inner", runs[2])
    (runs[2] / "README.md").write_text("A better card.")
    assert_repeats(Source(tmp_path / "outer"), splits["test"])
    (runs[0] / "model.safetensors").write_text("retrained")
    with pytest.raises(UserError, match=r"member m0 .* has changed"):
        Ensemble.read(tmp_path / "inner").member_folders(Source(tmp_path / "inner"))
    write_json(runs[0] / "run.json", read_json(runs[0] / "run.json") | {"weights_hash": weights_hash(runs[0])})
    combine(tmp_path / "inner", *runs[:2], "--overwrite_output_dir")
    with pytest.raises(UserError, match=r"member inner .* has changed"):
        assert_repeats(Source(tmp_path / "outer"), splits["test"])
    shutil.rmtree(tmp_path / "inner")
    with pytest.raises(UserError, match="Move an ensemble and its members together"):
        assert_repeats(Source(tmp_path / "outer"), splits["test"])


@pytest.mark.parametrize("task", [PAIR, custom_task(("x", "y", "z"), exclusive=True), TASKS["polartype"]])
def test_bare_probabilities_name_their_task_but_cannot_score_text(tmp_path, task):
    write_probabilities(tmp_path / "bare", opinions(task, world(task, rows=60), 1))
    combine(tmp_path / "out", tmp_path / "bare")
    assert Ensemble.read(tmp_path / "out").task == task
    with pytest.raises(UserError, match="bare is a probability dataset without a model"):
        Ensemble.read(tmp_path / "out").member_folders(Source(tmp_path / "out"))


def test_a_collapsed_member_is_left_out_but_a_timid_one_is_not(tmp_path, runs):
    truth = world(PAIR, rows=150)
    flat = {name: replace(s, prob=0.3 + 0.3 * (s.langs == "eng")[:, None] + 0 * s.prob) for name, s in truth.items()}
    collapsed = write_run(tmp_path / "flat", PAIR, flat)
    timid = write_run(tmp_path / "timid", PAIR, opinions(PAIR, truth, 9, slope=0.01))
    record = combine(tmp_path / "out", collapsed, runs[0], timid, "--weights", "2,1,1")[0]
    assert [member["name"] for member in record["members"]] == ["m0", "timid"]
    assert record["weights"] == {"custom": [0.5, 0.5]} and "flat has collapsed" in record["notes"][0]
    assert "DO NOT TRUST" in combine(tmp_path / "alone", collapsed)[0]["notes"][0]


def test_operating_points_say_where_positives_are_too_few(tmp_path, runs):
    for run in runs:
        edit(run, "validation", lambda t: t.assign(gold_toxic=t.gold_toxic * (t.lang != "spa"), gold_spam=0))
    notes = combine(tmp_path / "out", *runs, "--min_precision", "0.9")[0]["notes"]
    assert notes[-2].startswith("toxic: precision") and notes[-2].endswith("Too few positives to tell in: spa.")
    assert notes[-1].startswith("spam: too few positives (0)")


@pytest.mark.parametrize(
    ("split", "change", "message"),
    [
        ("test", lambda t: t[1:], r"ids differ: .*m0, test.parquet, row \d+ \(id 'test-\d+'\) is not in .*m1"),
        (
            "validation",
            lambda t: t.assign(gold_spam=1 - t.gold_spam),
            r"gold_spam is . in .*m1, validation.parquet, row",
        ),
        ("test", lambda t: t.assign(lang="fra"), "languages differ"),
        ("test", lambda t: t.assign(id="same"), "row 2: the id 'same' is also in row 1"),
        ("test", lambda t: t.assign(id=None), "row 1: the id is empty"),
        ("test", lambda t: t.drop(columns="id"), "needs one id column"),
        ("test", lambda t: t.drop(columns="prob_spam"), r"test.parquet has no column prob_spam"),
        ("validation", lambda t: t.assign(prob_spam=-2.5), r"row 1 .* prob_spam: -2.5 is not a probability"),
        ("validation", lambda t: t.assign(prob_spam=np.inf), "inf is not a probability"),
        ("validation", lambda t: t.assign(prob_spam="high"), "must hold numbers"),
        ("test", lambda t: t.assign(prob_spam=t.prob_spam.where(t.index != 4)), "row 5 .* prob_spam is null or NaN"),
        ("validation", lambda t: t.assign(gold_spam=2), "2 is not 0 or 1"),
        ("validation", lambda t: t[:0], "m1 has no validation"),
        ("test", lambda t: t[:0], "m1 has no test"),
    ],
)
def test_a_faulty_member_gets_one_message_and_no_output(tmp_path, runs, split, change, message):
    edit(runs[1], split, change)
    with pytest.raises(SystemExit, match=message):
        combine(tmp_path / "out", *runs)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--weights 1,2", "2 values for 3 members"),
        ("--weights 1,2,3 --method stack", "takes no --weights"),
        ("--task polardetect", "No member has probabilities for polarization"),
        ("--languages eng", "only say how to read --data"),
        ("m0", "are the same member"),
        ("nowhere", "nowhere does not exist"),
        ("--push_to_hub --hub_model_id alice/all", "nobody else could apply"),
    ],
)
def test_a_faulty_command_gets_one_message_and_no_output(tmp_path, runs, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        combine(tmp_path / "out", *runs, *flags.split())
    assert not (tmp_path / "out").exists()


def test_finished_work_is_replaced_only_on_request(tmp_path, runs):
    out = tmp_path / "out"
    combine(out, *runs, "--method", "stack-forest")
    with pytest.raises(SystemExit, match="already holds finished work"):
        combine(out, *runs)
    with pytest.raises(SystemExit, match="is a member"):
        combine(out, out, "--overwrite_output_dir")
    assert combine(out, *runs, "--overwrite_output_dir")[0]["method"] == "adaptive"
    assert not list(out.glob("*.safetensors"))


def test_only_the_unlisted_page_and_table_of_errors_hold_text(tmp_path, runs):
    ids = read_probabilities(runs[0] / "probabilities")["test"].ids
    data, out = tmp_path / "posts.parquet", tmp_path / "out"
    pq.write_table(pa.table({"id": ids[1:], "text": [f"private words {x}" for x in ids[1:]]}), data)
    with pytest.raises(SystemExit, match="does not hold all the members' test ids"):
        combine(out, *runs, "--data", data)
    pq.write_table(pa.table({"id": ids, "text": [f"private words {x}" for x in ids]}), data)
    record = combine(out, *runs, "--data", data)[0]
    with_text = {file.name for file in out.rglob("*.*") if b"private words" in file.read_bytes()}
    assert with_text == {"errors.html", "label_errors.csv"}
    assert with_text.isdisjoint(record["files"])


def test_hub_members_are_pinned_and_the_pushed_ensemble_works_elsewhere(tmp_path, runs, hub):
    def push_run(run, name):
        flags = {"push_to_hub": True, "hub_model_id": name, "hub_public": False, "hub_overwrite": True}
        push(OutputOptions(**flags), run)

    push_run(runs[0], "alice/a")
    push_run(runs[1], "alice/b")
    command = ["alice/a", "alice/b", "--method", "stack-forest"]
    publish = ["--push_to_hub", "--hub_model_id", "alice/both"]
    record, _, splits = combine(tmp_path / "out", *command)
    with pytest.raises(SystemExit, match="holds a finished ensemble, and since then --members was"):
        combine(tmp_path / "out", "alice/a", *publish)
    assert combine(tmp_path / "out", *command, *publish)[0] == record
    hub.empty_cache()
    source = model_source("alice/both")
    assert_repeats(source, splits["test"])
    push_run(runs[2], "alice/a")
    assert (Ensemble.read(source.folder).member_folders(source)[0].folder / "model.safetensors").read_text() == "m0"
    nested = combine(tmp_path / "nested", "alice/both", "alice/a-probabilities")[0]["members"]
    assert nested[0]["revision"] == source.revision and nested[1]["probabilities_only"]


def test_an_ensemble_from_the_hub_cannot_name_local_folders(tmp_path, runs):
    combine(tmp_path / "out", *runs)
    with pytest.raises(UserError, match="folder on its author's machine"):
        Ensemble.read(tmp_path / "out").member_folders(Source(tmp_path / "out", "bob/all", "abc"))


def test_ensembling_does_not_import_torch(tmp_path, runs):
    code = "import sys, ensemble; ensemble.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, *runs, "--output_dir", tmp_path / "out"], cwd=ROOT)
    assert done.returncode == 0


@pytest.mark.parametrize("rows", [20, 60, 150])
def test_the_default_vote_follows_the_evidence_from_the_first_rows_on(rows):
    task, shares, gaps = custom_task(("a",)), [], []
    for seed in range(20):
        truth = world(task, 2000, seed=seed, splits=("test",), langs=("eng",))["test"]
        views = (100 + seed, 0.3, 1), (200 + seed, 8, 0.2)
        good, poor = (by_id(opinions(task, {"": truth}, *view)[""], truth.ids) for view in views)
        both = FitData(Languages.of(truth.langs), np.stack([good.prob, poor.prob]), truth.gold)
        weighed, alone = fit_candidates(
            FitOptions(task), [Candidate("adaptive"), Candidate("member", (1, 0))], both.take(np.arange(rows))
        )
        shares.append(weighed.weights["custom"][0])
        right = [
            (own.decide(own.combine(both.prob, both.languages), both.languages) == truth.gold).mean()
            for own in (weighed, alone)
        ]
        gaps.append(right[0] - right[1])
    assert np.mean(shares) > {20: 0.55, 60: 0.65, 150: 0.75}[rows] and np.mean(gaps) > -0.02
