"""The progress of a scoring job, and what to do instead where it will be long."""

import functools
import logging
import math
import shlex
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from polarkit.distributed import is_main
from polarkit.models.neural.families import layer_weights
from polarkit.registry import MODEL_KINDS
from polarkit.settings.config import MINILM

if TYPE_CHECKING:
    from polarkit.predictor import Predictor

log = logging.getLogger(__name__)

# In seconds: when the bar appears, when the rate is steady enough to go by, and what counts as a long job.
QUIET, STEADY, LONG = 2, 20, 600
STUDENT_LAYERS, STUDENT_TEXTS = 4, 20_000
# A model with no more weights in its layers than two such students gains too little from one.
WORTH_A_STUDENT = 2 * STUDENT_LAYERS * 12 * 384**2


class Progress:
    """A bar on a terminal, and one note anywhere if the job is long. Use it in a `with` block."""

    def __init__(self, count_rows: Callable[[], int | None], advise: Callable[[int | None], str] | None = None) -> None:
        """Rows are counted only once the job has lasted a while. `advise` is given those that are left."""
        self.total = functools.cache(count_rows)
        self.advise = advise
        self.start = monotonic()
        self.bar: Any = None
        self.has_warned = False

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def show(self, done: float) -> None:
        seconds = monotonic() - self.start
        if seconds < QUIET or not done or not is_main():
            return
        if self.bar is None:
            from tqdm import tqdm

            # Copies make the rate jump, so the time left goes by the mean rate.
            self.bar = tqdm(desc="scoring", initial=int(done), unit=" rows", smoothing=0, disable=None)
        if not self.bar.disable:
            # The total may be an estimate.
            self.bar.total = (total := self.total()) and max(total, int(done))
            self.bar.update(int(done) - self.bar.n)
        if seconds > STEADY and not self.has_warned:
            self._warn_if_long(done, seconds)

    def _warn_if_long(self, done: float, seconds: float) -> None:
        rate, total = done / seconds, self.total()
        left = max(0, round(total - done)) if total else None
        if (seconds if left is None else left / rate) < LONG:
            return
        rest = "a million rows take" if left is None else f"the remaining {left:,} will take"
        note = f"at {rate:,.{0 if rate >= 10 else 1}f} rows a second, {rest} about {duration((left or 1e6) / rate)}."
        self.has_warned = True
        self.bar.clear()
        log.warning("note: %s%s", note, self.advise(left) if self.advise else "")


def duration(seconds: float) -> str:
    if seconds <= 90:
        return f"{math.ceil(seconds / 5) * 5} seconds"
    return f"{math.ceil(seconds / 60)} minutes" if seconds <= 5400 else f"{seconds / 3600:.1f} hours"


def faster_ways(predictor: "Predictor", texts: str, rows_left: int | None) -> str:
    """`texts` names the input, for the command."""
    loader, task, advice = predictor.loader, predictor.task, ""
    if any(MODEL_KINDS[run.kind].is_pretrained for run in predictor.runs.values()) and loader.precision != "int8":
        advice += " On a CPU, --int8 is faster."
    weights = sum(layer_weights(network.backend.batcher.config) for network in loader.networks)
    if weights > WORTH_A_STUDENT and (rows_left is None or rows_left > 2 * STUDENT_TEXTS):
        labels = ("--task", task.name) if task.shared_task else ("--labels", ",".join(task.rules.label_columns(task)))
        words = ["python", "train.py", "--data", "DATA", *labels, "--model", MINILM, "--layers", str(STUDENT_LAYERS)]
        words += ["--teacher", predictor.ref, "--unlabelled", texts, "--max_unlabelled_samples", str(STUDENT_TEXTS)]
        words += ["--output_dir", "runs/student"]
        advice += (
            " A small student of this model is several times faster. To train one, with this model's labelled data "
            f"as DATA, and any flags that the two files are read with:\n  {shlex.join(words)}"
        )
    return advice
