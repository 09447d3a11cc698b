"""Pushing and fetching through the real hf_xet, which has its own connections, retries and errors."""

import re

import pytest
from hf_xet import XetConfig
from pushing import MODEL, assert_hub_has, finished_run, flags
from xet_server import STORAGE_TOKEN, XetHub

from polarkit import upload
from polarkit.errors import UserError
from polarkit.storage.hub import model_source

UPLOAD_STEPS = ["xet-write-token", "/v1/xorbs/", "/shards"]
DOWNLOAD_STEPS = ["/reconstructions/", "/cas/chunks/"]


@pytest.fixture
def xet_hub(monkeypatch, tmp_path_factory):
    server = XetHub(monkeypatch, tmp_path_factory)
    yield server
    server.stop()


@pytest.fixture
def run(tmp_path):
    return finished_run(tmp_path / "run")


def test_a_run_goes_through_xet_and_back_without_telemetry_or_the_users_token(xet_hub, run, monkeypatch):
    # As on a user's machine.
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", False)
    assert dict(XetConfig().items())["telemetry.enabled"]
    upload.push(flags(), run)
    assert xet_hub.repos[MODEL].files["model.safetensors"] == (run / "model.safetensors").read_bytes()
    assert_hub_has(run)
    requests = "\n".join(xet_hub.requests)
    assert all(step in requests for step in UPLOAD_STEPS + DOWNLOAD_STEPS)
    assert not re.search("telemetry|agent-harnesses", requests)
    assert not dict(XetConfig().items())["telemetry.enabled"]
    assert xet_hub.shown_to_storage <= {f"Bearer {STORAGE_TOKEN}", None}


@pytest.mark.parametrize(
    ("step", "fault", "wait"), [("xet-write-token", "drop", 1), ("/v1/xorbs/", 503, 1), ("/shards", 429, 20)]
)
def test_a_fault_that_outlasts_xets_own_retries_does_not_stop_a_push(xet_hub, run, step, fault, wait):
    xet_hub.fail(step, fault, times=3)
    upload.push(flags(), run)
    assert xet_hub.waits[0] == wait
    assert_hub_has(run)


@pytest.mark.parametrize(("step", "fault"), [("/reconstructions/", 503), ("/cas/chunks/", "drop")])
def test_a_fault_that_outlasts_xets_own_retries_does_not_stop_a_download(xet_hub, run, step, fault):
    upload.push(flags(), run)
    xet_hub.fail(step, fault, times=3)
    assert_hub_has(run)
    assert xet_hub.waits[0] == 1


@pytest.mark.parametrize(
    ("step", "fault", "message", "waits"),
    [
        ("/v1/xorbs/", 403, "403.*storage.*token", []),
        ("xet-write-token", 503, "503.*on its side", [1, 4, 10]),
        ("/shards", "drop", "connection", [1, 4, 10]),
    ],
)
def test_a_lasting_fault_of_xet_gives_advice(xet_hub, run, step, fault, message, waits):
    xet_hub.fail(step, fault)
    with pytest.raises(UserError, match=f"{message}.*Everything is saved in"):
        upload.push(flags(), run)
    assert xet_hub.waits == waits
    assert xet_hub.shown_to_storage <= {f"Bearer {STORAGE_TOKEN}"}


@pytest.mark.parametrize(
    ("step", "fault", "message"), [("/reconstructions/", 403, "403.*token"), ("/cas/chunks/", "cut", "connection")]
)
def test_a_lasting_fault_of_xet_while_fetching_gives_advice(xet_hub, run, step, fault, message):
    upload.push(flags(), run)
    xet_hub.fail(step, fault)
    with pytest.raises(UserError, match=message):
        model_source("alice/run")


def test_a_push_shows_its_size_and_its_progress(xet_hub, run, capsys):
    upload.push(flags(), run)
    shown = capsys.readouterr().err
    assert re.match(r"Pushing 6 files \([\d.]+kB\) to alice/run", shown)
    assert re.search(r"model\.safetensors.*2\.00kB / 2\.00kB", shown)


def test_the_hubs_words_are_shown_though_xet_drops_them(xet_hub, run):
    xet_hub.fail("xet-write-token", 403, message="Private repository storage limit reached")
    with pytest.raises(UserError, match="403 for alice/run: Private repository storage limit reached"):
        upload.push(flags(), run)


def test_the_rate_limits_window_is_waited_out_though_xet_drops_its_headers(xet_hub, run):
    xet_hub.use_up_rate_limit("xet-write-token", 240)
    upload.push(flags(), run)
    assert xet_hub.waits == [241]
