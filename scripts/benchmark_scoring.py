"""Time scoring on a CPU, through each interface that users call, and beside OpenVINO and ONNX Runtime.

    python -m venv peers && peers/bin/pip install openvino nncf onnx onnxruntime sympy "tokenizers<1"
    python scripts/benchmark_scoring.py --data POLAR/train --peers peers/bin/python --models runs/minilm runs/student

The peers run the first model, which must be a BERT or RoBERTa run. Every timing has a process of its own.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from polarkit.commands import command  # noqa: E402
from polarkit.settings.flags import argument_type, new_parser  # noqa: E402
from polarkit.settings.values import COUNT  # noqa: E402
from scripts.scoring_peers import CONTENDERS  # noqa: E402

PARTS = ("peers", "interfaces", "large")
TUNING_ROWS, COPIES, REPEATS = 400, 10, 5
# A process's peak memory starts from its parent's, so the parent must be small.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
if status := subprocess.call(sys.argv[1:]):
    sys.exit(f"Exit status {status}.")
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, sep="\\n")
"""
# The median seconds for one text, and then the seconds for all the file's.
FROM_PYTHON = """
import csv, json, statistics, sys, timeit
import polarkit
model = polarkit.load(sys.argv[1], precision=sys.argv[2] or None)
texts = [row["text"] for row in csv.DictReader(open(sys.argv[3], newline="", encoding="utf-8"))]
one = statistics.median(timeit.timeit(lambda: model.predict(text), number=1) for text in texts[:50])
print(json.dumps([one, timeit.timeit(lambda: model.predict(texts), number=1)]))
"""
# The stock model, from torch's older exporter, whose graphs ONNX Runtime's optimizer knows.
FOR_PEERS = """
import sys, torch, transformers
class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        auto = transformers.AutoModelForSequenceClassification
        self.model = auto.from_pretrained(sys.argv[1], attn_implementation="eager")
    def forward(self, ids, mask):
        return self.model(ids, mask).logits
ids, names = torch.arange(5, 21).view(2, 8), ["input_ids", "attention_mask"]
axes = {name: {0: "texts", 1: "tokens"} for name in names}
options = {"input_names": names, "dynamic_axes": axes, "dynamo": False, "opset_version": 17}
torch.onnx.export(Classifier().eval(), (ids, (ids < 19).long()), sys.argv[2], **options)
"""


class Timed(NamedTuple):
    """A finished process."""

    seconds: float
    megabytes: float
    printed: str


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    flag = parser.add_argument
    flag("--data", required=True, help="a file or folder of posts, such as POLAR's train folder")
    flag("--models", required=True, nargs="+", type=Path, help="folders of runs or ensembles")
    flag("--peers", metavar="PYTHON", help="that of the peers' environment; without it, they are left out")
    flag("--parts", nargs="+", choices=PARTS, default=PARTS[:2], help="large takes ten times --rows, so name it")
    flag("--rows", type=argument_type(COUNT), default=8000, help="distinct posts to score")
    return parser.parse_args(argv)


