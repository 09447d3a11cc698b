"""Pushing and fetching through the unmodified clients, against the loopback Hub."""

import json
import re
import shutil

import pytest
from pushing import DATASET, MODEL, assert_hub_has, contents, finished_run, flags

from polarkit import upload
from polarkit.data.sources import read_posts
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions
from polarkit.storage.files import read_json
from polarkit.storage.hub import PAIRING, dataset_folder, model_source, probabilities_hash, probabilities_source
from polarkit.storage.hub_faults import hub_errors


@pytest.fixture
def run(tmp_path):
    return finished_run(tmp_path / "run")


def test_a_push_is_private_and_holds_only_what_polarkit_wrote(hub, run):
    for stray in ("errors.html", "train.csv", ".env", "optimizer.safetensors", "probabilities/notes.txt"):
        (run / stray).write_text("private")
    upload.push(flags(), run)
    common = {".gitattributes", PAIRING, "README.md"}
    assert set(hub.repos[MODEL].files) == common | {"metrics.json", "model.safetensors", "run.json"}
    assert set(hub.repos[DATASET].files) == common | {"validation.parquet", "test.parquet"}
    assert hub.repos[MODEL].private and hub.repos[DATASET].private
    assert_hub_has(run)
    hub.log_in("hf_bob_write")
    hub.empty_cache()
    with pytest.raises(UserError, match=r"alice/run is neither .* If it is private, log in"):
        probabilities_source("alice/run")


def test_load_dataset_opens_the_folder_and_the_pushed_dataset(hub, tmp_path):
    from datasets import load_dataset

    run = finished_run(tmp_path / "run", splits=("train", "validation", "test"))
    upload.push(flags(), run)
    local, pushed = load_dataset(str(run / "probabilities")), load_dataset("alice/run-probabilities")
    assert set(local) == set(pushed) == {"train", "validation", "test"}
    assert all(local[split].to_dict() == pushed[split].to_dict() for split in local)
    assert pushed["test"]["gold_political"][:2] == [None, 1]


def test_a_member_is_fetched_without_its_weights(hub, run):
    upload.push(flags(), run)
    source, _ = probabilities_source("alice/run")
    assert (source.repo_id, source.revision) == ("alice/run", hub.repos[MODEL].refs["main"])
    assert not [request for request in hub.requests if request.endswith("model.safetensors")]


def test_a_bare_dataset_is_a_member(hub, run):
    upload.push(flags(), run)
    for ref in ("alice/run-probabilities", str(run / "probabilities")):
        source, folder = probabilities_source(ref)
        assert source is None
        assert probabilities_hash(folder) == probabilities_hash(run / "probabilities")


def test_a_run_uploaded_by_hand_brings_its_own_probabilities(hub, run):
    hub.add("alice/run", {name.as_posix(): data for name, data in contents(run).items()})
    assert_hub_has(run)


def test_revisions_lead_to_their_own_weights_and_probabilities(hub, run, tmp_path):
    upload.push(flags(), run)
    first = hub.repos[MODEL].refs["v1"] = hub.repos[MODEL].refs["main"]
    second = finished_run(tmp_path / "second", seed=1)
    upload.push(flags("--hub_overwrite"), second)
    assert_hub_has(second)
    assert_hub_has(run, f"alice/run@{first}")
    assert_hub_has(run, "alice/run@v1")
    with pytest.raises(UserError, match="alice/run@v2 names a revision"):
        model_source("alice/run@v2")


@pytest.mark.parametrize("stopped_at", ["datasets/.*/commit", "models/.*/commit", "run.git/info/lfs"])
def test_a_half_finished_push_pairs_nothing_wrongly_and_can_be_repeated(hub, run, tmp_path, stopped_at):
    upload.push(flags(), run)
    second = finished_run(tmp_path / "second", seed=1)
    hub.fail(stopped_at, 500)
    with pytest.raises(UserError, match="Everything is saved in"):
        upload.push(flags("--hub_overwrite"), second)
    assert_hub_has(run)
    hub.faults.clear()
    upload.push(flags("--hub_overwrite"), second)
    assert_hub_has(second)


