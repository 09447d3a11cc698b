"""The rules that docs/architecture.md states, and its three examples of an extension."""

import ast
import graphlib
import json
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

from polarkit.registry import ENSEMBLE_METHODS, MODEL_KINDS, SHARED_TASKS
from polarkit.tasks import TASKS

PAGE = (ROOT / "docs" / "architecture.md").read_text()
PACKAGE = {
    path.relative_to(ROOT / "polarkit").as_posix(): ast.parse(path.read_text())
    for path in sorted((ROOT / "polarkit").rglob("*.py"))
}
SCRIPTS = {path.name: ast.parse(path.read_text()) for path in [*ROOT.glob("*.py"), *ROOT.glob("scripts/*.py")]}


def runtime_nodes(node):
    """Without the imports that only a type checker makes."""
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from runtime_nodes(child)


def imported_names(tree):
    for node in runtime_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_files(tree):
    files = (name.removeprefix("polarkit.").replace(".", "/") + ".py" for name in imported_names(tree) if "." in name)
    return {file for file in files if file in PACKAGE}


def test_a_module_imports_only_from_its_own_layer_and_those_before_it():
    rows = re.findall(r"^\| (`.*?) \|", PAGE.split("## Layers")[1].split("\n## ")[0], re.M)
    depth = {name.rstrip("/"): number for number, row in enumerate(rows) for name in re.findall("`(.*?)`", row)}
    # The package's own `load` imports the predictor when it is called.
    graph = {file: imported_files(tree) for file, tree in PACKAGE.items() if file != "__init__.py"}
    assert set(depth) == {file.split("/")[0] for file in graph}
    edges = [(file, other) for file, others in graph.items() for other in others]
    assert len(edges) > 300
    assert [edge for edge in edges if depth[edge[1].split("/")[0]] > depth[edge[0].split("/")[0]]] == []
    # This raises on a cycle.
    graphlib.TopologicalSorter(graph).prepare()


def test_every_file_that_the_page_names_exists():
    known = [*PACKAGE, *(f"scripts/{name}" for name in SCRIPTS), "tests/test_architecture.py"]
    named = re.findall(r"`([\w/]+\.py)`", PAGE)
    assert named and [name for name in named if not any(f"/{file}".endswith(f"/{name}") for file in known)] == []


def test_only_the_flags_know_argparse():
    assert [file for file, tree in PACKAGE.items() if "argparse" in imported_names(tree)] == ["settings/flags.py"]


def test_every_class_has_a_docstring():
    classes = [node for tree in (PACKAGE | SCRIPTS).values() for node in ast.walk(tree) if type(node) is ast.ClassDef]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def test_only_the_fast_folder_uses_torchs_internals():
    def uses_them(tree):
        names = [*imported_names(tree), *(ast.unparse(node) for node in ast.walk(tree) if type(node) is ast.Attribute)]
        return any(
            re.search(r"^triton\b|^torch\.ops\b|^torch(\.\w+)*\._[a-zA-Z]|\.grad_scale$", name) for name in names
        )

    users = {file for file, tree in (PACKAGE | SCRIPTS).items() if uses_them(tree)}
    assert {file.rpartition("/")[0] for file in users} == {"models/fast"}


def test_no_module_tests_for_the_name_of_a_kind_a_method_or_a_shared_task():
    names = {*MODEL_KINDS, *ENSEMBLE_METHODS, *SHARED_TASKS, *TASKS}

    def operands(node):
        sides = [node.value] if isinstance(node, ast.MatchValue) else [node.left, *node.comparators]
        return [item.value for side in sides for item in getattr(side, "elts", [side]) if type(item) is ast.Constant]

    nodes = (node for tree in (PACKAGE | SCRIPTS).values() for node in ast.walk(tree))
    tests = (node for node in nodes if isinstance(node, ast.Compare | ast.MatchValue))
    found = {ast.unparse(node) for node in tests if names.intersection(operands(node))}
    # Two of the words also name other things: soft labels and their scores, and a loss.
    other_meanings = re.compile("targets == 'soft'|^'soft' in scores|^loss == 'weighted'")
    assert found and [test for test in found if not other_meanings.search(test)] == []


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A copy of the sources with the page's three files added, and data in which the long posts are sarcastic."""
    folder = tmp_path_factory.mktemp("extended")
    for name in ("polarkit", "scripts", "train.py", "ensemble.py", "predict.py"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    files = re.findall(r"```python\n# (polarkit/\S+)\n(.*?)```", PAGE, re.S)
    assert len(files) == 3
    for name, code in files:
        (folder / name).write_text(code)
    (folder / "data").mkdir()
    random = np.random.default_rng(0)
    for split, rows in (("train", 260), ("dev", 40), ("test", 40)):
        gold = random.integers(2, size=rows)
        texts = ["".join(random.choice(list("abcdefgh "), 20 + 60 * flag)) for flag in gold]
        table = pd.DataFrame({"id": [f"{split}{row}" for row in range(rows)], "text": texts, "sarcastic": gold})
        table.to_csv(folder / "data" / f"{split}.csv", index=False)

    def run(command):
        done = subprocess.run([sys.executable, *command.split()], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    for name, model in (("a", "length"), ("b", "tfidf"), ("c", "length --text_preparation clean")):
        run(f"train.py --task sarcasm --data data --folds 2 --output_dir {name} --model {model}")
    return folder, run


def test_a_toy_kind_trains_and_predicts(extended):
    folder, run = extended
    assert json.loads((folder / "a" / "metrics.json").read_text())["test"]["sarcasm"]["score"] == 1
    assert "Logistic regression on a text's length, trained with" in (folder / "a" / "README.md").read_text()
    run("predict.py --model a --input data/test.csv --output a.csv")
    stored = pd.read_parquet(folder / "a" / "probabilities" / "test.parquet")
    np.testing.assert_allclose(pd.read_csv(folder / "a.csv").prob_sarcastic, stored.prob_sarcastic, atol=1e-6)


def test_a_toy_method_is_fitted_stored_applied_and_tried_by_auto(extended):
    folder, run = extended
    run("ensemble.py a b c --method median --thresholds global --output_dir median")
    run("predict.py --model median --input data/test.csv --output median.csv")
    members = [pd.read_parquet(folder / name / "probabilities" / "test.parquet").score_sarcastic for name in "abc"]
    np.testing.assert_allclose(pd.read_csv(folder / "median.csv").prob_sarcastic, np.median(members, 0), atol=1e-6)
    assert re.search("^median ", run("ensemble.py a b c --output_dir auto"), re.M)


def test_a_toy_shared_task_is_credited_submitted_and_scored(extended):
    folder, run = extended
    assert "Data from the sarcasm task's organisers." in (folder / "a" / "README.md").read_text()
    run("predict.py --model a --input data/test.csv --submission --output answers.zip")
    assert zipfile.ZipFile(folder / "answers.zip").namelist() == ["answers.csv"]
    assert (
        json.loads(run("scripts/score.py --task sarcasm --gold data/test.csv --pred answers.zip --json"))["score"] == 1
    )
