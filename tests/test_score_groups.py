"""scripts/score.py with --by, --rename and --output. test_pages.py opens the page in a browser."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from pyevall_oracle import write_items
from random_splits import EVERY_KIND, random_split
from running import python
from scipy.stats import beta
from sklearn.metrics import confusion_matrix

from polarkit.evaluation.submissions import write_submission
from scripts import score

POLAR = EVERY_KIND["polar"]
KINDS = ("custom-binary", "custom-independent", "custom-exclusive", "polar", "stereotype")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def output(flags, gold="gold.csv", pred="pred.csv"):
        score.main([*flags.split(), "--gold", str(gold), "--pred", str(pred)])
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else text

    return output


def write(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)


def sizes(result):
    return {" ".join(line["group"].values()): line["rows"] for line in result["by_group"] if line["group"]}


def expected_line(gold, decided):
    known = ~np.isnan(gold)
    matrix = confusion_matrix(gold[known], decided[known], labels=[0, 1]) if known.any() else np.zeros(4)
    rest, alarms, misses, hits = matrix.ravel()
    line = {"rows": known.sum(), "positives": hits + misses, "predicted": hits + alarms}
    pairs = {"precision": (hits, alarms), "recall": (hits, misses), "false_positive_rate": (alarms, rest)}
    for name, (yes, no) in pairs.items():
        low, high = beta.interval(0.95, yes + 0.5, no + 0.5)
        line[name] = pytest.approx(yes / (yes + no)) if yes + no else None
        line[f"{name}_interval"] = pytest.approx([low if yes else 0, high if no else 1]) if yes + no else None
    return line


@pytest.mark.parametrize(("seed", "name"), list(enumerate(KINDS)))
def test_crossed_groups_equal_scikit_learn_and_scipy(run, tmp_path, seed, name):
    task, random = EVERY_KIND[name], np.random.default_rng(seed)
    split = random_split(task, 60, seed)
    gold = np.where(random.random((60, 1)) < 0.1, np.nan, split.gold)
    # The decisions are not those that the probabilities would give.
    decided = task.decide(random.random(gold.shape))
    site, source = random.choice(["a", "b", ""], 60, p=[0.8, 0.1, 0.1]), random.choice(["x", "y"], 60)
    write("gold.csv", id=split.ids, lang=split.langs, site=site, **dict(zip(task.labels, gold.T, strict=True)))
    # Gold's own column wins over the one of the same name here.
    table = pd.DataFrame({"id": split.ids, "source": source, "site": "other"})
    table[list(task.labels)], table[[f"prob_{label}" for label in task.labels]] = decided * 1, split.prob
    table.sample(frac=1, random_state=seed).to_csv("pred.csv", index=False)
    flags = f"--task {name}" if task.shared_task else f"--labels {','.join(task.labels)}"
    flags += " --json" + " --label_format classes" * (task.label_type == "exclusive")

    result = run(f"{flags} --by site,source --output report.html")
    lines = result.pop("by_group")
    assert result == run(flags)
    site = np.where(site == "", "(blank)", site)
    scored = ~np.isnan(gold).all(axis=1)
    keys = sorted(set(zip(site[scored], source[scored], strict=True)), key=lambda key: (key[0] == "(blank)", key))
    groups = [({"site": a, "source": b}, (site == a) & (source == b)) for a, b in keys] + [(None, slice(None))]
    assert lines == [
        {"label": label, "group": group, **expected_line(gold[rows, column], decided[rows, column])}
        for column, label in enumerate(task.labels)
        for group, rows in groups
    ]
    page = (tmp_path / "report.html").read_text()
    assert page.count('class="ruled rates"') == page.count("<svg") == len(task.labels)


def test_the_terminal_shows_undefined_rates_blanks_and_only_printable_names(run):
    write("gold.csv", id=range(4), hate=[1, 0, 0, 0], who=["\x1b[2Ja\nb"] * 2 + ["", " "], where="\x07")
    write("pred.csv", id=range(4), hate=[1, 1, 0, 0])
    text = run("--labels hate --by who,where")
    assert text.startswith(run("--labels hate")) and text.replace("\n", "").isprintable()
    assert re.search(r"^\(blank\) +'\\x07' +2 +0 +undefined +undefined +0\.000 \[0\.000, 0\.667\]$", text, re.M)
    assert re.search(r"^all rows +4 +1 +0\.500 \S+ \S+ +1\.000 \S+ \S+ +0\.333 ", text, re.M)


def test_paths_dates_and_files_that_lack_the_column(run, tmp_path):
    (tmp_path / "gold").mkdir()
    days = ["2024-01-31T23:00:00Z", "2024-02-01", "2024-02-29"]
    records = [{"id": row, "hate": row % 2, "meta": {"day": day}} for row, day in enumerate(days)]
    (tmp_path / "gold" / "first.jsonl").write_text("\n".join(map(json.dumps, records)))
    write("gold/second.csv", id=[3], hate=[1])
    write("pred.csv", id=range(4), prob_hate=0.7)
    result = run("--labels hate --json --by meta.day:month", "gold")
    assert sizes(result) == {"2024-01": 1, "2024-02": 2, "(blank)": 1}


def test_subtask_folders_submissions_and_languages(run, tmp_path):
    split = random_split(POLAR, 40, langs=["eng", "spa"])
    table = pd.DataFrame(split.gold, columns=POLAR.labels).assign(id=split.ids, site=["a", "b"] * 20)
    for part in POLAR.subtasks:
        (folder := tmp_path / "data" / f"subtask{part.number}" / "test").mkdir(parents=True)
        for lang in ("eng", "spa"):
            own = table[split.langs == lang].sample(frac=1, random_state=part.number)
            own[["id", "site", *part.labels]].to_csv(folder / f"{lang}.csv", index=False)
    write_submission(tmp_path / "out.zip", POLAR, split)
    for flags, pred in (("--task polar", "out.zip"), ("--task polartype", "out_subtask_2.zip")):
        result = run(f"{flags} --json --by lang,site --languages es --output report.html", "data", pred)
        line = next(line for line in result["by_group"] if line["label"] == "religious")
        rows = (split.langs == "spa") & (table.site == "a")
        expected = expected_line(split.gold[rows, 3], split.prob[rows, 3] >= 0.5)
        assert line == {"label": "religious", "group": {"lang": "spa", "site": "a"}, **expected}
        assert list(sizes(result)) == ["spa a", "spa b"]
        assert "Reliability" not in (tmp_path / "report.html").read_text()


def test_rename_scores_the_model_and_never_gold_that_was_carried_along(run):
    gold = [1, 1, 0, 0]
    write("gold.csv", id=range(4), hate=gold)
    write("pred.csv", id=range(4), prob_sexist=0.1, sexist=[1, 0, 0, 0], hate=gold)
    write("plain.csv", id=range(4), hate=[1, 0, 0, 0])
    write("other.csv", id=range(4), prob_sexist=0.1, sexist=0)
    assert run("--labels hate --rename Sexist=hate") == run("--labels hate", pred="plain.csv")
    for pred in ("pred.csv", "other.csv"):
        with pytest.raises(SystemExit, match="pass --rename sexist=hate"):
            run("--labels hate", pred=pred)


def test_rename_matches_classes(run):
    write("gold.csv", id=range(3), side=["left", "right", "left"])
    write("pred.csv", id=range(3), prob_L=0.5, prob_right=0.5, L=[1, 0, 1], right=[0, 1, 0])
    with pytest.raises(SystemExit, match="pass --rename L=left"):
        run("--labels side")
    assert run("--labels side --rename L=left --json")["f1_by_label"] == {"left": 1, "right": 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--by id", "--by id makes 600 groups of 600 rows"),
        ("--by id --languages eng", "--by id makes 30 groups of 30 rows"),
        ("--by tens,units", "--by tens,units makes 600 groups"),
        ("--by nope", "Neither gold.csv nor .* 'nope'.* tens.*--keep_columns"),
        ("--by tens:decade", "dates can be grouped by day, week"),
        ("--by lang:month", "gold.csv, line 2, column 'lang': 'eng' is not a date"),
        ("--rename hate", "as in sexist=hate"),
        ("--rename sexist=hate", "pred.csv has no label 'sexist'.*comes first"),
        ("--rename a=hate,b=hate", "uses a name twice"),
        ("--output report.json", "must end in .html"),
        ("--output gold.csv", "would replace the input"),
        ("--output link.html", "would replace the input"),
    ],
)
def test_mistakes_get_one_message_and_change_no_file(run, tmp_path, flags, message):
    ids = np.arange(600)
    write("gold.csv", id=ids, hate=ids % 2, tens=ids // 10, units=ids % 10, lang=np.where(ids < 30, "eng", "spa"))
    write("pred.csv", id=ids, hate=1)
    (tmp_path / "link.html").symlink_to("pred.csv")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match=message):
        run(f"--labels hate --output report.html {flags}")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_soft_values_alone_have_no_rates(run, tmp_path):
    soft = write_items(tmp_path / "soft.json", [{"Stereotype": 0.4, "NoStereotype": 0.6}] * 2)
    with pytest.raises(SystemExit, match="share only soft values"):
        run("--task stereotype --by test_case", soft, soft)


def test_groups_and_the_report_need_no_torch(tmp_path):
    write("gold.csv", id=range(4), hate=[1, 1, 0, 0], site="a")
    files = ["--gold", tmp_path / "gold.csv", "--pred", tmp_path / "gold.csv", "--output", tmp_path / "report.html"]
    done = python("-X", "importtime", score.__file__, "--labels", "hate", "--by", "site", "--json", *files)
    assert sizes(json.loads(done.stdout)) == {"a": 4}
    assert " torch" not in done.stderr