def test_a_dataset_without_its_history_counts_only_if_its_files_are_the_same(hub, run, tmp_path):
    upload.push(flags(), run)
    hub.add(DATASET[1], hub.repos[DATASET].files, "dataset")
    assert_hub_has(run)
    other = finished_run(tmp_path / "other", seed=1) / "probabilities"
    hub.add(DATASET[1], {file.name: file.read_bytes() for file in other.iterdir()}, "dataset")
    with pytest.raises(UserError, match="probabilities of another model"):
        probabilities_source("alice/run")


def test_other_work_is_replaced_only_when_asked_and_then_leaves_no_stale_file(hub, tmp_path):
    upload.push(flags(), finished_run(tmp_path / "first", splits=("train", "validation", "test")))
    second, before = finished_run(tmp_path / "second", seed=1), hub.repos[DATASET].refs["main"]
    for action, folder in [(upload.check_push, tmp_path / "new"), (upload.push, second)]:
        with pytest.raises(UserError, match=r"already holds other work.*--hub_overwrite"):
            action(flags(), folder)
    assert hub.repos[DATASET].refs["main"] == before
    upload.push(flags("--hub_overwrite"), second)
    assert "train.parquet" not in hub.repos[DATASET].files


def test_a_commit_that_lands_during_the_upload_is_not_overwritten(hub, run, monkeypatch):
    def someone_else_pushes(request):
        if re.search("models/.*/commit", request):
            hub.repos[MODEL].commit({"run.json": b"theirs"})

    monkeypatch.setattr(hub, "next_fault", someone_else_pushes)
    with pytest.raises(UserError, match="Someone else pushed"):
        upload.push(flags(), run)
    assert hub.repos[MODEL].files == {"run.json": b"theirs"}


def test_pushing_the_same_run_again_changes_nothing(hub, run):
    upload.push(flags(), run)
    head = hub.repos[MODEL].commit({**hub.repos[MODEL].files, "LICENSE": b"Added by the owner."})
    upload.check_push(flags(), run)
    upload.push(flags(), run)
    assert hub.repos[MODEL].refs["main"] == head


@pytest.mark.parametrize(("kind", "name"), [MODEL, DATASET])
def test_an_existing_public_repo_needs_hub_public(hub, run, kind, name):
    hub.add(name, {}, kind)
    for action in (upload.check_push, upload.push):
        with pytest.raises(UserError, match=f"{name} is public. Pass --hub_public"):
            action(flags("--hub_overwrite"), run)
    assert not hub.lfs
    upload.push(flags("--hub_public"), run)
    assert not hub.repos[MODEL].private and not hub.repos[DATASET].private


def test_hub_public_opens_a_run_that_was_pushed_privately(hub, run):
    upload.push(flags(), run)
    upload.push(flags("--hub_public"), run)
    hub.log_in("")
    assert_hub_has(run)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("token", "message"),
    [("", "log in"), ("hf_expired", "401.*log in"), ("hf_alice_read", "403.*permission"), ("hf_bob_write", "403")],
)
def test_write_access_is_checked_before_any_work(hub, tmp_path, token, message, exists):
    if exists:
        hub.add("alice/run", {})
    hub.log_in(token)
    with pytest.raises(UserError, match=message):
        upload.check_push(flags("--hub_public"), tmp_path / "new")


@pytest.mark.parametrize("repo", ["run", "a/b/c", "alice/run@main", "alice/a--b", "alice/" + "x" * 90, "/tmp/run"])
def test_an_unusable_id_is_refused_before_any_work(hub, tmp_path, repo):
    with pytest.raises(UserError, match=r"USER/NAME|valid Hub id"):
        upload.check_push(flags(repo=repo), tmp_path / "new")
    assert not hub.repos


