"""polarkit as users install it, run outside the checkout. It borrows only the packages that it declares."""

import functools
import importlib.metadata
import io
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import sentencepiece
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tiny import tiny_backbone

ROOT = Path(__file__).parent.parent
SOURCES = ["polarkit", "scripts", "train.py", "ensemble.py", "predict.py", "pyproject.toml", "README.md", ".gitignore"]
COMMANDS = ("train", "ensemble", "predict", "sample", "shares", "score", "export")
ALONE = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]


def call(*words, cwd=None):
    done = subprocess.run([str(word) for word in words], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's sources, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=0"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        call(*git, *words)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "pip", "wheel", *ALONE, "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


def declared_packages():
    """Those that `pip install .` would bring."""
    wanted = [(text, "") for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]]
    found = set()
    while wanted:
        text, extra = wanted.pop()
        needed = Requirement(text)
        if not needed.marker or needed.marker.evaluate({"extra": extra}):
            for new in {(canonicalize_name(needed.name), own) for own in ("", *needed.extras)} - found:
                found.add(new)
                wanted += [(own, new[1]) for own in importlib.metadata.requires(new[0]) or ()]
    return {name for name, _ in found}


@functools.cache
def borrowed_entries():
    """The top files and folders of those packages, and of pip's and hatchling's."""
    tools = {"pip", "hatchling", "pathspec", "pluggy", "trove-classifiers", "tomlkit"}
    files = (file for name in declared_packages() | tools for file in importlib.metadata.files(name))
    # Several packages share the folder google.
    return {Path(*file.parts[: 2 if file.parts[0] == "google" else 1]) for file in files if file.parts[0] != ".."}


def deberta_with_only_an_spm_file(folder):
    """As mDeBERTa is published."""
    tiny_backbone(folder, "deberta-v2", pad_token_id=0)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    model, texts = io.BytesIO(), pd.read_csv(ROOT / "examples" / "sample" / "train" / "eng.csv").text
    special = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    special |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=150, minloglevel=2, **special
    )
    (folder / "spm.model").write_bytes(model.getvalue())
    return folder


def install(requirement, folder):
    """Make an environment whose only polarkit is the installed one, and return its folder of commands."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/*/site-packages"))
    for entry in borrowed_entries():
        (site / entry).parent.mkdir(exist_ok=True)
        (site / entry).symlink_to(sysconfig.get_path("purelib") / entry)
    call(folder / "bin" / "python", "-m", "pip", "install", *ALONE, "--no-compile", requirement, cwd=folder)
    return folder / "bin"


def test_the_wheel_holds_the_whole_package_and_nothing_beside_it(repository, wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    package = set(call("git", "-C", repository, "ls-files", "polarkit").splitlines())
    assert names == package | {f"polarkit/{script}.py" for script in COMMANDS}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_ensembles_and_predicts(source, repository, wheel, tmp_path):
    commands = install(wheel if source == "wheel" else f"git+{repository.as_uri()}", tmp_path / "env")
    work = shutil.copytree(ROOT / "examples", tmp_path / "work")
    data = ["--task", "polartype", "--data", "sample", "--output_dir", "run"]
    # Starting torch is most of this test's time, so only one install trains a network.
    if source == "wheel":
        launch = [commands / "python", "-m", "accelerate.commands.accelerate_cli", "launch", "-m", "polarkit.train"]
        backbone = deberta_with_only_an_spm_file(tmp_path / "backbone")
        call(*launch, *data, "--model", backbone, "--max_steps", 8, cwd=work)
    else:
        call(commands / "polarkit-train", *data, "--model", "tfidf", cwd=work)
    call(commands / "polarkit-ensemble", "run", "--method", "soft", "--output_dir", "both", cwd=work)
    call(commands / "polarkit-predict", "--model", "both", "--input", "new_posts.csv", "--output", "out.csv", cwd=work)
    scored = pd.read_csv(work / "out.csv")
    assert list(scored["id"]) == list(pd.read_csv(work / "new_posts.csv")["id"])
    assert scored["prob_political"].between(0, 1).all()
    if source == "git":
        call(commands / "polarkit-shares", "out.csv", "--output", "shares.csv", cwd=work)
        assert pd.read_csv(work / "shares.csv").share[0] == pytest.approx(scored["prob_political"].mean())
        assert all(call(commands / f"polarkit-{name}", "--help").startswith("usage") for name in COMMANDS[3:])
    assert str(tmp_path) in call(commands / "python", "-c", "import polarkit; print(polarkit.__file__)", cwd=work)


NOTEBOOK = """
import pandas as pd
import polarkit
from polarkit.ensemble import ensemble
from polarkit.sample import sample
from polarkit.shares import shares
from polarkit.train import train

posts = pd.read_csv("posts.csv")
runs = [train(data=posts, labels=["political"], model="tfidf", folds=k, output_dir=f"run{k}") for k in (2, 3)]
scored = posts.assign(prob_political=0.3)
assert shares(scored, sample(scored, rows=10).assign(political=0)).labelled[0] == 10
print(polarkit.__file__, *polarkit.load(ensemble(runs, output_dir="both")).predict(["A post."])[0])
"""


@pytest.mark.parametrize("source", ["wheel", "clone"])
def test_the_python_api_works_in_another_folder(source, wheel, tmp_path):
    # scripts/install.sh has made the environment of these tests find the clone.
    python = install(wheel, tmp_path / "env") / "python" if source == "wheel" else sys.executable
    shutil.copy(ROOT / "examples" / "sample" / "train" / "eng.csv", tmp_path / "posts.csv")
    package, *columns = call(python, "-c", NOTEBOOK, cwd=tmp_path).splitlines()[-1].rsplit(" ", 2)
    assert Path(package).is_relative_to(tmp_path if source == "wheel" else ROOT)
    assert columns == ["prob_political", "political"]


def test_every_dependency_is_pinned_within_its_range():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(line.partition(";")[0].split("==") for line in lines if "==" in line)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, project["dependencies"] + project["optional-dependencies"]["int8"]):
        assert pins[canonicalize_name(needed.name)] in needed.specifier


def test_the_sample_has_distinct_posts_and_both_values_of_every_label_in_every_file():
    tables = [pd.read_csv(file, index_col=["id", "text"]) for file in (ROOT / "examples" / "sample").glob("*/*.csv")]
    assert len(tables) == 12 and all((table.nunique() == 2).all() for table in tables)
    posts = pd.concat(tables)
    assert posts.index.get_level_values("text").is_unique
    assert (posts.max(axis=1) == posts["polarization"]).all()
