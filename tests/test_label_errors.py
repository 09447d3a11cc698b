"""label_errors.csv: its ranking, its way back into train.py, and the safety of its texts and of corrections."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from random_splits import EVERY_KIND, random_split
from running import flags, read, stored, trained

import ensemble
from polarkit.data.corpus import load_corpus
from polarkit.data.posts import Posts, given_labels
from polarkit.data.probabilities import SPLITS, Probabilities
from polarkit.ensembling.members import load_member, pin
from polarkit.errors import UserError
from polarkit.reports.mistakes import write_errors
from polarkit.reports.ranking import rank_rows
from polarkit.settings.config import DataOptions
from polarkit.storage.output_folder import ERRORS_TABLE, OutputFolder
from polarkit.tasks import TASKS

ROWS = 36
BEGINNINGS = ["", "@you ", "=1+1 ", "'=", "''@", "'tis ", " -", "\t", "+", '"a; b", ', "é\n", "[", "مرحبا "]
CLASSES = ["calm", "rude, very", "-", "=sum"]


def votes(rng, values, count=3):
    return rng.choice(values, (ROWS, count)).tolist()


def flag(rng, unknown=0.1):
    return rng.choice(["0", "1", ""], ROWS, p=[0.6 - unknown, 0.4, unknown])


def voters(rng, name, values=("0", "1", "")):
    return {f"{name}_a{number}": rng.choice(values, ROWS) for number in (1, 2, 3)}


def lists(rng):
    return [json.dumps([name for name in CLASSES if rng.random() < 0.4]) for _ in range(ROWS)]


# Each shape's label columns, and the flags that its first reading needs.
SHAPES = {
    "binary": (lambda rng: {"y": flag(rng)}, {"labels": ("y",)}),
    "shares": (lambda rng: {"y": rng.random(ROWS) ** 9, "z": rng.random(ROWS)}, {"labels": ("y", "z")}),
    "votes": (lambda rng: voters(rng, "y"), {"labels": ("y",)}),
    "overruled votes": (lambda rng: {"y": flag(rng), **voters(rng, "y")}, {"labels": ("y",)}),
    "taken names": (lambda rng: {"doubt": flag(rng), "rank": flag(rng)}, {"labels": ("doubt", "rank")}),
    "classes": (lambda rng: {"y": rng.choice([*CLASSES, ""], ROWS)}, {"labels": ("y",)}),
    "numbered classes": (lambda rng: {"y": rng.integers(3, size=ROWS)}, {"labels": ("y",), "label_format": "classes"}),
    "tied classes": (lambda rng: {"y": list(map(json.dumps, votes(rng, CLASSES)))}, {"labels": ("y",)}),
    "voted yes or no": (
        lambda rng: {"y": list(map(json.dumps, votes(rng, ["yes", "no"])))},
        {"labels": ("y",), "label_format": "classes"},
    ),
    "overruled classes": (
        lambda rng: {"y": rng.choice(CLASSES, ROWS), **voters(rng, "y", CLASSES)},
        {"labels": ("y",)},
    ),
    "counted classes": (
        lambda rng: dict(zip("abc", rng.multinomial(4, [0.4, 0.3, 0.3], ROWS).T, strict=True)),
        {"labels": ("a", "b", "c"), "votes_out_of": "4"},
    ),
    "lists": (lambda rng: {"y": ["", *lists(rng)[1:]]}, {"labels": ("y",)}),
    "voted lists": (lambda rng: {"y_a1": lists(rng), "y_a2": lists(rng)}, {"labels": ("y",)}),
    "objects with gaps": (
        lambda rng: {"y": [json.dumps(dict(zip("abc", row, strict=True))) for row in votes(rng, [0, 1, None])]},
        {"labels": ("y",), "label_format": "lists"},
    ),
    "multi-hot": (
        lambda rng: {"y": list(map(json.dumps, votes(rng, [0, 1], 12)))},
        {"labels": ("y",), "label_format": "lists"},
    ),
    **{
        name: (lambda rng: {label: flag(rng) for label in TASKS["polar"].labels}, {"task": name})
        for name in ("polar", "polartype")
    },
    **{
        name: (
            lambda rng: {"stereotype": flag(rng), **voters(rng, "stereotype"), **voters(rng, "implicit")},
            {"task": name},
        )
        for name in ("stereotype", "implicitness")
    },
}


def resaved(path):
    """As a spreadsheet in a German locale saves it: a byte-order mark, semicolons, decimal commas and few quotes."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [[re.sub(r"^(\d)\.(\d+(e-\d+)?)$", r"\1,\2", cell) for cell in row] for row in csv.reader(file)]
    with path.with_name("resaved.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    return path.with_name("resaved.csv")


def table_of(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def assert_same_rows(before, after):
    assert before.task == after.task
    for name in SPLITS:
        old, new = (getattr(corpus, name) for corpus in (before, after))
        old = old.take(~np.isnan(given_labels(old.gold, old.soft)).all(axis=1))
        old, new = (posts.take(np.argsort(posts.ids)) for posts in (old, new))
        for field in ("ids", "langs", "texts", "groups", "gold"):
            np.testing.assert_array_equal(new.column(field), old.column(field))
        np.testing.assert_allclose(given_labels(new.gold, new.soft), given_labels(old.gold, old.soft), atol=1e-6)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("shape", SHAPES)
def test_an_uncorrected_table_gives_the_same_rows_splits_and_targets(tmp_path, shape, seed):
    rng, (columns, options) = np.random.default_rng(seed), SHAPES[shape]
    (tmp_path / "data").mkdir()
    for name in ("train", "test"):
        # The same ids stand in both files, and some are those that a spreadsheet would round or run.
        ids = [f"{('', '0', '-x', 10**17)[row % 4]}{row}" for row in range(ROWS)]
        texts = [f"{rng.choice(BEGINNINGS)}{name} {rng.bytes(6).hex()}" for _ in ids]
        posts = {"id": ids, "language": rng.choice(["en", "it", ""], ROWS), "body": texts, "by": [f"@{x}" for x in ids]}
        pd.DataFrame(posts | columns(rng)).to_csv(tmp_path / "data" / f"{name}.csv", index=False)
    corpus = load_corpus(DataOptions(data=str(tmp_path / "data"), text_column="body", group_column="by", **options))
    posts = {name: getattr(corpus, name) for name in SPLITS}
    scored = {
        name: Probabilities.of(posts[name], corpus.task.labels, rng.random(posts[name].gold.shape))
        for name in SPLITS[seed:]
    }
    write_errors(tmp_path, corpus.task, posts, scored, "by")

    cells = table_of(tmp_path / ERRORS_TABLE).to_numpy().ravel()
    assert [cell for cell in cells if re.match(r"\t|\s*[=+\-@]|0\d+$|\d{12,}$", cell)] == []
    same = {"task": options.get("task"), "labels": options.get("labels"), "group_column": "by"}
    assert_same_rows(corpus, load_corpus(DataOptions(data=str(tmp_path / ERRORS_TABLE), **same)))
    # A user may as well repeat the flags for the first data's cells.
    assert_same_rows(corpus, load_corpus(DataOptions(data=str(resaved(tmp_path / ERRORS_TABLE)), **same | options)))


def test_other_files_keep_their_apostrophes_and_need_distinct_ids_within_a_split(tmp_path):
    rows = {"id": [1, 2, 1], "split": ["train", "train", "dev"], "text": ["'=a", "b", "c"], "y": [0, 1, 0]}
    options = DataOptions(data=str(tmp_path / "posts.csv"), labels=("y",))
    pd.DataFrame(rows).to_csv(options.data, index=False)
    assert load_corpus(options).train.texts.tolist() == ["'=a", "b"]
    pd.DataFrame(rows | {"split": ["train", "dev", "training"]}).to_csv(options.data, index=False)
    with pytest.raises(UserError, match="duplicate id '1'"):
        load_corpus(options)


@pytest.mark.parametrize("name", EVERY_KIND)
def test_rows_are_ranked_by_their_most_doubtful_reliable_label(name):
    task = EVERY_KIND[name]
    split = random_split(task)
    posts = Posts(split.ids, split.langs, split.ids, split.gold, split.soft)
    ranking = rank_rows(task, {"train": posts, "test": posts.take(slice(None, None, -1))}, {"test": split})
    doubts = {}
    for id_, lang, given, prob in zip(split.ids, split.langs, posts.column("soft"), split.prob, strict=True):
        cells = zip(task.labels, given.tolist(), prob.tolist(), strict=True)
        if own := [abs(g - p) for label, g, p in cells if g == g and (lang, label) not in task.unreliable_cells]:
            doubts[id_] = max(own)
    assert ranking.posts.ids[: len(doubts)].tolist() == sorted(doubts, key=lambda id_: -doubts[id_])
    assert ranking.splits.tolist() == ["test"] * len(doubts) + ["train"] * len(doubts)
    assert np.isnan(ranking.doubt[len(doubts) :]).all() and not ranking.disputed[len(doubts) :].any()


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """On posts whose words give their labels away, but for the three that were flipped."""
    folder, rng = tmp_path_factory.mktemp("errors"), np.random.default_rng(0)
    truth = np.arange(90) % 2
    texts = [f"@private {('kind sweet', 'vile nasty')[flag]} {rng.bytes(4).hex()}" for flag in truth]
    rows = {"id": range(90), "text": texts, "rude": truth ^ (np.arange(90) < 3), "thread": np.arange(90) // 2}
    pd.DataFrame(rows).to_csv(folder / "posts.csv", index=False)
    job = {"data": folder / "posts.csv", "labels": "rude", "model": "tfidf", "group_column": "thread"}
    return trained(folder / "run", **job, folds=3), job


@pytest.fixture
def run(first_run, tmp_path):
    return Path(shutil.copytree(first_run[0], tmp_path / "run"))


@pytest.fixture
def job(first_run):
    return first_run[1] | {"overwrite_output_dir": True}


def correct(path):
    table = table_of(path)
    table.loc[:2, "rude"] = table.model_suggests[:3].str.removeprefix("rude=")
    table.to_csv(path, index=False)
    return path.read_bytes()


def test_flipped_labels_come_first_and_their_corrections_are_trained_on(run, job, tmp_path):
    table = table_of(run / ERRORS_TABLE)
    assert table.columns.tolist() == ["id", "lang", "split", "thread", "text", "rude", "model_suggests", "doubt"]
    assert set(table.id[:3]) == {"0", "1", "2"} and table.doubt.astype(float).is_monotonic_decreasing
    page = (run / "errors.html").read_text()
    assert "--labels rude --group_column thread" in page and "(train, validation)" in page and "--folds" not in page

    corrected = correct(run / ERRORS_TABLE)
    for data in (job["data"], run / ERRORS_TABLE):
        with pytest.raises(SystemExit, match="may hold your corrections"):
            trained(run, **job | {"data": data})
    assert (run / ERRORS_TABLE).read_bytes() == corrected and not (run / "unfinished").exists()

    validation = set(stored(run, "validation").id)
    trained(run, **job | {"data": (run / ERRORS_TABLE).rename(tmp_path / "corrected.csv")})
    assert set(stored(run, "validation").id) == validation
    table = table_of(run / ERRORS_TABLE)
    assert (table.rude.astype(int) == table.id.astype(int) % 2).all()
    # Without --folds, no model held out the training rows.
    assert table.split.is_monotonic_decreasing and ((table.split == "train") == (table.doubt == "")).all()
    assert "--folds" in (run / "errors.html").read_text()


def test_the_table_is_never_pushed_and_is_no_part_of_a_pin(run, first_run, hub):
    before = pin(load_member(str(run)), run)
    correct(run / ERRORS_TABLE)
    trained(run, **first_run[1], folds=3, push_to_hub=True, hub_model_id="alice/run")
    assert len(hub.repos) == 2 and ERRORS_TABLE not in (run / "run.json").read_text()
    assert [name for repo in hub.repos.values() for name in repo.files if "errors" in name] == []
    assert pin(load_member(str(run)), run) == before


@pytest.mark.parametrize("folds", [None, 3])
def test_an_ensembles_table_gives_its_members_rows(run, job, tmp_path, folds):
    other, out = (
        trained(tmp_path / "other", **job, folds=folds, refit=not folds or None, text_preparation="clean"),
        tmp_path / "both",
    )
    command = [str(run), str(other), *flags(output_dir=out, method="soft", overwrite_output_dir=True)]
    options = DataOptions(data=str(job["data"]), labels=("rude",), group_column="thread")
    for data in (job["data"], run / ERRORS_TABLE):
        ensemble.main([*command, "--data", str(data)])
        assert_same_rows(load_corpus(options), load_corpus(replace(options, data=str(out / ERRORS_TABLE))))
        assert (table_of(out / ERRORS_TABLE).doubt != "").all() == bool(folds)
    ensemble.main(command)
    assert not (out / ERRORS_TABLE).exists()


def test_an_ensemble_mixes_no_other_labels_with_its_members(run, job, tmp_path, caplog):
    other = trained(tmp_path / "other", **job, refit=True)
    pd.read_csv(job["data"]).assign(rude=1).to_csv(tmp_path / "changed.csv", index=False)
    ensemble.main([str(run), str(other), *flags(output_dir=tmp_path / "both", data=tmp_path / "changed.csv")])
    table = table_of(tmp_path / "both" / ERRORS_TABLE)
    assert set(table.split) == {"validation"} and set(table.rude) == {"0", "1"}
    assert "are not the members'" in caplog.text


SETTINGS = dict.fromkeys(("data", "model", "text_preparation"))


def draft(out, record, names=("errors.html", ERRORS_TABLE)):
    out.draft.mkdir(exist_ok=True)
    for name in ("weights", *names):
        (out.draft / name).write_text("new")
    out.seal(record)


def test_a_table_that_is_edited_during_training_is_kept_and_the_new_run_waits(run):
    out = OutputFolder(run, "run.json")
    with pytest.raises(UserError, match=r"may hold your corrections.*waits"), out.claimed(SETTINGS, overwrite=True):
        draft(out, read(run, "run"))
        corrected = correct(run / ERRORS_TABLE)
        out.publish()
    (run / ERRORS_TABLE).rename(run / "mine.csv")
    with out.claimed(SETTINGS, overwrite=True):
        out.publish()
    assert (run / "mine.csv").read_bytes() == corrected and (run / ERRORS_TABLE).read_text() == "new"


@pytest.mark.parametrize("ending", ["published", "abandoned"])
def test_an_earlier_releases_draft_needs_no_table_and_leaves_a_users_alone(tmp_path, first_run, ending):
    out = OutputFolder(tmp_path / "run", "run.json")
    with out.claimed(SETTINGS, overwrite=False):
        draft(out, read(first_run[0], "run"), ["errors.html"])
    (out.path / ERRORS_TABLE).write_text("mine")
    if ending == "published":
        with out.claimed(SETTINGS, overwrite=False):
            out.publish()
        assert out.record.exists()
    with pytest.raises(UserError, match="may hold your corrections"), out.claimed({}, overwrite=True, resume=False):
        pass
    assert (out.path / ERRORS_TABLE).read_text() == "mine"
