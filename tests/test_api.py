"""`polarkit.load(...).predict(...)` with what Python programs really hold."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from running import ROOT, predicted, probabilities, python, trained
from test_processes import free_port, launcher
from tiny import polar_folder, tiny_backbone

import polarkit
from polarkit.errors import UserError

SAMPLE = ROOT / "examples" / "sample"
TEXTS, LANGS = ["They ruin everything.", "", "Lo arruinan todo."], ["deu", "eng", "eng"]
# Each rank scores texts of its own, and only the first loads the model a second time.
OWN_JOB = """
import json, os, sys, torch, polarkit
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
rows = polarkit.load(sys.argv[1]).predict(["bal cuea kon", "mil tul", "zed"][rank:])
if rank == 0:
    polarkit.load(sys.argv[1]).predict("bal")
open(f"{sys.argv[2]}/{rank}.json", "w").write(json.dumps(rows))
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return polarkit.load(trained(tmp_path_factory.mktemp("api"), task="polardetect", data=SAMPLE, model="tfidf"))


@pytest.mark.parametrize("kind", ["pandas", "arrow", "datasets"])
def test_a_table_gives_its_text_and_language_columns(model, kind):
    from datasets import Dataset

    make = {"pandas": pd.DataFrame, "arrow": pa.table, "datasets": Dataset.from_dict}[kind]
    table = make({"id": [1, 1, 2], "Tweet": [TEXTS[0], None, TEXTS[2]], "language": LANGS, "raw": [b"a", b"b", b"c"]})
    assert model.predict(table) == model.predict(TEXTS, LANGS) != model.predict(TEXTS)
    assert model.predict(table, "spa") == model.predict(TEXTS, "spa")
    assert model.predict(table["Tweet"], table["language"]) == model.predict(TEXTS, LANGS)


def test_a_datasets_coded_languages_are_read_and_a_stream_is_refused(model):
    from datasets import Dataset

    table = Dataset.from_dict({"text": TEXTS, "lang": LANGS}).class_encode_column("lang")
    assert model.predict(table) == model.predict(TEXTS, LANGS)
    with pytest.raises(UserError, match="a batch at a time"):
        model.predict(table.to_iterable_dataset())


def test_a_frame_is_read_by_position_and_by_the_columns_that_training_named(tmp_path):
    frame = pd.read_csv(SAMPLE / "train" / "eng.csv").rename(columns={"text": "said"}).assign(text="other")
    frame.to_csv(tmp_path / "a.csv", index=False)
    run = trained(tmp_path / "run", data=tmp_path / "a.csv", labels="polarization", model="tfidf", text_column="said")
    backwards = frame[::-1]
    assert polarkit.load(run).predict(backwards) == polarkit.load(run).predict(backwards.said.tolist())


def test_a_frame_brings_its_context(tmp_path):
    data = ROOT / "examples" / "detests-sample"
    run = trained(tmp_path / "run", task="stereotype", data=data, model="tfidf", text_preparation="context")
    rows = pd.DataFrame(polarkit.load(run).predict(pd.read_csv(data / "test.csv")))
    np.testing.assert_allclose(probabilities(rows), probabilities(predicted(run, data)), atol=1e-6)


def test_missing_values_are_empty_texts_and_unknown_languages(model):
    missing = [None, float("nan"), pd.NA, pd.NaT, np.float32("nan")]
    assert model.predict(missing, missing) == model.predict([""] * 5)
    assert model.predict(pd.Series(["a", None], dtype="string")) == model.predict(["a", ""])
    assert model.predict(pd.NA, pd.NA) == model.predict(float("nan")) == model.predict("")
    assert model.predict(iter([7, np.int64(7)])) == model.predict(["7", "7"])
    assert model.predict([]) == model.predict(pd.DataFrame({"text": []})) == []


@pytest.mark.parametrize(
    ("texts", "languages", "message"),
    [
        (b"a post", None, "type bytes"),
        (["a", b"b"], None, "item 2 is of the type bytes. Decode"),
        ({"text": ["a"]}, None, "type dict"),
        ([{"text": "a"}], None, "item 1 is of the type dict"),
        ([["a", "b"]], None, "type list"),
        ({"a", "b"}, None, "type set"),
        (None, None, "type NoneType"),
        (np.array("a"), None, "type ndarray"),
        (pd.Series({"text": "a", "lang": "en"}), None, "type Series"),
        (pd.DataFrame({"text": [b"a"]}), None, "column 'text': item 1 is of the type bytes"),
        (pd.DataFrame({"said": ["a"]}), None, "no column 'text'. Its columns are: said. Rename"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), None, "2 columns named 'text'"),
        (["a"], {"a": "eng"}, "languages is of the type dict"),
        (["a"], ["eng", "spa"], "1 texts but 2 languages"),
    ],
)
def test_what_is_no_text_is_refused(model, texts, languages, message):
    with pytest.raises(UserError, match=message):
        model.predict(texts, languages)


@pytest.mark.parametrize("precision", ["fp64", "INT8", 8])
def test_an_unknown_precision_is_refused_for_any_kind(precision):
    with pytest.raises(UserError, match="none of fp32, bf16, int8"):
        polarkit.load(ROOT / "tests" / "format1" / "run", precision=precision)


def test_each_process_of_a_users_own_job_gets_its_own_rows(tmp_path):
    data, backbone = polar_folder(tmp_path / "data", (30, 10, 5)), tiny_backbone(tmp_path / "backbone")
    run = trained(tmp_path / "run", task="polardetect", data=data, model=backbone, max_steps=20)
    (tmp_path / "job.py").write_text(OWN_JOB)
    words = launcher("multi_cpu", "--main_process_port", free_port(), tmp_path / "job.py", run, tmp_path)
    python(*words, PYTHONPATH=str(ROOT))
    wanted = polarkit.load(run).predict(["bal cuea kon", "mil tul", "zed"])
    for rank in (0, 1):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [
            pytest.approx(row, abs=1e-6) for row in wanted[rank:]
        ]
