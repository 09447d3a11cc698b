"""train() and ensemble(), as a notebook calls them. test_api.py covers polarkit.load."""

import inspect
import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from polarkit.ensemble import ensemble
from polarkit.train import train
from running import python, read, trained
from tiny import polar_folder, tiny_backbone

import polarkit
from polarkit.errors import UserError

JOB = {"labels": ["political", "religious"], "model": "tfidf"}
SPLITS = ("train", "dev", "test")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return polar_folder(tmp_path_factory.mktemp("data"), rows=(80, 20, 20), languages=["eng"])


@pytest.fixture
def frame(data):
    return pd.read_csv(data / "train" / "eng.csv")


@pytest.fixture(scope="module")
def from_file(data, tmp_path_factory):
    options = {"labels": "political,religious", "model": "tfidf", "language": "en"}
    return trained(tmp_path_factory.mktemp("file"), data=data / "train" / "eng.csv", **options)


def identity(run):
    record = read(run, "run")
    return record["weights_hash"], record["data"]["fingerprint"], record["labels"]


TABLES = {
    "DataFrame": lambda frame: frame,
    "Arrow": pa.Table.from_pandas,
    "Dataset": datasets.Dataset.from_pandas,
    "only a train split": lambda frame: datasets.DatasetDict(train=datasets.Dataset.from_pandas(frame)),
    "a Dataset of tensors": lambda frame: datasets.Dataset.from_pandas(frame).with_format("torch"),
    "a column named as an attribute": lambda frame: frame.assign(column_names=1, features=2, with_format=3),
    "ids as the index": lambda frame: frame.set_index("id"),
    "an index with repeats": lambda frame: frame.set_axis([7] * len(frame)),
    "booleans": lambda frame: frame.astype({"political": bool, "religious": "boolean"}),
    "nullable types": lambda frame: frame.convert_dtypes(),
    "floats and categories": lambda frame: frame.astype({"political": "float32", "religious": "category"}),
    "other columns of any type": lambda frame: frame.assign(raw=b"x", when=pd.Timestamp(0)).rename(
        columns={"other": 3}
    ),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_gives_the_run_that_its_file_gives(frame, from_file, tmp_path, form):
    before = frame.copy()
    run = train(data=TABLES[form](frame), **JOB, language="en", output_dir=str(tmp_path / "run"))
    assert run == tmp_path / "run" and identity(run) == identity(from_file)
    assert read(run, "run")["flags"]["data"] == "(in memory)"
    pd.testing.assert_frame_equal(frame, before)


def test_a_dictionary_of_tables_is_read_as_a_folder_of_splits(data, tmp_path):
    tables = {split: pd.read_csv(data / split / "eng.csv").assign(lang="eng") for split in SPLITS}
    whole = pd.concat(table.assign(split=split) for split, table in tables.items())
    hugging = datasets.DatasetDict({split: datasets.Dataset.from_pandas(table) for split, table in tables.items()})
    sources = (data, tables, whole, hugging)
    runs = [
        train(source, task="polar", model="tfidf", output_dir=tmp_path / str(n)) for n, source in enumerate(sources)
    ]
    assert all(identity(run) == identity(runs[0]) for run in runs)


@pytest.mark.parametrize("container", [list, tuple, set, np.array])
def test_cells_that_list_labels_are_read_as_columns_of_flags_are(frame, from_file, tmp_path, container):
    listed = [container([label for label in JOB["labels"] if row[label]]) for _, row in frame.iterrows()]
    run = train(
        frame[["id", "text"]].assign(topics=listed), labels="topics", model="tfidf", language="en", output_dir=tmp_path
    )
    assert identity(run) == identity(from_file)


def test_class_labels_give_their_names_and_missing_values_are_unknown(frame, tmp_path):
    table = datasets.Dataset.from_dict({"text": frame.text, "label": [-1, *frame.political[1:]]})
    table = table.cast_column("label", datasets.ClassLabel(names=["calm", "heated"]))
    record = read(train(table, labels="label", model="tfidf", output_dir=tmp_path / "coded"), "run")
    assert record["labels"] == ["calm", "heated"] and sum(record["data"]["rows"].values()) == len(frame) - 1
    frame["political"] = [None, np.nan, pd.NA, *frame.political[3:]]
    record = read(train(frame, labels="political", model="tfidf", output_dir=tmp_path / "blank"), "run")
    assert sum(record["data"]["rows"].values()) == len(frame) - 3


def test_extra_and_unlabelled_rows_and_an_ensembles_texts_may_be_tables(data, frame, from_file, tmp_path, capsys):
    extra, texts = (pd.read_csv(data / split / "eng.csv") for split in ("dev", "test"))
    options = {"extra_train": extra, "unlabelled": texts[["text"]], "teacher": from_file, "language": "en"}
    student = train(frame, **JOB, **options, output_dir=tmp_path / "student")
    assert "Extra rows: 40 used" in capsys.readouterr().err
    both = ensemble([from_file, student], data=frame, weights=[3, 1], output_dir=tmp_path / "both")
    assert both == tmp_path / "both" and read(both, "ensemble")["weights"] == {"custom": [0.75, 0.25]}
    assert (both / "errors.html").exists() and len(polarkit.load(both).predict(frame)) == len(frame)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rat": 1}, "no setting `learning_rat`. Did you mean `learning_rate`"),
        ({"folds": 1}, "`folds`: must be at least 2"),
        ({"folds": 2.5}, "`folds`: must be a whole number"),
        ({"lora": "no"}, "`lora`: must be True or False"),
        ({"labels": {"political", "religious"}}, "`labels`: must be a string or a list"),
        ({"bf16": True, "fp32": True}, "contradict each other"),
        ({"task": "polr"}, "`task`: invalid choice"),
        ({"labels": ["absent"]}, "`data` has no column 'absent'"),
        ({"data": ["a post"]}, "`data` is a list"),
        ({"data": {"text": ["a post"], "political": [1]}}, "`data` is a dict"),
        ({"data": {"a": pd.DataFrame(), "b": pd.DataFrame()}}, "keys of `data` are no splits"),
        ({"data": pd.DataFrame({"text": [], "political": []})}, "`data` has no rows"),
        ({"data": pd.DataFrame({"text": [b"a"], "political": [1]})}, "column 'text': item 1 is of the type bytes"),
        ({"data": pd.DataFrame({"text": ["a", "b"], "political": [1, 7]})}, "`data`, row 2, column 'political'"),
        ({"data": "absent.csv"}, "absent.csv does not exist"),
        ({"model": "lstm", "word_vectors": "absent.txt"}, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_raises_a_user_error_and_leaves_nothing(frame, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(**{"data": frame, **JOB, "output_dir": tmp_path / "run", **changes})
    assert not (tmp_path / "run").exists()


def test_an_ensembles_mistakes_raise_a_user_error(frame, from_file, tmp_path):
    for members, message in (([], "needs members"), ([frame], "not a DataFrame"), (frame, "not a DataFrame")):
        with pytest.raises(UserError, match=message):
            ensemble(members, output_dir=tmp_path / "both")


def test_a_home_folder_may_be_written_with_a_tilde(frame, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert train(frame, **JOB, output_dir="~/run") == tmp_path / "run"
    assert ensemble(["~/run"], output_dir="~/both") == tmp_path / "both"
    assert polarkit.load("~/both").task.labels == tuple(JOB["labels"])


def test_help_lists_the_keywords():
    assert inspect.signature(train).parameters["seed"].default == 42
    assert inspect.signature(ensemble).parameters["method"].default == "auto"


HOST = """
import json, logging, os, random, signal, sys
from concurrent.futures import ThreadPoolExecutor

import accelerate, huggingface_hub, numpy as np, sklearn, torch, torch._dynamo, transformers

import polarkit
from polarkit.ensemble import ensemble
from polarkit.train import train

def state():
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "levels": [logging.getLogger(name).level for name in ("", "transformers", "accelerate", "huggingface_hub")],
        "logging": (logging.root.handlers[:], logging.root.manager.disable, transformers.logging.set_tqdm_hook(None)),
        "bars": (transformers.logging.is_progress_bar_enabled(), huggingface_hub.utils.are_progress_bars_disabled()),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled()),
        "accelerate": own.mixed_precision,
    }

def fit(name, precision):
    options = {"task": "polartype", "data": data, "model": model, "max_steps": 6}
    return train(**options, precision=precision, output_dir=f"{folder}/{name}")

data, model, folder = sys.argv[1:]
own = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
torch.set_grad_enabled(False)
before = state()
runs = [fit("fp32", "fp32")]
with torch.inference_mode():
    runs.append(fit("bf16", "bf16"))
for name in ("probe", "probe-again"):
    train(data, task="polartype", model="probe", backbone=model, output_dir=f"{folder}/{name}")
with ThreadPoolExecutor(2) as threads:
    list(threads.map(fit, ["fp32-thread", "bf16-thread"], ["fp32", "bf16"]))
    both = threads.submit(ensemble, runs, output_dir=f"{folder}/both").result()
polarkit.load(both).predict(["cuea"])
print(json.dumps([name for name, value in state().items() if value != before[name]]))
"""


def test_calls_in_any_precision_and_thread_leave_the_process_as_it_was(data, tmp_path):
    done = python("-c", HOST, data, tiny_backbone(tmp_path / "model", mlm_head=True), tmp_path)
    assert json.loads(done.stdout.splitlines()[-1]) == []
    for precision in ("fp32", "bf16"):
        assert read(tmp_path / precision, "run")["flags"]["precision"] == precision
        assert identity(tmp_path / precision) == identity(tmp_path / f"{precision}-thread")
    assert identity(tmp_path / "probe") == identity(tmp_path / "probe-again")
    assert identity(tmp_path / "fp32") != identity(tmp_path / "bf16")
