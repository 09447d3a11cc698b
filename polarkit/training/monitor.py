"""Watching over the loop: progress, trackers, divergence and collapse, and when a checkpoint is due."""

import math
import signal
import sys
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from polarkit.data.probabilities import Probabilities
from polarkit.distributed import is_main, orphaned
from polarkit.errors import UserError
from polarkit.evaluation.intervals import estimate_split
from polarkit.evaluation.metrics import headline
from polarkit.reports.terminal import overall_figure
from polarkit.training.checkpoint import Checkpoint
from polarkit.training.trainer import NetworkTrainer

CHECKPOINT_SECONDS = 600
# On a CPU the scoring after the last step takes minutes, so this much unsaved training is saved before it.
LAST_CHECKPOINT_SECONDS = 120
LONG_RUN_SECONDS = 1200
SMALL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DIVERGED = (
    "Training diverged by step {step}: {what} not finite, and nothing from those steps was saved. "
    "Lower --learning_rate (it was {rate:g}) or pass --fp32, and add --overwrite_output_dir to start anew."
)


class Due(NamedTuple):
    """What the loop should do after a step."""

    checkpoint: bool = False
    # The number of a signal that has asked the run to stop, or 0.
    signal: int = 0


class Monitor:
    """Logs the loop, and tells it what is due, from values that all processes share, so that none waits for ever."""

    def __init__(self, trainer: NetworkTrainer, checkpoint: Checkpoint) -> None:
        self.accelerator, self.batch_source, self.title = trainer.accelerator, trainer.batch_source, trainer.fold.name
        self.config, self.recipe, self.task = trainer.plan.config, trainer.recipe, trainer.plan.task
        self.history, self.width = checkpoint.history, trainer.backbone.width
        self.total = len(self.batch_source.schedule.steps)
        self.rows = np.cumsum([0, *map(len, self.batch_source.schedule.steps)])
        self.first_step = self.logged = checkpoint.step
        self.loss_sum = torch.zeros((), device=self.accelerator.device)
        # The mean loss since the last log entry, if it was read at this step.
        self.mean_loss: float | None = None
        self.warm_up = 0.0
        self.estimated = self.accelerator.device.type != "cpu"

    def __enter__(self) -> "Monitor":
        steps = self.accelerator.gather(torch.tensor([self.first_step], device=self.accelerator.device))
        if steps.min() != steps.max():
            raise UserError("Only some machines see the checkpoint. Put --output_dir on a disk that all of them share.")
        self.bar = tqdm(
            desc=self.title,
            total=int(self.rows[-1]),
            initial=int(self.rows[self.first_step]),
            unit=" rows",
            disable=not is_main(),
            smoothing=0.1,
            # Accelerate's launcher passes stderr through a pipe, even on a terminal.
            mininterval=0.2 if sys.stderr.isatty() or sys.stdout.isatty() else 15,
        )
        if self.first_step:
            self._say(f"Continuing from step {self.first_step} of {self.total}.")
        self.started = self.saved = perf_counter()
        self.earlier_seconds = self.history.log[-1]["seconds"] if self.history.log else 0.0
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def validated(self, step: int, split: Probabilities) -> None:
        task = self.task
        if not np.isfinite(split.prob).all():
            raise self.diverged(step, "its predictions are")
        gold, prob = task.mask_unreliable(split.gold, split.langs), split.prob.astype(float).clip(1e-7, 1 - 1e-7)
        log_loss = -np.nanmean(gold * np.log(prob) + (1 - gold) * np.log1p(-prob))
        scores = estimate_split(task, replace(split, gold=gold), gated=False)
        epoch = {"score": headline(scores), "log_loss": float(log_loss)}
        self.history.epochs.append(epoch)
        self.accelerator.log({f"validation/{name}": value for name, value in epoch.items()}, step)
        shown = " / ".join(map(overall_figure, scores.values()))
        self._say(f"Epoch {len(self.history.epochs)}: validation score {shown}, log loss {log_loss:.4f}")
        if len(split) > 1 and prob.std(axis=0).max() < 0.005:
            self._say(
                "Warning: the model gives every post nearly the same probabilities. If that lasts, it has collapsed: "
                "try a lower --learning_rate or another --seed."
            )

    def record(self, step: int, loss: torch.Tensor, signal_number: int) -> Due:
        """Reading the loss makes the host wait for a GPU, so there it happens only every few steps."""
        config, on_cpu = self.config, self.accelerator.device.type == "cpu"
        self.loss_sum += loss
        self.mean_loss = None
        logs = step % config.logging_steps == 0 or step in self.batch_source.schedule.epoch_ends
        saves = config.save_steps is not None and step % config.save_steps == 0 and step < self.total
        if not (logs or saves or on_cpu):
            return Due()
        if orphaned():
            signal_number = signal_number or signal.SIGTERM
        last = step == self.total or self.history.stale_epochs >= self.recipe.patience
        interval = LAST_CHECKPOINT_SECONDS if last and on_cpu else CHECKPOINT_SECONDS
        overdue = not config.save_steps and perf_counter() - self.saved > interval
        own = torch.cat([self.loss_sum[None], self.loss_sum.new_tensor([signal_number, overdue])])
        losses, signals, overdues = zip(*self.accelerator.gather(own[None]).tolist(), strict=True)
        self.mean_loss = sum(losses) / len(losses) / (step - self.logged)
        if not math.isfinite(self.mean_loss):
            raise self.diverged(step, "its loss is")
        self.seconds = perf_counter() - self.started
        if logs:
            entry = {"step": step, "rows": int(self.rows[step]), "seconds": self.earlier_seconds + self.seconds}
            self.history.log.append({**entry, "loss": self.mean_loss})
            self.accelerator.log({"train/loss": self.mean_loss}, step)
            self.loss_sum.zero_()
            self.logged = step
        return Due(saves or any(signals) or any(overdues), int(max(signals)))

    def show(self, step: int, done: Due) -> None:
        """For after any checkpoint is written, since a signal may have ended whatever reads the output."""
        if done.checkpoint:
            self.saved = perf_counter()
        if self.mean_loss is None:
            return
        self.bar.set_postfix(loss=f"{self.mean_loss:.4f}", refresh=False)
        self.bar.update(int(self.rows[step]) - self.bar.n)
        if not self.estimated:
            self._estimate(step, self.seconds)
        if done.signal:
            self._say(f"Stopped and saved at step {step} of {self.total}. Run the same command again to continue.")

    def diverged(self, step: int, what: str) -> UserError:
        return UserError(DIVERGED.format(step=step, what=what, rate=self.recipe.learning_rate))

    def _estimate(self, step: int, seconds: float) -> None:
        # The first step also allocates the optimizer, and can take twice as long as the others.
        self.warm_up = self.warm_up or seconds
        if seconds - self.warm_up < 5:
            return
        self.estimated = True
        sizes = self.batch_source.sizes
        left = (seconds - self.warm_up) * sizes[step:].sum() / sizes[self.first_step + 1 : step].sum()
        models = self.config.folds or 1 + self.config.refit
        if left * models > LONG_RUN_SECONDS or self.width >= 1024:
            time_left = f"{left / 3600:.1f} hours" if left > 5400 else f"{math.ceil(left / 60)} minutes"
            smaller = "--max_train_samples 5000" if self.config.model == SMALL_MODEL else f"--model {SMALL_MODEL}"
            each = f" for each of {models} models" if models > 1 else ""
            self._say(
                f"On this CPU, training will take about {time_left}{each}. "
                f"For a cheaper run, give the same command {smaller}, or --model tfidf."
            )

    def _say(self, message: str) -> None:
        if is_main():
            tqdm.write(message, file=sys.stderr)
