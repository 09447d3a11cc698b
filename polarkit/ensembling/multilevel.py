"""Logistic regression whose first few weights may differ by language, shrunk towards the shared ones.

A fit is a dictionary, {"weights": [...], "by_language": {lang: [additions]}}, which is saved just as it is applied.
Cross-validation makes about a thousand fits, which is why this is Newton's method and not a general solver.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polarkit.ensembling.fit_data import Languages

MultilevelFit = dict[str, Any]
CLIP = 1e-6
MAX_STEPS = 50
# Newton's method squares its error, so a step that promises less than this in summed log loss is the last.
LAST_GAIN = 0.02


def logit(prob: np.ndarray) -> np.ndarray:
    # In float32, 1 - CLIP is 5% of CLIP away from where it should be.
    prob = np.clip(prob.astype(np.float64), CLIP, 1 - CLIP)
    return np.log(prob / (1 - prob))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-logits, 700)))


def apply_multilevel(model: MultilevelFit, features: np.ndarray, languages: Languages) -> np.ndarray:
    """Probabilities for features shaped (features, rows)."""
    logits = np.array(model["weights"]) @ features
    if model["by_language"]:
        width = len(next(iter(model["by_language"].values())))
        logits += np.einsum("rf,fr->r", languages.spread(model["by_language"], [0.0] * width), features[:width])
    return sigmoid(logits)


def fit_multilevel(
    features: np.ndarray,
    targets: np.ndarray,
    languages: Languages,
    prior: Sequence[float],
    penalty: Sequence[float],
    language_penalty: Sequence[float],
) -> MultilevelFit:
    """Minimise the summed log loss + sum(penalty * (weights - prior)**2) + sum(language_penalty * additions**2)."""
    names, blocks = zip(*languages.blocks(), strict=True)
    named = dict(languages.named_blocks())
    free = np.array([name in named for name in names])[:, None]
    centre, shared_penalty, own_penalty = np.array(prior), np.array(penalty), np.array(language_penalty)
    width = len(own_penalty)

    def evaluate(shared: np.ndarray, own: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.tile(shared, (len(blocks), 1))
        weights[:, :width] += own
        logits = np.concatenate([row @ features[:, block] for row, block in zip(weights, blocks, strict=True)])
        logits = np.clip(logits, -700, 700)
        inverse = 1 + np.exp(-logits)
        loss = np.log(inverse).sum() + logits.sum() - targets @ logits
        return loss + shared_penalty @ (shared - centre) ** 2 + (own_penalty * own**2).sum(), 1 / inverse

    shared, own = centre.astype(float), np.zeros((len(blocks), width))
    loss, prob = evaluate(shared, own)
    weighted = np.empty((len(features) + 1, len(targets)))
    for _ in range(MAX_STEPS):
        np.multiply(features, prob * (1 - prob), out=weighted[:-1])
        np.subtract(prob, targets, out=weighted[-1])
        # For each language, its Hessian with its gradient as one more column.
        sums = np.array([features[:, block] @ weighted[:, block].T for block in blocks])
        # Languages meet only in the shared weights, so each is eliminated alone and the cost is linear in them.
        coupling = sums[:, :width] * free[:, None]
        coupling[:, :, -1] += 2 * own_penalty * own
        solved = np.linalg.solve(sums[:, :width, :width] + np.diag(2 * own_penalty), coupling)
        total = sums.sum(axis=0) + np.c_[np.diag(2 * shared_penalty), 2 * shared_penalty * (shared - centre)]
        reduced = total - np.einsum("lwa,lwb->ab", coupling[:, :, :-1], solved)
        step = np.linalg.solve(reduced[:, :-1], reduced[:, -1])
        own_step = solved[:, :, -1] - solved[:, :, :-1] @ step
        if (total[:, -1] @ step + (coupling[:, :, -1] * own_step).sum()) / 2 < LAST_GAIN:
            shared, own = shared - step, own - own_step
            break
        # From an overconfident start a full step overshoots.
        for size in 0.5 ** np.arange(40):
            new_loss, prob = evaluate(shared - size * step, own - size * own_step)
            if new_loss < loss:
                break
        shared, own, loss = shared - size * step, own - size * own_step, new_loss
    by_language = {name: row for name, row in zip(names, own.tolist(), strict=True) if name in named}
    return {"weights": shared.tolist(), "by_language": by_language}
