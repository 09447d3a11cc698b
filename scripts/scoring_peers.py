"""The runtimes that benchmark_scoring.py times beside predict.py. It runs in their environment, without polarkit.

    python scoring_peers.py CONTENDER FOLDER INPUT OUTPUT

FOLDER holds a stock model as model.onnx, its config.json and tokenizer.json, and other posts in tuning.csv. A
contender converts the model, finds its best batch size on those posts, and prints how long INPUT to OUTPUT takes.
"""

import csv
import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from tokenizers import Tokenizer

# Both runtimes report their use by default. OpenVINO and NNCF fall back on a stub where this import fails.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

Batch = dict[str, np.ndarray]
# From batches to each one's logits.
Runner = Callable[[list[Batch]], list[np.ndarray]]
BUDGETS = (256, 512, 1024)
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batches_of(tokenizer: Tokenizer, path: Path, budget: int) -> tuple[list[str], np.ndarray, list[Batch]]:
    """A file's ids, its rows from the longest to the shortest, and those as padded batches of `budget` tokens."""
    with path.open(newline="", encoding="utf-8") as file:
        posts = list(csv.DictReader(file))
    rows = [encoding.ids for encoding in tokenizer.encode_batch_fast([post["text"] for post in posts])]
    lengths = np.array([len(row) for row in rows])
    order, batches, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(order):
        own = order[start : start + max(1, budget // int(lengths[order[start]]))]
        mask = np.arange(lengths[own[0]]) < lengths[own, None]
        ids = np.ones(mask.shape, np.int64)
        ids[mask] = np.concatenate([rows[row] for row in own])
        batches.append({"input_ids": ids, "attention_mask": mask.astype(np.int64)})
        start += len(own)
    return [post["id"] for post in posts], order, batches


def openvino(folder: Path, examples: list[Batch], int8: bool = False) -> tuple[Runner, str]:
    """It is asked for bf16, and takes fp32 on a processor that has none."""
    import openvino as ov

    core = ov.Core()
    model = core.read_model(folder / "model.onnx")
    if int8:
        import nncf

        model = nncf.quantize(model, nncf.Dataset(examples), model_type=nncf.ModelType.TRANSFORMER)
    precision = "bf16" if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "f32"
    settings = {"NUM_STREAMS": CORES, "INFERENCE_NUM_THREADS": CORES, "INFERENCE_PRECISION_HINT": precision}
    queue = ov.AsyncInferQueue(core.compile_model(model, "CPU", settings), CORES)

    def run(batches: list[Batch]) -> list[np.ndarray]:
        logits: dict[int, np.ndarray] = {}
        queue.set_callback(lambda request, number: logits.update({number: request.get_output_tensor().data.copy()}))
        for number, batch in enumerate(batches):
            queue.start_async(batch, number)
        queue.wait_all()
        return [logits[number] for number in range(len(batches))]

    return run, f"floats in {precision}"


def onnx_runtime(folder: Path, examples: list[Batch], int8: bool = False, fuse: bool = True) -> tuple[Runner, str]:
    """Its own optimizer for transformers, and then its dynamic quantization."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers import optimizer
    from onnxruntime.transformers.fusion_options import FusionOptions

    config = json.loads((folder / "config.json").read_bytes())
    fusions = FusionOptions("bert")
    fusions.enable_attention = fuse
    shape = (config["num_attention_heads"], config["hidden_size"])
    optimized = optimizer.optimize_model(str(folder / "model.onnx"), "bert", *shape, fusions, opt_level=0)
    fused = optimized.get_fused_operator_statistics()["Attention"]
    # Its fused SkipLayerNormalization is several times slower than the two steps that it replaces.
    for node in optimized.get_nodes_by_op_type("SkipLayerNormalization"):
        states, skip, scale, shift, *bias = node.input
        total = node.output[0] + "_sum"
        epsilon = onnx.helper.get_node_attr_value(node, "epsilon")
        norm = onnx.helper.make_node("LayerNormalization", [total, scale, shift], node.output[:1], epsilon=epsilon)
        optimized.remove_node(node)
        optimized.add_nodes([onnx.helper.make_node("Sum", [states, skip, *bias], [total]), norm])
    path = folder / "optimized.onnx"
    optimized.save_model_to_file(str(path), use_external_data_format=True)
    if int8:
        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        products = {"op_types_to_quantize": ["MatMul", "Attention"], "per_channel": True, "reduce_range": True}
        quantize_dynamic(
            path, path := folder / "int8.onnx", use_external_data_format=True, extra_options=extra, **products
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, disabled_optimizers=["SkipLayerNormFusion"])

    def run(batches: list[Batch]) -> list[np.ndarray]:
        with ThreadPoolExecutor(CORES) as streams:
            return [logits for (logits,) in streams.map(partial(session.run, None), batches)]

    return run, f"{fused} attention layers fused"


CONTENDERS: dict[str, Callable[..., tuple[Runner, str]]] = {
    "OpenVINO": openvino,
    "OpenVINO, static int8": partial(openvino, int8=True),
    "ONNX Runtime": onnx_runtime,
    "ONNX Runtime, dynamic int8": partial(onnx_runtime, int8=True),
    "ONNX Runtime, dynamic int8, plain attention": partial(onnx_runtime, int8=True, fuse=False),
}


def score_file(run: Runner, tokenizer: Tokenizer, budget: int, source: Path, output: Path) -> float:
    start = perf_counter()
    ids, order, batches = batches_of(tokenizer, source, budget)
    logits = np.concatenate(run(batches))[np.argsort(order)]
    with output.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([name, *row] for name, row in zip(ids, logits.tolist(), strict=True))
    return perf_counter() - start


def main(contender: str, *paths: Any) -> None:
    folder, source, output = map(Path, paths)
    tokenizer, tuning = Tokenizer.from_file(str(folder / "tokenizer.json")), folder / "tuning.csv"
    tokenizer.no_padding()
    run, setting = CONTENDERS[contender](folder, batches_of(tokenizer, tuning, BUDGETS[0])[2])
    # The first pass also warms it up.
    trials = {budget: score_file(run, tokenizer, budget, tuning, output) for budget in (BUDGETS[1], *BUDGETS)}
    budget = min(trials, key=trials.__getitem__)
    seconds = score_file(run, tokenizer, budget, source, output)
    print(json.dumps({"seconds": seconds, "setting": f"{setting}, {budget} tokens a batch"}))


if __name__ == "__main__":
    main(*sys.argv[1:])
