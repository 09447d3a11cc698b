"""The three scripts against the loopback Hub, from training to a scored submission."""

import io
import json
import re
import subprocess
import sys

import pandas as pd
import pytest
from tiny import polar_folder, tiny_backbone

import ensemble
import polarkit
import predict
import train
from polarkit.storage.files import read_json
from scripts import score

TRANSFORMERS = {
    "binary": ["--task", "polardetect"],
    "multi-label": ["--task", "polartype", "--lora"],
    "clean": ["--task", "polartype", "--text_preparation", "clean"],
    "context": ["--task", "polartype", "--text_preparation", "context"],
}
TEXTS = ["bal cueb kon", "", "cuea 😀 https://example.org/x   mira", "zed cuec " * 2000]
# Runs each card's snippet as it stands, then on other texts, in a process that can't import polarkit.
STOCK_USER = """
import json, os, re, sys
sys.modules["polarkit"] = None
jobs, texts = json.load(sys.stdin)
results = []
for folder, snippet in jobs:
    os.chdir(folder)
    exec(snippet, {})
    changed = re.sub(r"(?m)^texts = \\[.The first.*$", "texts = given", snippet)
    changed = re.sub(r"(?m)^posts = .*$", "posts = [('', text, '') for text in given]", changed)
    exec(changed, {"given": texts, "print": results.append})
print(json.dumps(results))
"""


def run(script, *words):
    script.main([str(word) for word in words])


def push_as(name):
    return "--push_to_hub", "--hub_model_id", f"alice/{name}"


def snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def pushed_card(hub, name, kind="model"):
    return hub.repos[kind, f"alice/{name}"].files["README.md"].decode()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("private-home")
    polar_folder(home / "data", rows=(60, 30, 20))
    # Large weights make the output depend on every token, though there is hardly any training.
    tiny_backbone(home / "backbone", initializer_range=0.3)
    return home


@pytest.fixture(scope="module")
def commands(home):
    """The command of each finished run. With --push_to_hub added, it only pushes."""
    network = ["--model", home / "backbone", "--max_steps", 6, "--learning_rate", 5e-3]
    flags = {name: [*own, *network] for name, own in TRANSFORMERS.items()}
    flags["tfidf"] = ["--task", "polartype", "--model", "tfidf"]
    commands = {name: [*own, "--data", home / "data", "--output_dir", home / name] for name, own in flags.items()}
    for command in commands.values():
        run(train, *command)
    return commands


@pytest.fixture
def pushed_ensemble(hub, commands, tmp_path):
    for name in ("multi-label", "tfidf"):
        run(train, *commands[name], *push_as(name))
    hub.empty_cache()
    run(
        ensemble,
        "alice/multi-label",
        "alice/tfidf",
        "--method",
        "soft",
        "--output_dir",
        tmp_path / "both",
        *push_as("both"),
    )
    hub.empty_cache()
    return tmp_path / "both"


def test_runs_ensembled_by_hub_id_give_a_submission_with_the_ensembles_score(pushed_ensemble, home, tmp_path, capsys):
    test, submission = home / "data" / "test", tmp_path / "submission.zip"
    run(predict, "--model", "alice/both", "--input", test, "--submission", "--output", submission)
    capsys.readouterr()
    run(score, "--task", "polartype", "--gold", test, "--pred", submission, "--json")
    scored, fitted = json.loads(capsys.readouterr().out), read_json(pushed_ensemble / "metrics.json")["test"]
    assert scored["score"] == pytest.approx(fitted["polartype"]["score"], abs=1e-9)
    assert scored["by_language"] == pytest.approx(fitted["polartype"]["by_language"], abs=1e-9)


def test_no_text_token_local_path_or_training_state_is_uploaded(hub, pushed_ensemble, home):
    texts = [text for file in (home / "data").rglob("*.csv") for text in pd.read_csv(file)["text"]]
    secrets = [secret.encode() for secret in (*texts, "hf_alice_write", home.name, str(home.parent), sys.prefix)]
    assert len(hub.repos) == 6 and all(repo.private for repo in hub.repos.values())
    for repo in hub.repos.values():
        for name, content in repo.files.items():
            assert not re.search(r"optimizer|checkpoint|errors|\.(bin|pt|pkl)$", name)
            assert not [secret for secret in secrets if secret in content], name
            if name.endswith(".parquet"):
                columns = pd.read_parquet(io.BytesIO(content)).columns
                assert all(re.fullmatch("id|lang|(prob|score|gold|pred)_.*", column) for column in columns)


def test_an_ensemble_keeps_its_pinned_members_and_works_offline(hub, pushed_ensemble, home, tmp_path):
    expected = polarkit.load("alice/both").predict(TEXTS)
    hub.set_offline(True)
    assert polarkit.load("alice/both").predict(TEXTS) == expected
    hub.set_offline(False)

    other = ["--task", "polartype", "--model", "tfidf", "--data", home / "data", "--max_train_samples", 50]
    run(train, *other, "--output_dir", tmp_path / "other", *push_as("tfidf"), "--hub_overwrite")
    hub.empty_cache()
    assert polarkit.load("alice/both").predict(TEXTS) == expected


def test_the_polarkit_and_datasets_snippets_run(hub, pushed_ensemble, home, monkeypatch, capsys):
    for name, folder in {"tfidf": home / "tfidf", "both": pushed_ensemble}.items():
        capsys.readouterr()
        exec(snippet(pushed_card(hub, name)), {})
        from_hub = capsys.readouterr().out
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            exec(snippet((folder / "README.md").read_text(encoding="utf-8")), {})
        assert capsys.readouterr().out == from_hub and "prob_political" in from_hub
    exec(snippet(pushed_card(hub, "both-probabilities", "dataset")), {})
    assert "pred_political" in capsys.readouterr().out


