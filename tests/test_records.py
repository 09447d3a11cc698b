"""An odd record or other weights are refused, in one message, by every command that opens them."""

import json
import shutil
from pathlib import Path

import pytest
from running import predicted, read, trained
from safetensors.numpy import load_file, save_file
from test_data_corpus import load, write
from tiny import polar_folder, tiny_backbone

import ensemble
import polarkit
from polarkit.errors import UserError
from polarkit.shared_tasks.polar import CREDIT as POLAR_CREDIT
from polarkit.storage.files import content_hash

FROZEN = Path(__file__).parent / "format1"
PLAIN = {"data": Path(__file__).parent / "cases" / "plain.csv", "labels": "rude", "model": "tfidf"}
ODD_RUNS = [
    *({"folds": folds} for folds in (0, 1, 3, "2", None)),
    *({"format_version": version} for version in (0, "1", True)),
    {"preparation": "stemmed"},
    {"kind": "oracle"},
    {"labels": ["other"]},
    {"languages": "eng"},
    {"flags": None},
    {"flags": {"text_column": 3}},
    {"data": []},
    {"files": ["/etc/passwd"]},
    {"task_definition": {"name": "x", "labels": [], "kind": "binary"}},
    {"task_definition": {"name": "x", "labels": ["polarization"], "kind": "ordinal"}},
    {"task_definition": {"name": "x", "labels": ["polarization"], "kind": "binary", "parent": "other"}},
]
ODD_ENSEMBLES = [
    {"members": []},
    {"members": [{"name": "run", "labels": ["polarization"]}] * 2},
    {"method": "oracle"},
    {"methods": {"polardetect": "oracle"}},
    {"methods": {}},
    {"method": "hard", "methods": {"polardetect": "hard"}},
    *({"weights": {"polardetect": weights}} for weights in ([1], [0, 0], [2, -1], [float("nan"), 1])),
    {"thresholds": {"polarization": {"pooled": 7, "by_language": {}}}},
    {"thresholds": {"other": {"pooled": 0.5, "by_language": {}}}},
    {"stackers": {"polarization": {"weights": [1], "by_language": {}}}},
    {"calibration": {"members": [{}], "result": {}}},
    {"calibration": {"members": [{}, {}], "result": {"polarization": {"temperature": 2}}}},
    {"forests": ["../other"]},
]


def changed(tmp_path, name, change):
    folder = shutil.copytree(FROZEN, tmp_path / "copy") / name
    (folder / f"{name}.json").write_text(json.dumps(read(folder, name) | change))
    return folder


def assert_refused_everywhere(folder, message):
    with pytest.raises(UserError, match=message):
        polarkit.load(folder)
    with pytest.raises(SystemExit, match=message):
        predicted(folder, FROZEN / "posts.csv")
    with pytest.raises(SystemExit, match=message):
        ensemble.main([str(folder), "--output_dir", str(folder.parent / "out")])
    with pytest.raises(SystemExit, match=message):
        trained(folder.parent / "out", **PLAIN, teacher=folder, dry_run=True)


@pytest.mark.parametrize(
    ("name", "change"), [*(("run", odd) for odd in ODD_RUNS), *(("ensemble", odd) for odd in ODD_ENSEMBLES)], ids=str
)
def test_an_odd_record_is_refused(tmp_path, name, change):
    assert_refused_everywhere(changed(tmp_path, name, change), f"The {name} in .* is damaged")


@pytest.mark.parametrize("name", ["run", "ensemble"])
def test_a_later_format_is_refused_whatever_else_it_holds(tmp_path, name):
    assert_refused_everywhere(changed(tmp_path, name, {"format_version": 99, "files": 1}), "later release. Upgrade")


