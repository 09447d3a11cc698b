"""predict.py, from its flags to its table."""

import functools
import io
import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from running import flags, predicted, probabilities, stored, trained
from tiny import polar_folder, tiny_backbone

import ensemble
import predict
from polarkit.data import sources
from polarkit.models.neural.tokens import Encoder
from scripts import score


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return polar_folder(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def job(tmp_path_factory, data):
    return {"task": "polardetect", "data": data, "model": tiny_backbone(tmp_path_factory.mktemp("model"))}


@pytest.fixture(scope="module")
def run(tmp_path_factory, job):
    return trained(tmp_path_factory.mktemp("runs") / "run", **job)


def printed(capsys, *words, **options):
    capsys.readouterr()
    predict.main([*flags(**options), *words])
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def test_texts_standard_input_and_a_file_give_one_table(run, tmp_path, capsys, monkeypatch):
    table = printed(capsys, "--text", "bal cuea kon", "--text", "bal kon mil tul", model=run)
    assert list(table) == ["id", "prob_polarization", "polarization"]
    assert table.polarization.tolist() == [1, 0]
    for content in ("bal cuea kon\nbal kon mil tul\n", "n,text\n1,bal cuea kon\n2,bal kon mil tul\n"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        pd.testing.assert_frame_equal(printed(capsys, model=run, input="-"), table)
    (tmp_path / "posts.csv").write_text(content)
    pd.testing.assert_frame_equal(printed(capsys, model=run, input=tmp_path / "posts.csv"), table)


def test_many_chunks_keep_the_order_and_the_kept_columns(run, data, monkeypatch):
    monkeypatch.setattr(sources, "stream_posts", functools.partial(sources.stream_posts, rows_per_chunk=7))
    table = predicted(run, data / "test", keep_columns="text,id,Polarization", max_tokens_per_batch=30)
    given = pd.concat(map(pd.read_csv, sorted((data / "test").glob("*.csv"))))
    assert list(table) == ["id", "prob_polarization", "polarization", "text", "input_Polarization"]
    assert table[["id", "text"]].values.tolist() == given[["id", "text"]].values.tolist()
    assert table.input_Polarization.astype(int).tolist() == given.polarization.tolist()
    np.testing.assert_allclose(probabilities(table), probabilities(stored(run)), atol=1e-5)


def test_the_inputs_id_can_be_kept_beside_other_ids(run, data):
    table = predicted(run, data / "test", id_column="none", keep_columns="id")
    assert table.input_id.tolist() == stored(run).id.tolist() != table.id.tolist()


def test_the_columns_that_training_named_are_used_where_the_input_has_them(data, tmp_path):
    posts = pd.concat(pd.read_csv(data / f"train/{lang}.csv").assign(tongue=lang) for lang in ("eng", "spa"))
    posts.rename(columns={"text": "said", "id": "key"}).assign(text="bal").to_csv(tmp_path / "own.csv", index=False)
    posts.rename(columns={"tongue": "lang"}).to_csv(tmp_path / "usual.csv", index=False)
    named = {"text_column": "said", "id_column": "key", "language_column": "tongue"}
    run = trained(tmp_path / "run", data=tmp_path / "own.csv", labels="polarization", model="tfidf", **named)
    ensemble.main([str(run), "--output_dir", str(tmp_path / "ensemble")])
    for model in (run, tmp_path / "ensemble"):
        wanted = predicted(model, tmp_path / "own.csv", **named)
        pd.testing.assert_frame_equal(predicted(model, tmp_path / "own.csv"), wanted)
        pd.testing.assert_frame_equal(predicted(model, tmp_path / "usual.csv"), wanted)
    assert predicted(run, tmp_path / "own.csv", text_column="text").polarization.nunique() == 1


def test_the_scores_on_gold_are_those_of_score_py(job, tmp_path, capsys):
    run = trained(tmp_path / "run", **job | {"task": "polartype", "model": "tfidf"}, max_train_samples=30)
    capsys.readouterr()
    predict.main(flags(model=run, input=job["data"] / "test", submission=True, output=tmp_path / "out.zip"))
    shown = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line.strip()}
    score.main(flags(task="polartype", gold=job["data"] / "test", pred=tmp_path / "out.zip", json=True))
    official = json.loads(capsys.readouterr().out)
    assert 0 < official["score"] < 1
    for name, value in {"overall": official["score"], **official["by_language"]}.items():
        assert shown[name][0] == f"{value:.3f}"
    assert " ".join(shown["overall"][1:]) == "[{:.3f}, {:.3f}]".format(*official["interval"])


def test_an_ensemble_tokenizes_once_for_each_distinct_tokenizer(job, run, tmp_path, monkeypatch):
    twin = trained(tmp_path / "twin", **job, seed=1)
    short = trained(tmp_path / "short", **job, max_length=32)
    ensemble.main([*map(str, (run, twin, short)), *flags(method="soft", output_dir=tmp_path / "ensemble")])
    limits, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda own, posts: limits.append(own.limit) or encode(own, posts))
    table = predicted(tmp_path / "ensemble", job["data"] / "test" / "eng.csv")
    assert limits == [64, 32]
    np.testing.assert_allclose(probabilities(table), probabilities(stored(tmp_path / "ensemble"))[:30], atol=1e-4)


def test_bf16_is_close(run, data):
    gap = np.abs(probabilities(predicted(run, data / "test", bf16=True)) - probabilities(stored(run)))
    assert 0 < gap.max() < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "out.txt"}, "no extension that polarkit writes"),
        ({"output": "posts.csv"}, "would replace the input"),
        ({"output": "posts.csv/out.csv"}, "posts.csv"),
        ({"output": "out.csv", "submission": True}, r"must end in \.zip"),
        ({"output": "out.zip", "submission": True, "soft": True}, "only 0/1"),
        ({"output": "out.csv", "input": "absent.csv"}, "does not exist"),
        ({"submission": True}, "needs --input and --output"),
        ({"soft": True}, "goes with --submission"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(run, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("polarkit.predictor.Predictor", None)
    (tmp_path / "posts.csv").write_text("text\nbal\n")
    with pytest.raises(SystemExit, match=message):
        predict.main(flags(**{"model": run, "input": "posts.csv", **options}))
    assert [file.name for file in tmp_path.iterdir()] == ["posts.csv"]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", [None, b"{}"])
def test_a_damaged_run_gets_one_message_and_no_table(run, data, tmp_path, name, content):
    file = shutil.copytree(run, tmp_path / "run") / name
    file.write_bytes(content) if content else file.unlink()
    with pytest.raises(SystemExit, match=r"run is damaged.*train it again"):
        predicted(tmp_path / "run", data / "test")
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


def test_sigterm_leaves_no_half_written_table(run, data, tmp_path, monkeypatch):
    monkeypatch.setattr("polarkit.evaluation.intervals.Tally.add", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        predict.main(flags(model=run, input=data / "test", output=tmp_path / "scored.csv"))
    assert not list(tmp_path.iterdir())
