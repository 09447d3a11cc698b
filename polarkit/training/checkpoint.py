"""All that changes during training: the best epoch so far, and the checkpoint from which a run continues."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from polarkit.errors import UserError
from polarkit.storage.files import atomic_file

# Scores this near to each other are within the noise of a small validation split.
CLOSE_SCORE = 0.02


@dataclass
class History:
    """One model's training log and validation scores, as they go into history.json."""

    # Each has "step", "rows", "seconds" and "loss".
    log: list[dict[str, float]] = field(default_factory=list)
    # Each has the validation "score" and "log_loss".
    epochs: list[dict[str, float]] = field(default_factory=list)

    @property
    def best_epoch(self) -> int:
        """Counted from 1, or 0 without validation: the last with a new best score, or a close one and best loss.

        On few rows, the score alone often dips while a model learns, and would then keep one that is half trained.
        """
        best, score, loss = 0, -math.inf, math.inf
        for number, epoch in enumerate(self.epochs, 1):
            if epoch["score"] > score or (epoch["log_loss"] < loss and epoch["score"] >= score - CLOSE_SCORE):
                best = number
            score, loss = max(score, epoch["score"]), min(loss, epoch["log_loss"])
        return best

    @property
    def epochs_since_best(self) -> int:
        return len(self.epochs) - self.best_epoch

    @property
    def stale_epochs(self) -> int:
        """Since the score or the loss last improved."""
        losses = [epoch["log_loss"] for epoch in self.epochs]
        return min(self.epochs_since_best, len(losses) - 1 - losses.index(min(losses))) if losses else 0


class Checkpoint:
    """The weights, the optimizer and the history. Making one loads them from `path`, if that exists.

    Random generators are not part of it, because every step seeds its own.
    """

    def __init__(self, model: Any, optimizer: Any, path: Path) -> None:
        self.weights = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizer = optimizer
        self.path = path
        # The number of steps that the file holds.
        self.step = 0
        self.history = History()
        self.best: dict[str, torch.Tensor] = {}
        if path.exists():
            self._load()

    def keep_if_best(self) -> None:
        if not self.history.epochs_since_best:
            for name, weight in self.weights.items():
                if name not in self.best:
                    self.best[name] = torch.empty_like(weight, device="cpu")
                self.best[name].copy_(weight)

    def go_back_to_best(self) -> None:
        if self.history.epochs_since_best:
            for name, weight in self.weights.items():
                weight.copy_(self.best[name])

    def is_finite(self) -> bool:
        return math.isfinite(torch.nn.utils.get_total_norm(list(self.weights.values())).item())

    def save(self, step: int) -> None:
        tensors = {f"weights/{name}": weight for name, weight in self.weights.items()}
        tensors |= {f"best/{name}": weight for name, weight in self.best.items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in moments.items()}
        scaler = self.optimizer.scaler.state_dict() if self.optimizer.scaler else {}
        notes = {"history": json.dumps({"step": step, **asdict(self.history)}), "scaler": json.dumps(scaler)}
        try:
            with atomic_file(self.path) as draft:
                save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, draft, notes)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Could not write {self.path}: {error}. Free some disk space and run the same command again. "
                "It continues from the last whole checkpoint."
            ) from None

    def _load(self) -> None:
        moments: dict[int, dict[str, torch.Tensor]] = {}
        try:
            with safe_open(self.path, "pt") as saved:
                notes = saved.metadata()
                for key in saved.keys():  # noqa: SIM118
                    part, _, name = key.partition("/")
                    # A tensor from the file maps it, and the next checkpoint replaces the file.
                    tensor = saved.get_tensor(key).clone()
                    if part == "weights":
                        self.weights[name].copy_(tensor)
                    elif part == "best":
                        self.best[name] = tensor
                    else:
                        moments.setdefault(int(part), {})[name] = tensor
        except SafetensorError as error:
            raise UserError(f"{self.path} is damaged ({error}). Delete it to train that model anew.") from None
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        history = json.loads(notes["history"])
        self.step, self.history = history.pop("step"), History(**history)
        if self.optimizer.scaler and (scaler := json.loads(notes["scaler"])):
            self.optimizer.scaler.load_state_dict(scaler)
