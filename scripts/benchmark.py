"""Time train.py and predict.py beside Trainer and pipeline(), in one run on one machine.

    python scripts/benchmark.py --data POLAR --model FacebookAI/xlm-roberta-large --random_weights

Each contender gets a process of its own, in which torch and transformers are already imported.
"""

import argparse
import contextlib
import csv
import json
import multiprocessing
import os
import re
import resource
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from polarkit.commands import command  # noqa: E402
from polarkit.settings.flags import argument_type, new_parser  # noqa: E402
from polarkit.settings.values import COUNT  # noqa: E402

LABELS = ("a", "b", "c", "d", "e")
MAX_LENGTH = 256
PRELOADED = ["torch", "torch._dynamo", "transformers.trainer", "transformers.pipelines", "peft"]
# The shapes of mDeBERTa-v3-base, mmBERT-base and Qwen3-1.7B. Only their speed matters here, so they get random weights
# and the tokenizer of --model.
BASE = {"hidden_size": 768, "num_attention_heads": 12}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "deberta-v2": BASE | {
        "num_hidden_layers": 12, "intermediate_size": 3072, "relative_attention": True, "position_buckets": 256,
        "pos_att_type": ["p2c", "c2p"], "share_att_key": True, "norm_rel_ebd": "layer_norm",
        "position_biased_input": False, "pooler_hidden_size": 768,
    },
    "modernbert": BASE | {"num_hidden_layers": 22, "intermediate_size": 1152, "classifier_pooling": "mean"},
    "qwen3": {
        "hidden_size": 2048, "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8,
        "intermediate_size": 6144, "dtype": "bfloat16", "use_cache": False,
    },
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    """One kind of work to time."""

    # Rows a step, or None for prediction.
    batch: int | None
    long: bool = False
    lora: bool = False
    # One of ARCHITECTURES, in the place of --model.
    architecture: str | None = None
    # A linear head on the frozen model.
    probe: bool = False


CASES = {
    "train-32": Case(32),
    "train-115": Case(115),
    "train-long": Case(16, long=True),
    "lora": Case(32, lora=True),
    "deberta": Case(32, architecture="deberta-v2"),
    "modernbert": Case(32, architecture="modernbert"),
    "decoder": Case(32, lora=True, architecture="qwen3"),
    "predict": Case(None),
    "predict-long": Case(None, long=True),
    "probe": Case(None, probe=True),
}


@dataclass(frozen=True)
class Work:
    """A case with its model, its texts and its size."""

    case: Case
    model: Path
    # Holds train.csv and validation.csv.
    data: Path
    texts: list[str]
    mean_tokens: float
    gpu: bool
    steps: int
    rows: int

    @property
    def warm_up(self) -> int:
        return max(2, self.steps // 3 if self.gpu else self.steps // 6)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    flag = parser.add_argument
    flag("--data", required=True, help="a file or folder of posts, such as POLAR's train folder")
    flag("--model", default="FacebookAI/xlm-roberta-large")
    flag("--random_weights", action="store_true", help="need only the model's config and tokenizer")
    flag("--cases", nargs="+", choices=CASES, default=list(CASES))
    flag("--steps", type=argument_type(COUNT), help="of training (default: 75 on a GPU, 24 on a CPU)")
    flag(
        "--rows",
        type=argument_type(COUNT),
        help="to predict or probe (default: a million on a GPU, 8,000 on a CPU); peers get fewer",
    )
    flag("--compile_peer", action="store_true", help="also try Trainer's torch_compile, which takes minutes to start")
    flag("--skip", metavar="REGEX", help="leave out the rows whose 'case | contender' matches this")
    return parser.parse_args(argv)


def write_rows(path: Path, texts: Sequence[str], labelled: bool = False) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["id", "text", *LABELS * labelled])
        gold = np.random.default_rng(0).integers(2, size=(len(texts), len(LABELS) * labelled)).tolist()
        table.writerows([f"row{row}", text, *gold[row]] for row, text in enumerate(texts))
    return path


def distinct_texts(texts: Sequence[str], rows: int) -> list[str]:
    """predict.py scores a plain copy at no cost, so each further round of the texts ends in its number."""
    unique = list(dict.fromkeys(texts))
    places = (divmod(row, len(unique)) for row in range(rows))
    return [f"{unique[place]} {turn}" if turn else unique[place] for turn, place in places]


def script(name: str, *flags: Any) -> None:
    runpy.run_path(str(ROOT / name))["main"]([str(flag) for flag in flags])


