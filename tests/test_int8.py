"""The ONNX graphs of stock models, in fp32 and in int8, and --int8."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from running import ROOT, flags, predicted, probabilities, python, read, stored, trained
from tiny import polar_folder, tiny_backbone

import polarkit
from polarkit.errors import UserError
from polarkit.models.neural.backend import load_model, load_tokenizer
from polarkit.models.neural.batches import Batcher
from polarkit.models.neural.pooling import load_body, pooled_depths
from polarkit.models.neural.tokens import Encoder, Tokens

pytest.importorskip("onnxscript")
from polarkit.models.portable import quantization
from polarkit.models.portable.conversion import fp32_graph
from polarkit.models.portable.graph import Graph


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return {"task": "polardetect", "data": polar_folder(folder / "data"), "model": tiny_backbone(folder / "model")}


@pytest.fixture(scope="module")
def run(tmp_path_factory, job):
    return trained(tmp_path_factory.mktemp("runs") / "run", **job)


def stored_model(folder, family, pooled):
    """Every weight is random, since a bias of 0 or a norm of 1 would hide a slip."""
    tiny_backbone(folder, family, num_hidden_layers=4 if family in ("bert", "xlm-roberta") else 1, pad_token_id=1)
    model = load_body(folder) if pooled else load_model(folder, num_labels=3)
    torch.manual_seed(0)
    for weights in model.parameters():
        weights.data += 0.15 * torch.randn_like(weights)
    model.save_pretrained(folder)
    return model, Encoder(load_tokenizer(folder, model_max_length=48, pad_token="<pad>"), "raw")


@pytest.mark.parametrize(
    ("family", "pooled"),
    [(family, pooled) for family in ("bert", "xlm-roberta") for pooled in (False, True)]
    + [("deberta-v2", False), ("distilbert", True)],
)
def test_a_graph_computes_what_the_stock_model_does(tmp_path, monkeypatch, family, pooled):
    monkeypatch.setattr(quantization, "LEAST_ENTRIES", 5000)
    model, encoder = stored_model(tmp_path, family, pooled)
    random = np.random.default_rng(0)
    rows = [[0, *random.integers(3, 200, size), 2] for size in (46, 17, 17, 3, 0)]
    with torch.no_grad():
        outputs = [model(torch.tensor([row]), output_hidden_states=True) for row in rows]
    if pooled:
        depths = pooled_depths(model.config.num_hidden_layers)
        wanted = np.array([np.hstack([own.hidden_states[depth][0].mean(0) for depth in depths]) for own in outputs])
    else:
        wanted = np.vstack([own.logits for own in outputs])

    graph, sample, _ = fp32_graph(tmp_path, encoder, pooled, tmp_path / "scratch")
    batch = Batcher(model.config, 1, 1000).batch(Tokens.of(rows))
    np.testing.assert_allclose(graph.evaluate(graph.nodes.outputs, batch, tmp_path / "a")[0], wanted, atol=1e-4)
    quantization.quantize(graph, sample, tmp_path / "scratch")
    (rounded,) = graph.evaluate(graph.nodes.outputs, batch, tmp_path / "b")
    assert 0 < np.abs(rounded - wanted).max() < 0.06 * np.abs(wanted).max()
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in graph.nodes) >= 5
    saved = (tmp_path / "b" / "model.onnx").read_bytes()
    assert b"site-packages" not in saved and str(tmp_path).encode() not in saved


def test_a_model_that_needs_other_inputs_is_refused(tmp_path):
    _, encoder = stored_model(tmp_path, "xlnet", False)
    with pytest.raises(UserError, match="xlnet model can't be converted"):
        fp32_graph(tmp_path, encoder, False, tmp_path / "scratch")


@pytest.mark.parametrize("seed", range(5))
def test_no_two_neighbouring_products_overflow_sixteen_bits(seed):
    random = np.random.default_rng(seed)
    matrix = (random.standard_t(3, (65, 40)) + random.integers(-3, 4, 40)).astype(np.float32)
    matrix[:, 0] = 0
    integers, scales = quantization.round_columns(matrix)
    assert (np.abs(integers * scales - matrix) <= 0.501 * scales).all()
    pairs = integers[:64].astype(int).reshape(32, 2, -1)
    assert 255 * max(pairs.clip(min=0).sum(axis=1).max(), -pairs.clip(max=0).sum(axis=1).min()) < 2**15


def test_each_token_keeps_its_precision_beside_an_extreme_one(tmp_path):
    random, graph = np.random.default_rng(0), Graph()
    matrix = np.abs(random.normal(size=(64, 32))).astype(np.float32)
    graph.output(graph.MatMul(graph.Relu(graph.input("states", "FLOAT", "texts", "width")), matrix), "outputs", 32)
    states = np.abs(random.normal(size=(6, 64))).astype(np.float32)
    quantization.quantize(graph, {"states": states}, tmp_path)
    states *= np.float32([1e-3, 1, 1e4, 1, 0, 1])[:, None]
    for rows in (states, states[:1]):
        (outputs,) = graph.evaluate(graph.nodes.outputs, {"states": rows}, tmp_path)
        np.testing.assert_allclose(outputs, rows @ matrix, rtol=0.01)


def test_int8_is_close_and_is_converted_once_for_each_set_of_weights(job, run, tmp_path, monkeypatch):
    copy, source = shutil.copytree(run, tmp_path / "copy"), job["data"] / "test"
    table = predicted(run, source, int8=True)
    assert 0 < np.abs(probabilities(table) - probabilities(stored(run))).max() < 0.03

    monkeypatch.setattr("polarkit.models.portable.conversion.fp32_graph", lambda *_: sys.exit("converting again"))
    pd.testing.assert_frame_equal(predicted(copy, source, int8=True), table)
    trained(copy, **job, max_steps=2, overwrite_output_dir=True)
    with pytest.raises(SystemExit, match="converting again"):
        predicted(copy, source, int8=True)


@pytest.mark.parametrize("family", ["bart", "gpt2"])
def test_int8_takes_families_with_their_own_names_and_ways(job, tmp_path, family):
    model = tiny_backbone(tmp_path / "model", family, num_hidden_layers=1)
    run, texts = trained(tmp_path / "run", **job | {"model": model}, max_steps=5), ["bal </s> kon", "bal mil kon", ""]
    exact, rounded = (polarkit.load(run, precision=precision).predict(texts) for precision in ("fp32", "int8"))
    np.testing.assert_allclose(
        pd.DataFrame(rounded).prob_polarization, pd.DataFrame(exact).prob_polarization, atol=0.02
    )


def test_a_stored_ensemble_of_an_earlier_release_takes_int8():
    exact, rounded = (
        polarkit.load(ROOT / "tests/format4/auto", precision=own).predict("bal") for own in ("fp32", "int8")
    )
    assert rounded[0] == pytest.approx(exact[0], abs=0.02)


def test_a_probe_trains_on_the_int8_copy_that_prediction_then_finds(job, tmp_path, capsys):
    options = job | {"model": "probe", "backbone": tiny_backbone(tmp_path / "base", hidden_size=64)}
    run = trained(tmp_path / "run", **options, int8=True)
    assert capsys.readouterr().err.count("Converting") == 1
    rounded, exact = (probabilities(predicted(run, job["data"] / "test", int8=own)) for own in (True, None))
    assert "Converting" not in capsys.readouterr().err
    np.testing.assert_allclose(rounded, probabilities(stored(run)), atol=1e-5)
    assert 0 < abs(exact - rounded).mean() < 0.01


def test_a_probe_that_is_continued_in_int8_reads_all_its_texts_again(job, tmp_path, monkeypatch):
    options = job | {"model": "probe", "backbone": job["model"]}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("polarkit.models.kinds.probe.fit_head", lambda _: 1 / 0)
        trained(tmp_path / "cut", **options)
    cut, whole = (trained(tmp_path / name, **options, int8=True) for name in ("cut", "whole"))
    pd.testing.assert_frame_equal(stored(cut), stored(whole))


def test_only_a_frozen_backbone_trains_in_int8(job, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="--int8 is for a frozen backbone"):
        trained(tmp_path / "run", **job, int8=True)
    monkeypatch.setattr("polarkit.auto.members.gpu_memory", lambda: 16 << 30)
    options = job | {"model": "auto", "backbone": job["model"], "folds": 2, "max_steps": 30, "learning_rate": 3e-3}
    members = trained(tmp_path / "run", **options, int8=True) / "members"
    assert [read(members / name, "run")["flags"]["precision"] for name in ("probe", "fine-tuned")] == ["int8", "fp32"]


def test_no_state_that_is_rounded_depends_on_the_other_texts(tmp_path):
    """Rounding would blow the last bit of a difference up into a change of the score."""
    _, encoder = stored_model(tmp_path, "bert", False)
    graph, sample, _ = fp32_graph(tmp_path, encoder, False, tmp_path / "scratch")
    quantization.quantize(graph, sample, tmp_path / "scratch")
    graph.save(tmp_path / "model.onnx")
    steps = [node.inputs[2] for node in graph.nodes if node.op_type == "MatMulIntegerToFloat"]
    batches = ({name: values[2:end] for name, values in sample.items()} for end in (3, 16))
    alone, together = (graph.evaluate(steps, batch, tmp_path / "scratch") for batch in batches)
    assert len(alone) == 22
    for own, among in zip(alone, together, strict=True):
        np.testing.assert_array_equal(own, among[:1])


def test_a_converted_model_needs_no_torch_and_leaves_no_telemetry(run, tmp_path, monkeypatch):
    polarkit.load(run, precision="int8")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    program = (
        "import sys, predict; predict.main(); print({'torch', 'transformers', 'onnx', 'pandas'} & set(sys.modules))"
    )
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    program += "; import os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    done = python("-c", program, *flags(model=run, text="bal cuea", int8=True), **home)
    assert done.stdout.splitlines()[-2:] == ["set()", "1"]
    # With telemetry, ONNX Runtime keeps a device id and a queue of events here.
    assert not list(tmp_path.iterdir())