def timed(*words: Any, python: str = sys.executable) -> Timed:
    command = [sys.executable, "-S", "-c", LAUNCHER, python, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    if done.returncode:
        raise ChildProcessError(f"It failed: {done.stderr[-800:]}")
    *printed, seconds, peak = done.stdout.splitlines()
    return Timed(float(seconds), int(peak) / (1e6 if sys.platform == "darwin" else 1e3), "\n".join(printed))


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


class Bench:
    """The input files, and the timings that are made with them."""

    def __init__(self, posts: list[str], rows: int, scratch: Path) -> None:
        self.posts, self.rows, self.scratch = posts, rows, scratch
        self.output = scratch / "scored.csv"
        self.one, self.many = self.write("one", range(1)), self.write("many", range(rows))

    def write(self, name: str, numbers: Any) -> Path:
        """Once the posts run out, they come again with a number at their end, since a plain copy would cost nothing."""
        with (path := self.scratch / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["id", "text"])
            for row, (turn, post) in enumerate(divmod(number, len(self.posts)) for number in numbers):
                table.writerow([row, f"{self.posts[post]} {turn}" if turn else self.posts[post]])
        return path

    def predict(self, model: Path, source: Path, *flags: str) -> Timed:
        return timed(ROOT / "predict.py", "--model", model, "--input", source, "--output", self.output, *flags)

    def rate(self, model: Path, source: Path, rows: int, *flags: str) -> tuple[float, float]:
        """Rows a second beyond the time for one row, and the peak memory. The table is left in `output`."""
        start_up = min(self.predict(model, self.one, *flags).seconds for _ in range(3))
        whole = self.predict(model, source, *flags)
        return rows / max(whole.seconds - start_up, 1e-3), whole.megabytes

    def columns(self, prefix: str) -> np.ndarray:
        """Of `output`: with no prefix, the decisions."""
        with self.output.open(newline="", encoding="utf-8") as file:
            header, *rows = csv.reader(file)
        wanted = [header.index(prefix + name.removeprefix("prob_")) for name in header if name.startswith("prob_")]
        return np.array([[float(row[column]) for column in wanted] for row in rows])

    def beside_peers(self, models: list[Path], python: str | None) -> None:
        from polarkit.models.neural.scoring import label_logits
        from polarkit.predictor import task_of

        print_head("Model", "Program", "Rows/s", "Decisions unchanged", "Setting")
        for model in models:
            task, exact = task_of(str(model)), None
            for precision in precisions(model):
                rate, _ = self.rate(model, self.many, self.rows, *flags_of(precision))
                exact = self.columns("") if exact is None else exact
                program = f"predict.py --{precision}" if precision else "predict.py"
                print_row(model.name, program, f"{rate:,.1f}", f"{(self.columns('') == exact).mean():.2%}", "")
            if not python or model != models[0]:
                continue
            timed("-c", FOR_PEERS, model, self.scratch / "model.onnx")
            for name in ("config.json", "tokenizer.json"):
                shutil.copy(model / name, self.scratch)
            self.write("tuning", range(self.rows, self.rows + TUNING_ROWS))
            for name in CONTENDERS:
                try:
                    peer = timed(
                        ROOT / "scripts/scoring_peers.py", name, self.scratch, self.many, self.output, python=python
                    )
                except ChildProcessError as error:
                    print_row(model.name, name, "", "", " ".join(str(error).split()))
                    continue
                result = json.loads(peer.printed.splitlines()[-1])
                logits = label_logits(task, np.loadtxt(self.output, delimiter=",", ndmin=2)[:, 1:])
                unchanged = (task.gate(task.decide(np.exp(-np.logaddexp(0, -logits)))) == exact).mean()
                print_row(
                    model.name, name, f"{self.rows / result['seconds']:,.1f}", f"{unchanged:.2%}", result["setting"]
                )

    def interfaces(self, models: list[Path]) -> None:
        print_head("Model", "Precision", "One text, command (s)", "One text, Python (ms)", "A list, Python (rows/s)")
        for model in models:
            for precision in precisions(model):
                words = (
                    ROOT / "predict.py",
                    "--model",
                    model,
                    "--text",
                    self.posts[0],
                    *flags_of(precision),
                )
                seconds = np.median([timed(*words).seconds for _ in range(REPEATS)])
                one, many = json.loads(timed("-c", FROM_PYTHON, model, precision, self.many).printed)
                print_row(
                    model.name,
                    precision or "default",
                    f"{seconds:.2f}",
                    f"{one * 1000:.1f}",
                    f"{self.rows / many:,.0f}",
                )

    def new_commands(self, models: list[Path]) -> None:
        from polarkit.models.runs import Run
        from polarkit.registry import MODEL_KINDS

        long = self.scratch / "long.txt"
        texts = (" ".join(" ".join(self.posts[row : row + 30]).split()) for row in range(0, self.rows // 4, 30))
        long.write_text("\n".join(texts), encoding="utf-8")
        print_head("Model", "Command", "Seconds", "Peak MB")
        for model in models:
            if not ((model / "run.json").exists() and MODEL_KINDS[Run.read(model).kind].can_export):
                continue
            scoring = (ROOT / "predict.py", "--model", model, "--input", long, "--output", self.output, "--int8")
            export = (ROOT / "scripts/export.py", model, "--output", self.scratch / "export")
            cache = os.environ["HF_ASSETS_CACHE"]
            for title, words in {
                "export.py": export,
                "export.py --int8, converting": (*export, "--int8"),
                "predict.py --int8, long texts": scoring,
                "predict.py --int8 --windows, long texts": (*scoring, "--windows"),
            }.items():
                if "converting" in title:
                    shutil.rmtree(cache, ignore_errors=True)
                done = timed(*words)
                shutil.rmtree(self.scratch / "export", ignore_errors=True)
                print_row(model.name, title, f"{done.seconds:.1f}", f"{done.megabytes:,.0f}")

    def large(self, models: list[Path]) -> None:
        numbers = np.random.default_rng(0).permutation(np.tile(np.arange(self.rows), COPIES))
        copies = self.write("copies", numbers.tolist())
        print_head("Model", "Input", "Rows/s", "Peak MB", "Largest change of a probability")
        for model in models:
            flags = flags_of(fastest := precisions(model)[-1])
            rate, peak = self.rate(model, self.many, self.rows, *flags)
            print_row(model.name, f"{self.rows:,} distinct", f"{rate:,.0f}", f"{peak:,.0f}", "")
            wanted = self.columns("prob_")[numbers]
            done = timed("-c", FROM_PYTHON, model, fastest, self.many)
            rate = self.rows / json.loads(done.printed)[1]
            print_row(model.name, "the same, as a list in Python", f"{rate:,.0f}", f"{done.megabytes:,.0f}", "")
            rate, peak = self.rate(model, copies, len(numbers), *flags)
            change = np.abs(self.columns("prob_") - wanted).max()
            print_row(model.name, f"each {COPIES} times, shuffled", f"{rate:,.0f}", f"{peak:,.0f}", f"{change:.0e}")


def flags_of(precision: str) -> list[str]:
    return [f"--{precision}"] if precision else []


def precisions(model: Path) -> list[str]:
    """The default, and for a model with a transformer those that are faster on this CPU, the fastest last."""
    # This also converts the model, which is no part of scoring.
    facts = "import sys, polarkit; print(bool(polarkit.load(sys.argv[1], precision='int8').loader.networks))"
    if "True" not in timed("-c", facts, model).printed:
        return [""]
    has_bf16 = "True" in timed("-c", "from polarkit.models.fast import cpu; print(cpu.has_bf16())").printed
    return ["", *["bf16"] * has_bf16, "int8"]


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    from polarkit.data.sources import read_posts
    from polarkit.settings.config import ReadOptions

    texts = list(dict.fromkeys(read_posts(args.data, None, ReadOptions()).texts))
    posts = [texts[row] for row in np.random.default_rng(0).permutation(len(texts))]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_ASSETS_CACHE"] = str(Path(scratch, "assets"))
        bench = Bench(posts, args.rows, Path(scratch))
        if "peers" in args.parts:
            bench.beside_peers(args.models, args.peers)
        if "interfaces" in args.parts:
            bench.interfaces(args.models)
            bench.new_commands(args.models)
        if "large" in args.parts:
            bench.large(args.models)


if __name__ == "__main__":
    main()