def our_training(work: Work, *flags: str) -> tuple[float, float]:
    """Every contender returns rows a second once it is under way, and the seconds that it needed besides."""
    flags += ("--labels", ",".join(LABELS), *["--lora"] * work.case.lora, "--overwrite_output_dir")
    if not any("batch_size" in flag for flag in flags):
        flags += ("--tokens_per_step", str(64 * round((work.case.batch or 32) * work.mean_tokens / 64)))
    start, run = time.perf_counter(), work.data / "run"
    limits = ("--max_steps", work.steps, "--logging_steps", work.warm_up, "--max_eval_samples", 8)
    script("train.py", "--data", work.data, "--model", work.model, "--output_dir", run, *limits, *flags)
    first, *_, last = json.loads((run / "history.json").read_text())["model"]["log"]
    rate = (last["rows"] - first["rows"]) / (last["seconds"] - first["seconds"])
    return rate, time.perf_counter() - start - last["rows"] / rate


def trainer(work: Work, tuned: bool = False, **options: Any) -> tuple[float, float]:
    import torch
    import transformers

    start, batch = time.perf_counter(), work.case.batch or 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(work.model)
    if work.case.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=16, target_modules="all-linear"))
    # From 200 batches up, Trainer sorts 50 at a time, as on a whole corpus. That needs timed steps that span a round.
    count = batch * max(work.steps, 200 * (work.steps - work.warm_up >= 50))
    encoded = tokenizer(work.texts[:count], truncation=True, max_length=MAX_LENGTH)["input_ids"]
    rows = [{"input_ids": encoded[row % len(encoded)], "labels": [1.0, 0, 0, 1, 0]} for row in range(count)]
    padding = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8 if tuned and work.gpu else None)
    tokens, moments = [], []

    def collate(features: list[dict[str, Any]]) -> Any:
        tokens.append(sum(len(feature["input_ids"]) for feature in features))
        return padding(features)

    class Clock(transformers.TrainerCallback):
        """Notes when the timed steps begin and end."""

        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            if state.global_step in (work.warm_up, work.steps):
                moments.append(now(work.gpu))

    if tuned:
        # cuDNN plans anew for each shape, and the NaN filter makes the host wait for every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        options |= {"train_sampling_strategy": "group_by_length", "logging_nan_inf_filter": False}
    options = {"bf16": work.gpu, "use_cpu": not work.gpu, "save_strategy": "no", "report_to": "none", **options}
    settings = transformers.TrainingArguments(
        work.data / "peer", per_device_train_batch_size=batch, max_steps=work.steps, **options
    )
    peer = transformers.Trainer(model, settings, collate, rows, callbacks=[Clock()])
    peer.train()
    peer.save_model()
    # Grouped batches differ in length, so tokens are counted, and turned into rows of the mean length.
    rate = sum(tokens[work.warm_up : work.steps]) / work.mean_tokens / (moments[1] - moments[0])
    return rate, time.perf_counter() - start - work.steps * batch / rate


def our_prediction(work: Work, *flags: str) -> tuple[float, float]:
    seconds = []
    for name in ("one.csv", "many.csv" if work.rows else "one.csv"):
        start = time.perf_counter()
        files = ("--input", work.data / "input" / name, "--output", work.data / "input" / "scored.csv")
        script("predict.py", "--model", work.data / "run", *files, *flags)
        seconds.append(time.perf_counter() - start)
    # Loading the model is counted in the rate too, as it would be for a user.
    return work.rows / seconds[1], seconds[0]


