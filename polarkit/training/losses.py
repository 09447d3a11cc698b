"""Every loss as two weights for each row and label: one for its positive log-likelihood, and one for its negative."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import cross_entropy, logsigmoid

from polarkit.models.neural.scoring import label_logits
from polarkit.tasks import Task
from polarkit.training.mlm import IGNORED


def positive_weights(loss: str | None, targets: np.ndarray, langs: np.ndarray) -> np.ndarray:
    """`weighted` is YEZE's, over all languages. `balanced` is milder, and set for each language."""
    weights = np.ones(targets.shape)
    if loss == "weighted":
        weights[:] = np.nansum(1 - targets, axis=0) / np.maximum(np.nansum(targets, axis=0), 1)
    elif loss == "balanced":
        for lang in set(langs):
            own = targets[langs == lang]
            ratio = (np.nansum(1 - own, axis=0) + 1) / (np.nansum(own, axis=0) + 1)
            weights[langs == lang] = np.sqrt(np.maximum(ratio, 1))
    return weights


def row_loss_weights(task: Task, targets: np.ndarray, positive: np.ndarray, parent_weight: float) -> np.ndarray:
    """Shaped (rows, 2, labels), 0 where a label is unknown, and scaled to give a mean over the known labels."""
    weights = ~np.isnan(targets) * np.where(np.array(task.labels) == task.parent, parent_weight, 1.0)
    targets = np.nan_to_num(targets)
    if task.label_type == "exclusive":
        return np.stack([weights * positive * targets, np.zeros(targets.shape)], axis=1) / weights[:, 0].sum()
    return np.stack([weights * positive * targets, weights * (1 - targets)], axis=1) / weights.sum()


@dataclass(frozen=True)
class Loss:
    """Cross-entropy under the batch's `loss_weights`, plus the masked-language loss where there is one."""

    task: Task
    focal_gamma: float = 0.0
    # The weight of one masked token.
    mlm_token_weight: float = 0.0

    def __call__(self, outputs: dict[str, torch.Tensor], batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self._labels(label_logits(self.task, outputs["logits"].float()), batch["loss_weights"])
        if "mlm_logits" in outputs:
            words = cross_entropy(
                outputs["mlm_logits"].float(), batch["mlm_labels"], ignore_index=IGNORED, reduction="sum"
            )
            loss = loss + self.mlm_token_weight * words
        return loss

    def _labels(self, logits: torch.Tensor, loss_weights: torch.Tensor) -> torch.Tensor:
        log_prob = logits.log_softmax(-1) if self.task.label_type == "exclusive" else logsigmoid(logits)
        logs = torch.stack([log_prob, logsigmoid(-logits)], dim=1)
        if self.focal_gamma:
            # The floor keeps the gradient finite for a gamma below 1.
            loss_weights = loss_weights * (-logs.expm1()).clamp(min=1e-12) ** self.focal_gamma
        return -(loss_weights * logs).sum()
