"""Watching over the loop: progress, trackers, sickness, and when to write a checkpoint."""

import argparse
import math
import signal
import sys
from time import perf_counter
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from polarkit.errors import UserError
from polarkit.intervals import estimate_split
from polarkit.metrics import headline
from polarkit.probabilities import Probabilities
from polarkit.processes import is_main, on_main, orphaned
from polarkit.reports.terminal import overall_figure
from polarkit.tasks import Task
from polarkit.training.state import TrainingState
from polarkit.training.steps import Feed

CHECKPOINT_SECONDS = 600
# On a CPU the scoring after the last step takes minutes, so this much unsaved training is saved before it.
LAST_CHECKPOINT_SECONDS = 120
LONG_RUN_SECONDS = 1200
SMALL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DIVERGED = (
    "Training diverged by step {step}: {what} not finite, and nothing from those steps was saved. "
    "Lower --learning_rate (it was {rate:g}) or pass --fp32, and add --overwrite_output_dir to start anew."
)


class Monitor:
    """Every decision here is made from values that all processes share, so none of them waits for ever."""

    def __init__(
        self, accelerator: Any, state: TrainingState, feed: Feed, args: argparse.Namespace, title: str
    ) -> None:
        self.accelerator, self.state, self.feed, self.args, self.title = accelerator, state, feed, args, title
        self.history = state.history
        self.total = len(feed.plan.steps)
        self.rows = np.cumsum([0, *map(len, feed.plan.steps)])
        self.first_step = self.logged = self.history.step
        self.loss = torch.zeros((), device=accelerator.device)
        self.signal = 0
        self.warm_up = 0.0
        self.estimated = accelerator.device.type != "cpu"

    def __enter__(self) -> "Monitor":
        steps = self.accelerator.gather(torch.tensor([self.history.step], device=self.accelerator.device))
        if steps.min() != steps.max():
            raise UserError("Only some machines see the checkpoint. Put --output_dir on a disk that all of them share.")
        self.handlers = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        self.bar = tqdm(
            desc=self.title,
            total=int(self.rows[-1]),
            initial=int(self.rows[self.history.step]),
            unit=" rows",
            disable=not is_main(),
            smoothing=0.1,
            # Accelerate's launcher passes stderr through a pipe, even on a terminal.
            mininterval=0.2 if sys.stderr.isatty() or sys.stdout.isatty() else 15,
        )
        if self.history.step:
            self._say(f"Continuing from step {self.history.step} of {self.total}.")
        self.started = self.saved = perf_counter()
        self.earlier_seconds = self.history.log[-1]["seconds"] if self.history.log else 0.0
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def stepped(self, loss: torch.Tensor) -> None:
        self.history.step += 1
        self.loss += loss

    def validated(self, task: Task, split: Probabilities) -> None:
        if not np.isfinite(split.prob).all():
            raise self._diverged("its predictions are")
        gold, prob = task.trusted(split.gold, split.langs), split.prob.astype(float).clip(1e-7, 1 - 1e-7)
        log_loss = -np.nanmean(gold * np.log(prob) + (1 - gold) * np.log1p(-prob))
        scores = estimate_split(task, split, gated=False)
        epoch = {"score": headline(scores), "log_loss": float(log_loss)}
        self.history.epochs.append(epoch)
        self.accelerator.log({f"validation/{name}": value for name, value in epoch.items()}, self.history.step)
        shown = " / ".join(map(overall_figure, scores.values()))
        self._say(f"Epoch {len(self.history.epochs)}: validation score {shown}, log loss {log_loss:.4f}")
        if len(split) > 1 and prob.std(axis=0).max() < 0.005:
            self._say(
                "Warning: the model gives every post nearly the same probabilities. If that lasts, it has collapsed: "
                "try a lower --learning_rate or another --seed."
            )

    def check(self) -> None:
        """Reading the loss makes the host wait for a GPU, so there it happens only every few steps."""
        step, args = self.history.step, self.args
        logs = step % args.logging_steps == 0 or step in self.feed.plan.epoch_ends
        saves = bool(args.save_steps) and step % args.save_steps == 0 and step < self.total
        if not (logs or saves or self.accelerator.device.type == "cpu"):
            return
        if orphaned():
            self.signal = self.signal or signal.SIGTERM
        last = step == self.total or self.history.stale_epochs >= args.patience
        interval = LAST_CHECKPOINT_SECONDS if last and self.accelerator.device.type == "cpu" else CHECKPOINT_SECONDS
        overdue = not args.save_steps and perf_counter() - self.saved > interval
        own = torch.cat([self.loss[None], self.loss.new_tensor([self.signal, overdue])])
        losses, signals, overdues = zip(*self.accelerator.gather(own[None]).tolist(), strict=True)
        loss = sum(losses) / len(losses) / (step - self.logged)
        if not math.isfinite(loss):
            raise self._diverged("its loss is")
        seconds = perf_counter() - self.started
        if logs:
            entry = {"step": step, "rows": int(self.rows[step]), "seconds": self.earlier_seconds + seconds}
            self.history.log.append({**entry, "loss": loss})
            self.accelerator.log({"train/loss": loss}, step)
            self.loss.zero_()
            self.logged = step
        if saves or any(signals) or any(overdues):
            if not self.state.is_finite():
                raise self._diverged("its weights are")
            on_main(self.state.save)
            self.saved = perf_counter()
        # Only now is anything shown, since the signal may have ended whatever reads the output.
        self.bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
        self.bar.update(int(self.rows[step]) - self.bar.n)
        if not self.estimated:
            self._estimate(seconds)
        if any(signals):
            self._say(f"Stopped and saved at step {step} of {self.total}. Run the same command again to continue.")
            raise SystemExit(128 + int(max(signals)))

    def _estimate(self, seconds: float) -> None:
        # The first step also allocates the optimizer, and can take twice as long as the others.
        self.warm_up = self.warm_up or seconds
        if seconds - self.warm_up < 5:
            return
        self.estimated = True
        sizes, step = self.feed.sizes, self.history.step
        left = (seconds - self.warm_up) * sizes[step:].sum() / sizes[self.first_step + 1 : step].sum()
        models = self.args.folds or 1 + self.args.refit
        if left * models > LONG_RUN_SECONDS or self.feed.batcher.config.hidden_size >= 1024:
            time_left = f"{left / 3600:.1f} hours" if left > 5400 else f"{math.ceil(left / 60)} minutes"
            smaller = "--max_train_samples 5000" if self.args.model == SMALL_MODEL else f"--model {SMALL_MODEL}"
            self._say(
                f"On this CPU, training will take about {time_left}{f' for each of {models} models' * (models > 1)}. "
                f"For a cheaper run, give the same command {smaller}, or --model tfidf."
            )

    def _note(self, number: int, _: object) -> None:
        # A second Ctrl-C stops at once.
        if self.signal == number == signal.SIGINT and self.accelerator.num_processes == 1:
            raise KeyboardInterrupt
        self.signal = number

    def _diverged(self, what: str) -> UserError:
        return UserError(DIVERGED.format(step=self.history.step, what=what, rate=self.args.learning_rate))

    def _say(self, message: str) -> None:
        if is_main():
            tqdm.write(message, file=sys.stderr)