def pipeline(work: Work, batch: int = 1, by_length: bool = False, dtype: str = "float32") -> tuple[float, float]:
    import torch
    import transformers

    start = time.perf_counter()
    if by_length:
        torch.backends.cuda.enable_cudnn_sdp(False)
    device = 0 if work.gpu else -1
    classify = transformers.pipeline("text-classification", str(work.data / "run"), device=device, dtype=dtype)
    score = partial(classify, batch_size=batch, top_k=None, truncation=True)
    texts = work.texts[: max(8, work.rows // (80 if work.gpu else 4))]
    score(texts[: len(texts) // 8])
    ready = now(work.gpu)
    if by_length:
        lengths = [len(ids) for ids in classify.tokenizer(texts, truncation=True)["input_ids"]]
        texts = [texts[row] for row in np.argsort(lengths)[::-1]]
    score(texts)
    seconds = now(work.gpu) - ready
    return len(texts) / seconds, ready - start - seconds / 8


def plain_loop(work: Work) -> tuple[float, float]:
    """The stock model in fp16, on batches of like length, while a second thread tokenizes the next chunk."""
    import torch
    import transformers

    start, run = time.perf_counter(), work.data / "run"
    torch.backends.cuda.enable_cudnn_sdp(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run, dtype="float16").cuda()
    texts = distinct_texts(work.texts, max(8, work.rows // 4))

    def batches(chunk: list[str]) -> list[Any]:
        rows = sorted((own.ids for own in tokenizer.backend_tokenizer.encode_batch_fast(chunk)), key=len)
        parts = (rows[first : first + 512] for first in range(0, len(rows), 512))
        padded = ([row + [tokenizer.pad_token_id] * (len(part[-1]) - len(row)) for row in part] for part in parts)
        return [torch.from_numpy(np.array(part)).pin_memory() for part in padded]

    def score(chunks: list[list[str]]) -> None:
        with torch.inference_mode(), ThreadPoolExecutor(1) as thread:
            for chunk in thread.map(batches, chunks):
                inputs = (ids.cuda(non_blocking=True) for ids in chunk)
                torch.cat([model(ids, ids != tokenizer.pad_token_id).logits for ids in inputs]).sigmoid().cpu()

    score([texts[:1024]])
    ready = now(work.gpu)
    score([texts[first : first + 16384] for first in range(0, len(texts), 16384)])
    return len(texts) / (now(work.gpu) - ready), ready - start


def our_probe(work: Work) -> tuple[float, float]:
    start, files = time.perf_counter(), ("--data", work.data / "input" / "many.csv", "--output_dir", work.data / "head")
    model = ("--model", "probe", "--backbone", work.model, "--overwrite_output_dir")
    script("train.py", *files, "--labels", ",".join(LABELS), *model)
    return work.rows / (time.perf_counter() - start), 0


def embed_and_fit(work: Work, dtype: str = "float32") -> tuple[float, float]:
    """The usual way: mean states from batches of like length, then scikit-learn."""
    import torch
    import transformers
    from sklearn.linear_model import LogisticRegression

    start, batch = time.perf_counter(), 256 if work.gpu else 32
    torch.backends.cuda.enable_cudnn_sdp(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    model = transformers.AutoModel.from_pretrained(work.model, dtype=dtype).to("cuda" if work.gpu else "cpu")
    texts = work.texts[: work.rows]
    rows, means = sorted(tokenizer(texts, truncation=True, max_length=MAX_LENGTH)["input_ids"], key=len), []
    with torch.inference_mode():
        for first in range(0, len(rows), batch):
            inputs = tokenizer.pad({"input_ids": rows[first : first + batch]}, return_tensors="pt").to(model.device)
            mask = inputs["attention_mask"][..., None]
            means.append((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))
    features = torch.cat(means).float().cpu().numpy()
    for gold in np.random.default_rng(0).integers(2, size=(len(LABELS), len(rows))):
        LogisticRegression().fit(features, gold)
    return work.rows / (time.perf_counter() - start), 0


def now(gpu: bool) -> float:
    import torch

    if gpu:
        torch.cuda.synchronize()
    return time.perf_counter()


def contenders(case: Case, gpu: bool, bf16: bool, compile_peer: bool) -> dict[str, Callable[[Work], Any]]:
    """The peer on its usual settings comes first. Ratios are to the first that is run."""
    found: dict[str, Callable[[Work], Any]] = {}
    if case.probe:
        found = {} if gpu else {"embed, scikit-learn": embed_and_fit}
        if bf16:
            found["embed in bf16, scikit-learn"] = partial(embed_and_fit, dtype="bfloat16")
        return {**found, "train.py": our_probe}
    if case.batch:
        found = {"Trainer": trainer, "Trainer, grouped by length": partial(trainer, tuned=True)}
        if bf16 and not gpu:
            found["Trainer, grouped, bf16"] = partial(trainer, tuned=True, bf16=True)
        if compile_peer:
            found["Trainer, grouped, compiled"] = partial(trainer, tuned=True, bf16=bf16, torch_compile=True)
        # A real run is long enough to compile, and this one is not.
        found["train.py"] = partial(with_flags, our_training, ("--torch_compile",) * gpu)
        if not gpu and bf16:
            found["train.py --fp32"] = partial(with_flags, our_training, ("--fp32",))
        return found
    if gpu:
        found["pipeline(), bf16, batches of 32"] = partial(pipeline, batch=32, dtype="bfloat16")
        found["pipeline(), bf16, sorted, 256"] = partial(pipeline, batch=256, by_length=True, dtype="bfloat16")
        found["plain loop, fp16, sorted, 512"] = plain_loop
    else:
        found = {"pipeline()": pipeline, "pipeline(), sorted, 32": partial(pipeline, batch=32, by_length=True)}
        if bf16:
            found["pipeline(), bf16, sorted, 32"] = partial(pipeline, batch=32, by_length=True, dtype="bfloat16")
    for flags in [()] if gpu else [(), *[("--bf16",)] * bf16, ("--int8",)]:
        found[" ".join(["predict.py", *flags])] = partial(with_flags, our_prediction, flags)
    return found


def with_flags(contender: Callable[..., Any], flags: Sequence[str], work: Work) -> Any:
    return contender(work, *flags)


def measured(contender: Callable[[Work], tuple[float, float]], work: Work) -> tuple[float, float, float]:
    import torch

    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        rate, besides = contender(work)
    peak = torch.cuda.max_memory_allocated() if work.gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return rate, besides, peak / 2**30


def measure_device() -> tuple[str, bool, bool, float]:
    """The device, whether it is a GPU, whether it has bf16, and its best matrix product's operations a second."""
    import torch

    from polarkit.models.neural.devices import has_bf16

    gpu = torch.cuda.is_available()
    device, size = torch.device("cuda" if gpu else "cpu"), 8192 if gpu else 1536
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if has_bf16(device) else torch.float32)
    moments = [now(gpu) for _ in range(12) if matrix @ matrix is not None]
    name = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} CPU threads"
    return name, gpu, has_bf16(device), 2 * size**3 / np.diff(moments).min()


def make_model(
    args: argparse.Namespace, folder: Path, architecture: str | None, texts: list[str]
) -> tuple[float, float]:
    """Save a classifier. Return the mean tokens in a text, and the weights outside its embeddings."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    if not folder.exists():
        head = {"num_labels": len(LABELS), "problem_type": "multi_label_classification"}
        config = transformers.AutoConfig.from_pretrained(args.model, dtype="float32", **head)
        if architecture:
            ids = {"vocab_size": config.vocab_size, "pad_token_id": tokenizer.pad_token_id}
            config = transformers.AutoConfig.for_model(architecture, **ARCHITECTURES[architecture], **ids, **head)
        auto = transformers.AutoModelForSequenceClassification
        if args.random_weights or architecture:
            with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
                model = auto.from_config(config)
        else:
            model = auto.from_pretrained(args.model, config=config, dtype="float32")
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    lengths = [len(ids) for ids in tokenizer(texts[:20000], truncation=True, max_length=MAX_LENGTH)["input_ids"]]
    with torch.device("meta"):
        parts = transformers.AutoModelForSequenceClassification.from_config(config).modules()
    return float(np.mean(lengths)), sum(part.weight.numel() for part in parts if isinstance(part, torch.nn.Linear))


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *arguments).result()


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    from polarkit.data.sources import read_posts
    from polarkit.settings.config import ReadOptions

    posts = np.random.default_rng(0).permutation(read_posts(args.data, None, ReadOptions()).texts).tolist()
    start = time.perf_counter()
    device, gpu, bf16, limit = apart(measure_device)
    print(f"{device}, {limit / 1e12:.3g} TFLOP/s. Imports and this measure took {time.perf_counter() - start:.0f} s.\n")
    print(
        "| Case | Contender | Rows a second | Ratio | Share of limit | Peak GiB | Other seconds |\n|---|---|"
        + "--:|" * 5
    )
    sizes: dict[tuple[Path, Path], tuple[float, float]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.cases:
            case, data = CASES[name], Path(scratch, "long" if CASES[name].long else "short")
            texts = [" ".join(posts[row : row + 8]) for row in range(0, len(posts), 8)] if case.long else posts
            (data / "input").mkdir(parents=True, exist_ok=True)
            write_rows(data / "train.csv", texts, labelled=True)
            write_rows(data / "validation.csv", texts[:8], labelled=True)
            model = Path(scratch, case.architecture or "model")
            if (model, data) not in sizes:
                sizes[model, data] = apart(make_model, args, model, case.architecture, texts)
            mean_tokens, weights = sizes[model, data]
            rows = max(1, (args.rows or (1_000_000 if gpu else 8000)) // (16 if case.long else 1))
            if case.probe:
                # Every row's features are held at once.
                rows = min(rows, len(texts))
            work = Work(case, model, data, texts, mean_tokens, gpu, args.steps or (75 if gpu else 24), rows)
            if case.probe:
                write_rows(data / "input" / "many.csv", texts[:rows], labelled=True)
            elif not case.batch:
                write_rows(data / "input" / "one.csv", texts[:1])
                write_rows(data / "input" / "many.csv", distinct_texts(texts, rows))
                # Any run will do, and a few steps on eight rows make one.
                apart(measured, partial(with_flags, our_training, ("--max_train_samples", "8")), replace(work, steps=3))
                if not gpu:
                    # Converting to int8 happens once, and is not part of scoring.
                    apart(measured, partial(with_flags, our_prediction, ("--int8",)), replace(work, rows=0))
            operations = weights * mean_tokens * (4 if case.lora else 6 if case.batch else 2)
            usual = 0.0
            for title, contender in contenders(case, gpu, bf16, args.compile_peer).items():
                if not (args.skip and re.search(args.skip, f"{name} | {title}")):
                    rate, besides, peak = apart(measured, contender, work)
                    usual = usual or rate
                    speed = f"{rate:,.1f} | {rate / usual:.2f} | {rate * operations / limit:.0%}"
                    print(f"| {name} | {title} | {speed} | {peak:.1f} | {besides:.0f} |", flush=True)


if __name__ == "__main__":
    main()