STEPS = ["repos/create", "preupload", "lfs/objects/batch", "PUT /lfs", "datasets/.*/commit", "models/.*/commit"]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("fault", [429, 500, "drop", "lose"])
def test_a_passing_fault_does_not_stop_a_push(hub, run, step, fault):
    hub.fail(step, fault, times=1)
    upload.push(flags(), run)
    assert hub.faults[0].times == 0
    assert_hub_has(run)


LASTING = {401: "log in", 403: "permission", 429: "rate limit", 500: "on its side", "drop": "connection"}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("fault", "message"), LASTING.items())
def test_a_lasting_fault_gives_one_message_and_leaves_the_run_intact(hub, run, step, fault, message):
    before = contents(run)
    hub.fail(step, fault)
    with pytest.raises(UserError, match=f"{message}.*Everything is saved in") as refusal:
        upload.push(flags(), run)
    assert "hf_alice_write" not in str(refusal.value)
    assert contents(run) == before
    hub.faults.clear()
    upload.push(flags(), run)
    assert "run.json" in hub.repos[MODEL].files


def test_a_push_without_xet_shows_its_progress_on_a_terminal(hub, run, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    upload.push(flags(), run)
    assert re.search(r"model\.safetensors: 100%.*2\.00k/2\.00k", capsys.readouterr().err)


def test_a_403_gives_the_hubs_own_words_and_both_causes(hub, run):
    hub.fail("models/.*/commit", 403, message="Private repository storage limit reached.")
    with pytest.raises(
        UserError, match=r"403 for alice/run: Private repository storage limit reached\. .*quota.*token"
    ):
        upload.push(flags(), run)
    assert hub.waits == []


def test_a_file_that_the_storage_refuses_gives_its_words(hub, run, monkeypatch):
    def refuse(handler, kind, name):
        error = {"code": 403, "message": "Over the quota"}
        return {"objects": [{**wanted, "error": error} for wanted in json.loads(handler.body)["objects"]]}

    monkeypatch.setattr(hub.handler, "lfs_batch", refuse)
    with pytest.raises(UserError, match=r"refused the files.*Over the quota.*Everything is saved"):
        upload.push(flags(), run)


def test_a_repo_that_needs_xet_says_how_to_turn_it_on(hub, run, monkeypatch):
    def ask_for_xet(handler, **_):
        return {"files": [{"path": PAIRING, "uploadMode": "xet", "shouldIgnore": False}]}

    monkeypatch.setattr(hub.handler, "preupload", ask_for_xet)
    with pytest.raises(UserError, match="Unset the `HF_HUB_DISABLE_XET`"):
        upload.check_push(flags(), run)


@pytest.mark.parametrize("step", ["validate-yaml", "models/.*/commit"])
def test_a_push_waits_out_the_rate_limits_window_and_says_how_long(hub, run, step, caplog):
    hub.use_up_rate_limit(step, 290)
    upload.push(flags(), run)
    assert hub.waits == [291] and re.search(r"(?i)rate limit.* 291(\.0| )s", caplog.text)
    assert_hub_has(run)


def test_a_download_waits_out_the_rate_limits_window(hub, run):
    upload.push(flags(), run)
    hub.use_up_rate_limit("GET /api/", 290)
    assert_hub_has(run)
    assert hub.waits == [291]


@pytest.mark.parametrize(
    ("status", "headers", "waits"),
    [
        (429, {}, [20, 80, 200]),
        (429, {"Retry-After": "45"}, [46] * 3),
        (429, {"Retry-After": "45", "RateLimit": '"api";r=0;t=90'}, [91] * 3),
        (429, {"Retry-After": "Thu, 01 Jan 1970 00:02:00 GMT"}, [21] * 3),
        (429, {"Retry-After": "Thu, 01 Jan 1970 00:00:00 GMT"}, [1] * 3),
        (503, {"Retry-After": "45"}, [46] * 3),
        (503, {"Retry-After": "soon"}, [1, 4, 10]),
    ],
)
def test_the_headers_set_the_waits(hub, tmp_path, monkeypatch, status, headers, waits):
    monkeypatch.setattr("polarkit.storage.hub_faults.time", lambda: 100)
    hub.fail("repos/create", status, times=3, headers=headers)
    upload.check_push(flags(), tmp_path / "new")
    assert hub.waits == waits


def test_a_limit_that_lasts_an_hour_is_reported_and_not_waited_for(hub, run):
    hub.use_up_rate_limit("/commit/", 3500)
    with pytest.raises(UserError, match=r"rate limit\. Try again in 59 minutes\. Everything is saved"):
        upload.push(flags(), run)
    assert hub.waits == []


@pytest.mark.parametrize("step", ["validate-yaml", "repos/create", "models/.*/commit"])
def test_a_gateways_web_page_gives_one_message(hub, run, step):
    hub.fail(step, 502)
    with pytest.raises(UserError, match=r"^The Hub answered 502 for alice/run\. The fault is on its side"):
        upload.push(flags(), run)
    assert hub.waits


def test_a_web_page_in_the_clients_own_check_of_the_card_is_retried(hub, run, monkeypatch):
    create = hub.handler.create

    # polarkit checks the cards before it creates a repo, and the client does so again at each commit.
    def create_and_break(handler):
        if not hub.faults:
            hub.fail("validate-yaml", 502, times=1)
        return create(handler)

    monkeypatch.setattr(hub.handler, "create", create_and_break)
    upload.push(flags(), run)
    assert hub.waits == [1]
    assert_hub_has(run)


def test_a_login_page_in_the_hubs_place_gives_one_message(hub, run):
    hub.fail("", 200)
    with pytest.raises(UserError, match=r"web page.*proxy"):
        upload.check_push(flags(), run)


def test_a_local_file_that_is_no_json_is_not_blamed_on_the_hub():
    with pytest.raises(json.JSONDecodeError), hub_errors("alice/run"):
        json.loads("<html>")


@pytest.mark.parametrize("step", ["GET /api/models", "/resolve/", "/datasets/"])
@pytest.mark.parametrize(("fault", "message"), LASTING.items())
def test_a_fault_while_fetching_gives_one_message(hub, run, step, fault, message):
    upload.push(flags(), run)
    hub.fail(step, fault)
    with pytest.raises(UserError, match=message):
        probabilities_source("alice/run")


@pytest.mark.parametrize("fault", [429, 500, "drop", "cut"])
def test_a_passing_fault_does_not_spoil_a_download(hub, run, fault):
    upload.push(flags(), run)
    hub.fail("GET /api/models", fault, times=1)
    hub.fail("GET .*safetensors", fault, times=1)
    assert_hub_has(run)
    assert [fault.times for fault in hub.faults] == [0, 0]


@pytest.mark.parametrize("by_setting", [False, True])
def test_cached_copies_work_offline(hub, run, by_setting):
    upload.push(flags(), run)
    assert_hub_has(run)
    hub.set_offline(True) if by_setting else hub.stop()
    assert_hub_has(run)
    assert_hub_has(run, f"alice/run@{hub.repos[MODEL].refs['main']}")
    with pytest.raises(UserError, match=r"alice/other.*(HF_HUB_OFFLINE|network)"):
        model_source("alice/other")


def test_an_old_cached_copy_is_the_last_resort_and_is_announced(hub, run, tmp_path, capsys):
    upload.push(flags(), run)
    assert_hub_has(run)
    second = finished_run(tmp_path / "second", seed=1)
    upload.push(flags("--hub_overwrite"), second)
    hub.fail("/api/", 500)
    assert_hub_has(run)
    assert "Using the cached alice/run@" in capsys.readouterr().err
    hub.faults[0].times = 1
    assert_hub_has(second)


def test_a_record_cannot_have_a_file_outside_its_folder_pushed(hub, run, tmp_path):
    (tmp_path / "notes.txt").write_text("private")
    record = read_json(run / "run.json")
    (run / "run.json").write_text(json.dumps({**record, "files": [*record["files"], "../notes.txt"]}))
    with pytest.raises(UserError, match="not a file inside that folder"):
        upload.push(flags(), run)
    assert not hub.repos


def test_what_is_no_run_is_named_without_fetching_its_weights(hub, tmp_path):
    hub.add("bob/encoder", {"model.safetensors": b"weights"})
    (tmp_path / "stopped" / "unfinished").mkdir(parents=True)
    refs = {"bob/encoder": "not a polarkit run", tmp_path / "stopped": "not finished", tmp_path / "gone": "not exist"}
    for ref, message in refs.items():
        with pytest.raises(UserError, match=message):
            model_source(str(ref))
    assert not [request for request in hub.requests if request.endswith("model.safetensors")]


def test_a_folder_wins_over_a_hub_id_of_the_same_name(hub, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "alice/run@2")
    assert model_source("alice/run@2").repo_id is None
    assert not hub.requests


def test_a_dataset_is_fetched_at_its_revision(hub):
    repo = hub.add("bob/posts", {"train.csv": b"old"}, "dataset")
    first = repo.refs["main"]
    repo.commit({"train.csv": b"new"})
    assert (dataset_folder("bob/posts", lambda _: []) / "train.csv").read_bytes() == b"new"
    assert (dataset_folder(f"bob/posts@{first}", lambda _: []) / "train.csv").read_bytes() == b"old"


def test_only_the_chosen_configuration_of_a_dataset_is_fetched(hub):
    configs = [
        {"config_name": "one", "data_files": "./one/*.csv", "default": True},
        {"config_name": "two", "data_dir": "two", "data_files": [{"split": "test", "path": "**/*.csv"}]},
    ]
    files = {name: f"text\n{name}\n".encode() for name in ("one/a.csv", "two/b.csv", "two/deep/c.csv")}
    hub.add("bob/posts", {**files, "README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()}, "dataset")
    texts = read_posts("bob/posts", None, ReadOptions(dataset_config_name="two")).texts
    assert texts.tolist() == ["two/b.csv", "two/deep/c.csv"]
    assert not any("one/a.csv" in request for request in hub.requests)
    assert read_posts("bob/posts", None, ReadOptions()).texts.tolist() == ["one/a.csv"]
    hub.set_offline(True)
    assert read_posts("bob/posts", None, ReadOptions()).texts.tolist() == ["one/a.csv"]


@pytest.mark.parametrize("pattern", ["{url}/posts.csv", "{outside}", "a/../../posts.csv", "zip://a.csv::{outside}"])
def test_a_card_cannot_point_outside_its_dataset(hub, tmp_path, pattern):
    (outside := tmp_path / "posts.csv").write_text("text\nprivate\n")
    (tmp_path / "set" / "a").mkdir(parents=True)
    configs = [{"config_name": "default", "data_files": pattern.format(url=hub.url, outside=outside)}]
    (tmp_path / "set" / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    with pytest.raises(UserError, match="has no table"):
        read_posts(str(tmp_path / "set"), None, ReadOptions())
    assert not hub.requests


def test_only_the_chosen_subfolder_of_a_dataset_without_a_card_is_fetched(hub):
    hub.add("bob/posts", {f"{name}/train.csv": f"text\n{name}\n".encode() for name in "ab"}, "dataset")
    with pytest.raises(UserError, match="no subfolder 'c'"):
        read_posts("bob/posts", None, ReadOptions(dataset_config_name="c"))
    assert read_posts("bob/posts", None, ReadOptions(dataset_config_name="a")).texts.tolist() == ["a"]
    assert not any("b/train.csv" in request for request in hub.requests)