def test_a_run_with_an_odd_record_can_be_trained_again(tmp_path):
    assert (
        read(trained(changed(tmp_path, "run", {"folds": 0}), **PLAIN, overwrite_output_dir=True), "run")["folds"] == 1
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    job = {"task": "polardetect", "data": polar_folder(folder / "data", (30, 30, 5)), "max_steps": 2, "folds": 2}
    trained(folder / "transformer", **job, model=tiny_backbone(folder / "backbone"))
    trained(folder / "probe", **job, model="probe", backbone=folder / "backbone")
    trained(folder / "tfidf", **job, model="tfidf")
    ensemble.main([str(folder / "tfidf"), "--method", "stack-forest", "--output_dir", str(folder / "forest")])
    return folder


@pytest.mark.parametrize(
    "file",
    [
        *("transformer/model", "transformer/folds/1/model", "probe/backbone/model", "probe/probe"),
        *("tfidf/tfidf", "tfidf/languages/identifier", "forest/forest-polardetect"),
    ],
)
def test_half_zeroed_weights_are_refused(models, tmp_path, file):
    path = shutil.copytree(models, tmp_path / "copy") / f"{file}.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[: -len(content) // 3].ljust(len(content), b"\0"))
    with pytest.raises(UserError, match="weights are not those"):
        polarkit.load(tmp_path / "copy" / file.split("/")[0])


def test_swapped_weights_are_refused(models, tmp_path):
    run = shutil.copytree(models / "transformer", tmp_path / "run")
    save_file(load_file(run / "folds" / "1" / "model.safetensors"), run / "model.safetensors")
    with pytest.raises(SystemExit, match="weights are not those"):
        predicted(run, FROZEN / "posts.csv")
    with pytest.raises(SystemExit, match="weights are not those"):
        ensemble.main([str(run), "--output_dir", str(tmp_path / "out")])


def test_a_lora_run_is_checked_with_or_without_its_adapter(models, tmp_path):
    run = trained(tmp_path, task="polardetect", data=models / "data", model=models / "backbone", lora=True, max_steps=2)
    record = read(run, "run")
    early = {"versions": {"polarkit": "0.2.0"}, "weights_hash": content_hash(run, run.rglob("*.safetensors"))}
    for written in (record | early, record):
        (run / "run.json").write_text(json.dumps(written))
        assert polarkit.load(run).predict("bal")
    shutil.rmtree(run / "adapter")
    assert polarkit.load(run).predict("bal")
    shutil.copy(models / "transformer" / "model.safetensors", run)
    with pytest.raises(UserError, match="weights are not those"):
        polarkit.load(run)


@pytest.mark.parametrize(
    ("prefix", "lang", "label", "credit"),
    [
        ("msg", "", "polarization", None),
        ("tel", "en", "x", None),
        ("tel", "", "x", None),
        ("tel", "", "polarization", POLAR_CREDIT),
        ("eng", "en", "x", POLAR_CREDIT),
    ],
)
def test_only_polars_own_ids_bring_its_credit(tmp_path, prefix, lang, label, credit):
    rows = [[f"{prefix}_{n:032x}", lang, f"post {n}", n % 2] for n in range(20)]
    assert load(write(tmp_path / "a.csv", ["id", "lang", "text", label], *rows), "--labels", label).credit == credit


def test_users_state_their_own_credit_and_licence_and_ensembles_inherit_them(tmp_path):
    first = trained(tmp_path / "a", **PLAIN, data_credit="Labelled by <our> lab.", license="CC BY 4.0")
    second = trained(tmp_path / "b", **PLAIN, license="For our lab only")
    for name, words in {"same": [first], "mixed": [first, second], "own": [first, "--license", "mit"]}.items():
        ensemble.main([*map(str, words), "--output_dir", str(tmp_path / name)])
    for name, tag in {"a": "cc-by-4.0", "b": "other", "same": "cc-by-4.0", "mixed": "other", "own": "mit"}.items():
        card = (tmp_path / name / "README.md").read_text()
        assert f"\nlicense: {tag}\n" in card and "POLAR" not in card
        assert ("Labelled by &lt;our&gt; lab." in card) == (name != "b")
        assert ("For our lab only" in card) == (tag == "other")
