"""No command loses a user's file or another command's work."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from running import ROOT, flags, predicted, read, trained

import ensemble
import predict
from polarkit.storage import output_folder
from polarkit.training import estimators

JOB = {"data": Path(__file__).parent / "cases" / "plain.csv", "labels": "rude", "model": "tfidf"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("outputs") / "run", **JOB)


@pytest.fixture(params=["train", "ensemble"])
def command(request, run):
    """Either script, as a function of its folder and further flags."""

    def make(folder, **options):
        if request.param == "train":
            trained(folder, **JOB, **options)
        else:
            ensemble.main([str(run), *flags(output_dir=folder, **options)])
        return folder

    return make


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_an_ensemble_leaves_an_interrupted_training_whole(run, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as stopped, pytest.raises(SystemExit):
        stopped.setattr(estimators, "log_main", lambda message: "fold 2" in message and sys.exit(1))
        trained(tmp_path, **JOB, folds=2)
    before = contents(tmp_path)
    for overwrite in (None, True):
        with pytest.raises(SystemExit, match="holds an unfinished run"):
            ensemble.main([str(run), *flags(output_dir=tmp_path, overwrite_output_dir=overwrite)])
    assert contents(tmp_path) == before
    capsys.readouterr()
    assert read(trained(tmp_path, **JOB, folds=2), "run")["folds"] == 2 and "fold 1" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["chapter.txt", "draft/chapter.txt", "settings.json", "progress/log"])
@pytest.mark.parametrize("finished", [False, True])
def test_a_users_own_unfinished_folder_is_refused_and_kept(command, tmp_path, name, finished):
    if finished:
        command(tmp_path)
    (tmp_path / "unfinished" / name).parent.mkdir(parents=True)
    (tmp_path / "unfinished" / name).write_text('{"data": "mine"}')
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=r"polarkit did not make .*unfinished"):
        command(tmp_path, overwrite_output_dir=True)
    assert contents(tmp_path) == before


def test_a_second_process_leaves_the_folder_to_the_first(command, tmp_path, monkeypatch):
    monkeypatch.setattr(output_folder, "LOCK_SECONDS", 0)
    first = output_folder.OutputFolder(tmp_path, "ensemble.json")
    with first.claimed({"members": [], "method": "soft", "thresholds": "global"}, overwrite=False):
        first.draft.mkdir()
        (first.draft / "half").write_text("written")
        before = contents(tmp_path)
        with pytest.raises(SystemExit, match="Another process is writing"):
            command(tmp_path, overwrite_output_dir=True)
        assert contents(tmp_path) == before


def test_of_two_ensembles_at_once_one_is_saved_whole(run, tmp_path):
    words = [sys.executable, "ensemble.py", run, "--output_dir", tmp_path / "out", "--method"]
    both = [subprocess.Popen([*words, way], cwd=ROOT, stdout=subprocess.PIPE, text=True) for way in ("soft", "hard")]
    saved = ["Saved" in process.communicate()[0] for process in both]
    assert sorted(saved) == [False, True]
    assert read(tmp_path / "out", "ensemble")["method"] == ("soft", "hard")[saved.index(True)]
    assert len(predicted(tmp_path / "out", JOB["data"])) == 20 and not (tmp_path / "out" / "unfinished").exists()


@pytest.mark.parametrize("moves", range(5))
def test_an_interruption_while_moving_into_place_is_mended_by_the_same_command(command, tmp_path, monkeypatch, moves):
    wanted, replace, done = contents(command(tmp_path / "out")), Path.replace, []

    def interrupted(path, target):
        if "unfinished" not in target.parts:
            if len(done) == moves:
                raise KeyboardInterrupt
            done.append(path)
        return replace(path, target)

    with monkeypatch.context() as stopped, pytest.raises(SystemExit, match="130"):
        stopped.setattr(Path, "replace", interrupted)
        command(tmp_path / "out", overwrite_output_dir=True)
    assert contents(command(tmp_path / "out", overwrite_output_dir=True)) == wanted


@pytest.mark.parametrize("name", ["probabilities", "metrics.json"])
def test_overwriting_never_writes_through_a_link(command, tmp_path, name):
    folder, outside = command(tmp_path / "out"), tmp_path / "outside"
    wanted = contents(folder)
    outside.mkdir()
    (folder / name).symlink_to(shutil.move(folder / name, outside))
    for file in filter(Path.is_file, outside.rglob("*")):
        file.write_text("mine")
    before = contents(outside)
    assert contents(command(folder, overwrite_output_dir=True)) == wanted
    assert contents(outside) == before and not (folder / name).is_symlink()


@pytest.mark.parametrize("linked", [False, True])
def test_a_users_file_under_a_name_that_the_new_run_needs_is_kept(tmp_path, capsys, linked):
    folder = trained(tmp_path / "out", **JOB)
    (tmp_path / "outside").mkdir()
    (folder / "folds").symlink_to(tmp_path / "outside") if linked else (folder / "folds").write_text("mine")
    with pytest.raises(SystemExit, match=r"polarkit did not write .*folds"):
        trained(folder, **JOB, folds=2, overwrite_output_dir=True)
    assert read(folder, "run")["folds"] == 1 and not contents(tmp_path / "outside")
    (folder / "folds").unlink()
    capsys.readouterr()
    assert read(trained(folder, **JOB, folds=2, overwrite_output_dir=True), "run")["folds"] == 2
    assert "Fitting" not in capsys.readouterr().err


def test_a_record_cannot_have_a_file_outside_its_folder_deleted(tmp_path):
    folder = trained(tmp_path / "out", **JOB)
    (tmp_path / "notes.txt").write_text("mine")
    (folder / "run.json").write_text(json.dumps(read(folder, "run") | {"files": ["../notes.txt"]}))
    with pytest.raises(SystemExit, match="delete it yourself"):
        trained(folder, **JOB, overwrite_output_dir=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "line",
    [
        "{} --input - --output posts.csv < posts.csv",
        "cat posts.csv | {} --input - --output posts.csv",
        "cat posts.csv | {} --input /dev/stdin --output posts.csv",
        "{} --input posts.csv >> posts.csv",
    ],
)
def test_a_prediction_never_replaces_its_input(run, tmp_path, line):
    shutil.copy(JOB["data"], tmp_path / "posts.csv")
    line = line.format(f"'{sys.executable}' '{ROOT}/predict.py' --model '{run}'")
    done = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "would replace the input" in done.stderr
    assert contents(tmp_path) == {Path("posts.csv"): JOB["data"].read_bytes()}


def test_a_prediction_never_replaces_a_file_of_its_model(run):
    with pytest.raises(SystemExit, match="would replace the input"):
        predict.main(flags(model=run, input=JOB["data"], output=run / "probabilities" / "validation.parquet"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_prediction_whose_pipe_is_idle(run, number):
    words = [sys.executable, "predict.py", "--model", run, "--input", "-"]
    with subprocess.Popen(words, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        # More than one block of input, so that the first rows come out while the rest of a block is waited for.
        threading.Thread(target=os.write, args=(process.stdin.fileno(), (b"a post " * 15 + b"\n") * 11_000)).start()
        for _ in range(8192):
            process.stdout.readline()
        process.send_signal(number)
        try:
            assert process.wait(20) == 128 + number
        finally:
            process.kill()


@pytest.mark.parametrize("copies", [False, True])
def test_folds_that_an_earlier_release_began_are_continued_only_if_they_are_still_the_same(
    tmp_path, monkeypatch, copies
):
    rows = JOB["data"].read_text()
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.csv").write_text(rows + "a post,0\nRT @ann: a post,0\n" * copies)
    (tmp_path / "data" / "dev.csv").write_text("text,rude\none,0\ntwo,1\n")
    job = JOB | {"data": tmp_path / "data", "folds": 2}
    with monkeypatch.context() as earlier, pytest.raises(SystemExit):
        earlier.setattr("polarkit.training.plan.differ_as_copies", lambda _: False)
        earlier.setattr(estimators, "log_main", lambda message: "fold 2" in message and sys.exit(1))
        trained(tmp_path / "run", **job)
    with pytest.raises(SystemExit, match="splits it otherwise") if copies else contextlib.nullcontext():
        assert read(trained(tmp_path / "run", **job), "run")["folds"] == 2


@pytest.mark.parametrize("stop", ["errors.html", "label_errors.csv", "run.json"])
def test_an_interruption_never_makes_the_table_of_errors_pass_for_an_edited_one(tmp_path, monkeypatch, stop):
    wanted, replace = contents(trained(tmp_path, **JOB)), Path.replace

    def interrupted(path, target):
        if target == tmp_path / stop:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as stopped, pytest.raises(SystemExit, match="130"):
        stopped.setattr(Path, "replace", interrupted)
        trained(tmp_path, **JOB, overwrite_output_dir=True)
    # Other settings abandon the draft, and remove what it had moved into place.
    trained(tmp_path, **JOB, text_preparation="clean", overwrite_output_dir=True)
    assert contents(trained(tmp_path, **JOB, overwrite_output_dir=True)) == wanted
