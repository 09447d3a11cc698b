"""export.py: its card's snippet, run with nothing but its two packages, against predict.py."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from polarkit.export import export, main
from running import ROOT, flags, read, scores, texts_of, trained
from test_probe_hidden_layer import force_hidden_layer
from tiny import CUES, polar_folder, tiny_backbone

import ensemble
import polarkit
from polarkit.data.preparation import clean, noise_for_re
from polarkit.errors import UserError

pytest.importorskip("onnxscript")

ODD_TEXTS = [
    "",
    " ",
    "a",
    "Bal\tCUEA\u00a0 kon!\n",
    "e\u0301 İ 中文 👩‍👩‍👧 https://x.y/z bal",
    "cuea " * 90,
    "bal <pad> kon </s>",
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = polar_folder(tmp_path_factory.mktemp("data") / "polar", (80, 30, 10))
    posts = pd.concat(pd.read_csv(file).assign(lang=file.stem) for file in sorted(folder.glob("train/*.csv")))
    mood = np.where(posts.text.str.contains(CUES["political"]), "sour", np.where(posts.polarization, "keen", "calm"))
    posts.assign(mood=mood).to_csv(folder.parent / "own.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    return [tiny_backbone(tmp_path_factory.mktemp(family), family) for family in ("xlm-roberta", "bert")]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A folder with onnxruntime, tokenizers and the numpy that the first requires, for a Python that sees no other."""
    folder = tmp_path_factory.mktemp("packages")
    for package in map(importlib.metadata.distribution, ("onnxruntime", "tokenizers", "numpy")):
        for name in {file.parts[0] for file in package.files} - {".."}:
            (folder / name).symlink_to(package.locate_file(name))
    return folder