def test_stock_pipeline_gives_predicts_scores_from_a_folder_and_a_hub_id(hub, commands, home, tmp_path):
    jobs, expected = [], []
    for name in TRANSFORMERS:
        run(train, *commands[name], *push_as(name))
        jobs.append([str(home / name), snippet((home / name / "README.md").read_text(encoding="utf-8"))])
        jobs.append([str(tmp_path), snippet(pushed_card(hub, name))])
        for ref in (home / name, f"alice/{name}"):
            texts = (f"--text={text}" for text in TEXTS)
            run(predict, "--model", ref, *texts, "--scores", "--output", tmp_path / "out.parquet")
            expected.append(pd.read_parquet(tmp_path / "out.parquet").filter(like="score_"))
    hub.empty_cache()
    user = [sys.executable, "-c", STOCK_USER]
    done = subprocess.run(user, input=json.dumps([jobs, TEXTS]), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for table, rows in zip(expected, json.loads(done.stdout.splitlines()[-1]), strict=True):
        stock = pd.DataFrame([{f"score_{one['label']}": one["score"] for one in row} for row in rows])
        assert stock[table.columns].to_numpy() == pytest.approx(table.to_numpy(), abs=1e-4)
        assert table.std().max() > 1e-3


def test_a_backbone_a_teacher_and_data_may_be_hub_ids(hub, commands, home, tmp_path):
    def contents(folder):
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")}

    first = hub.add("bob/encoder", contents(home / "backbone")).refs["main"]
    hub.repos["model", "bob/encoder"].commit({"README.md": b"Withdrawn."})
    hub.add("bob/posts", contents(home / "data"), "dataset")
    run(train, *commands["tfidf"], *push_as("tfidf"))
    refs = ["--model", f"bob/encoder@{first}", "--data", "bob/posts", "--teacher", "alice/tfidf"]
    run(train, "--task", "polartype", *refs, "--max_steps", 2, "--output_dir", tmp_path / "run", *push_as("student"))
    assert "\nbase_model: bob/encoder\n" in pushed_card(hub, "student")


@pytest.mark.parametrize(("token", "status"), [("hf_expired", 401), ("hf_alice_read", 403)])
def test_a_token_that_cannot_write_stops_the_run_before_training(hub, commands, tmp_path, token, status):
    hub.log_in(token)
    with pytest.raises(SystemExit, match=f"error: The Hub answered {status}"):
        run(train, *commands["binary"], "--output_dir", tmp_path / "run", *push_as("run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("fault", [401, 403, 429, 500, "drop"])
def test_a_failed_push_is_repeated_without_training_again(hub, commands, tmp_path, fault):
    folder = tmp_path / "run"
    command = [*commands["tfidf"], "--output_dir", folder, *push_as("run")]
    hub.fail("models/.*/commit", fault)
    with pytest.raises(SystemExit, match=r"error: .*Everything is saved in .* the same command again"):
        run(train, *command)
    saved = {file: file.stat().st_mtime_ns for file in folder.rglob("*")}
    hub.faults.clear()
    run(train, *command)
    assert {file: file.stat().st_mtime_ns for file in folder.rglob("*")} == saved
    assert polarkit.load("alice/run").predict(TEXTS) == polarkit.load(folder).predict(TEXTS)


def test_a_run_of_an_earlier_release_is_pushed_though_its_data_is_now_read_otherwise(hub, commands, tmp_path):
    command = [*commands["tfidf"], "--output_dir", tmp_path / "run"]
    run(train, *command)
    record = read_json(tmp_path / "run" / "run.json")
    record["data"]["fingerprint"] = "other"
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    with pytest.raises(SystemExit, match="the data has changed"):
        run(train, *command, *push_as("run"))
    (tmp_path / "run" / "run.json").write_text(json.dumps(record | {"versions": {"polarkit": "0.2.0"}}))
    run(train, *command, *push_as("run"))
    assert polarkit.load("alice/run").predict(TEXTS) == polarkit.load(tmp_path / "run").predict(TEXTS)


def test_a_card_that_the_hub_would_refuse_stops_auto_before_training(hub, home, tmp_path, monkeypatch):
    monkeypatch.setattr("hub_server.language_codes", set)
    command = ["--labels", "polarization", "--data", home / "data", "--model", "auto", "--backbone", home / "backbone"]
    with pytest.raises(SystemExit, match=r'"language" .* is not valid.*Train without --push_to_hub'):
        run(train, *command, "--output_dir", tmp_path / "run", *push_as("run"))
    assert not (tmp_path / "run").exists() and not hub.repos


def test_a_card_that_the_hub_would_refuse_stops_a_run_before_training(hub, home, tmp_path, monkeypatch):
    hub.add("bob/encoder", {file.name: file.read_bytes() for file in (home / "backbone").iterdir()})
    monkeypatch.setattr("hub_server.is_repo_id", lambda value: False)
    command = ["--task", "polartype", "--data", home / "data", "--model", "bob/encoder"]
    with pytest.raises(SystemExit, match=r'"base_model" with value "bob/encoder".*Train without --push_to_hub'):
        run(train, *command, "--output_dir", tmp_path / "run", *push_as("run"))
    assert not (tmp_path / "run").exists() and ("model", "alice/run") not in hub.repos
