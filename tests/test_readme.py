"""The README's commands run as written, with a tiny backbone in place of the download."""

import importlib
import json
import re
import shlex

import pandas as pd
import pytest
from conftest import ROOT
from tiny import tiny_backbone

from polarkit.auto.lineup import MINILM, MPNET

README = (ROOT / "README.md").read_text(encoding="utf-8")


def run_commands(commands):
    for line in commands.replace("\\\n", "").splitlines():
        script, *words = shlex.split(re.sub("^(accelerate launch|python) ", "", line))
        importlib.import_module(script.removesuffix(".py").replace("/", ".")).main(words)


def test_the_study_runs(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "study.md").read_text()
    run_commands("".join(re.findall(r"```bash\n(.*?)```", page, re.S)))
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1])
    for name in ("shares", "by_source"):
        # Half of the bundled posts are polarized.
        overall = pd.read_csv(f"runs/study/{name}.csv").iloc[-1]
        assert overall.low < 0.5 < overall.high and (tmp_path / "runs" / "study" / f"{name}.html").exists()


def test_the_commands_and_the_python_run(tmp_path, monkeypatch, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    tiny_backbone(tmp_path / MINILM)
    tiny_backbone(tmp_path / MPNET)
    monkeypatch.chdir(tmp_path)
    setup, *commands = re.findall(r"```bash\n(.*?)```", README, re.S)
    assert all((ROOT / line.split()[0]).stat().st_mode & 0o100 for line in setup.splitlines())
    run_commands("".join(commands))
    assert pd.read_csv("runs/shares.csv").iloc[-1][["posts", "labelled"]].tolist() == [64, 30]
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", README, re.S)[1])
    *_, ours, stock = capsys.readouterr().out.splitlines()
    assert ours.count("'prob_religious'") == stock.count("'religious'") == 2


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_python_pages_example_runs(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)[1], names)
    assert names["scored"].columns.tolist() == ["prob_polarization", "polarization"]


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    names = {}
    for cell in json.loads((ROOT / "examples" / "quickstart.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert len(names["scored"]) == len(names["new_posts"]) and names["scored"]["prob_polarization"].between(0, 1).all()