def by_the_card(folder, bare, texts, languages):
    (snippet,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    arguments = [texts, languages][: 1 + ("languages" in snippet)]
    program = f"import sys; sys.path.append({str(bare)!r})\n{snippet}print(json.dumps(list(classify(*{arguments!r}))))"
    done = subprocess.run([sys.executable, "-I", "-S", "-"], input=program, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def gap_to_polarkit(run, folder, bare, texts, precision=None):
    """The largest difference of a score. The decisions must be the same, where they are not on the edge."""
    model, languages = polarkit.load(run, precision=precision), np.resize(["eng", "spa", "deu"], len(texts)).tolist()
    table, labels = pd.DataFrame(model.predict(texts, languages, scores=True)), model.task.labels
    own, applied = zip(*by_the_card(folder, bare, texts, languages), strict=True)
    for row in np.flatnonzero((np.abs(scores(table) - 0.5) > 0.02).all(axis=1)):
        assert applied[row] == [label for label in labels if table[label][row]]
    return np.abs(pd.DataFrame(own)[list(labels)].to_numpy() - scores(table)).max()


@pytest.mark.parametrize("kind", ["transformer", "probe"])
@pytest.mark.parametrize(
    "options",
    [
        {"labels": "polarization", "text_preparation": "clean", "language_column": "none"},
        {"labels": "political,religious", "folds": 2},
        {"labels": "mood", "folds": 2},
        {"task": "polar"},
    ],
    ids=["binary", "multi-label", "exclusive", "parent"],
)
def test_the_cards_snippet_gives_predicts_scores(data, backbones, bare, tmp_path, monkeypatch, kind, options):
    # Probes without a hidden layer are among those of the released formats.
    force_hidden_layer(monkeypatch)
    several = ",".join(map(str, backbones[: 1 + ("task" in options)]))
    model = {"model": kind, "backbone": several} if kind == "probe" else {"model": backbones[0], "max_steps": 40}
    run = trained(tmp_path / "run", data=data if "task" in options else data.parent / "own.csv", **model, **options)
    main([str(run), *flags(output=tmp_path / "export")])
    assert gap_to_polarkit(run, tmp_path / "export", bare, texts_of(data / "test") + ODD_TEXTS) < 1e-4
    if kind == "probe":
        assert (run / "hidden.safetensors").exists()
        assert gap_to_polarkit(run, tmp_path / "export", bare, [""]) < 1e-4


@pytest.mark.parametrize("kind", ["transformer", "probe"])
def test_an_int8_export_is_what_int8_runs(data, backbones, bare, tmp_path, kind):
    model = {"model": kind, "backbone": backbones[1]} if kind == "probe" else {"model": backbones[1], "max_steps": 40}
    run, text = trained(tmp_path / "run", data=data, task="polardetect", **model), ["bal cuea kon"]
    folder = export(run, output=tmp_path / "export", int8=True)
    files = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    assert files == ["README.md", "config.json", "onnx/model.onnx", "tokenizer.json"]
    assert gap_to_polarkit(run, folder, bare, text, "int8") < 1e-6 < gap_to_polarkit(run, folder, bare, text)
    assert gap_to_polarkit(run, folder, bare, texts_of(data / "test")) < 0.05
    config = read(folder, "config")
    assert config["id2label"] == {"0": "not_polarization", "1": "polarization"}
    assert config["thresholds"] == {"polarization": 0.5}


def test_a_traced_architecture_exports_too(data, bare, tmp_path):
    model = tiny_backbone(tmp_path / "model", "llama")
    run = trained(tmp_path / "run", data=data, task="polartype", model=model, max_steps=20)
    folder = export(run, output=tmp_path / "export")
    # This tokenizer gives an empty text no token at all.
    assert max(gap_to_polarkit(run, folder, bare, texts) for texts in (ODD_TEXTS, [""])) < 1e-4


def test_probes_of_every_released_format_export(bare, tmp_path):
    records = sorted((ROOT / "tests").glob("format*/**/run.json"))
    probes = [record.parent for record in records if json.loads(record.read_text())["kind"] == "probe"]
    assert len(probes) > 1
    for number, run in enumerate(probes):
        assert gap_to_polarkit(run, export(run, output=tmp_path / str(number)), bare, ODD_TEXTS) < 1e-4


def test_what_can_not_be_exported_is_refused_and_nothing_is_lost(data, backbones, tmp_path, monkeypatch):
    job = {"data": data, "task": "polardetect"}
    tfidf = trained(tmp_path / "tfidf", **job, model="tfidf")
    probe = trained(tmp_path / "probe", **job, model="probe", backbone=backbones[0])
    ensemble.main([str(tfidf), str(probe), *flags(output_dir=tmp_path / "both")])
    before, new = sorted(tmp_path.rglob("*")), tmp_path / "new"
    for run, output, message in [
        (tfidf, new, "Only a probe or a transformer can be exported"),
        (tmp_path / "both", new, r"Export one of its members \(.*probe'?\), or train a student"),
        (tmp_path / "absent", new, "does not exist"),
        (probe, probe, "exists already"),
        (probe, probe / "run.json", "exists already"),
    ]:
        with pytest.raises(UserError, match=message):
            export(run, output=output)
    with monkeypatch.context() as patched:
        patched.setattr("polarkit.exporting.write_export_card", lambda *_: sys.exit("stopped"))
        with pytest.raises(SystemExit, match="stopped"):
            export(probe, output=new)
    assert sorted(tmp_path.rglob("*")) == before

    new.mkdir()
    monkeypatch.chdir(new)
    assert (export(probe, output=".") / "README.md").exists() and len(list(Path().iterdir())) == 4
    shutil.copy(backbones[1] / "model.safetensors", probe / "backbone")
    with pytest.raises(UserError, match="its weights are not those"):
        export(probe, output=tmp_path / "other")


def test_a_label_never_enters_the_snippet(data, backbones, bare, tmp_path):
    posts, label = pd.read_csv(data.parent / "own.csv"), '"); raise SystemExit # ```'
    posts.assign(mood=posts.mood.replace("sour", label)).to_csv(tmp_path / "odd.csv", index=False)
    run = trained(tmp_path / "run", data=tmp_path / "odd.csv", labels="mood", model=backbones[0], max_steps=2)
    ((own, _),) = by_the_card(export(run, output=tmp_path / "export"), bare, ["bal"], None)
    assert label in own


@pytest.mark.parametrize("seed", range(3))
def test_the_exported_pattern_cleans_as_polarkit_does(seed):
    random, pattern = np.random.default_rng(seed), re.compile(noise_for_re())
    pieces = ["a", " ", "www.", "HTTP://", "\u200d", *map(chr, random.integers(0x1F000, 0x1FB00, 30))]
    pieces += [*map(chr, random.integers(0x2000, 0x3300, 30)), "\ufe0f", "\U000e0041", "©"]
    for text in ("".join(random.choice(pieces, 12)) for _ in range(300)):
        assert " ".join(pattern.sub(" ", text).split()) == clean(text)
