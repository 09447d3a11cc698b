"""A network with one hidden layer over a probe's states. `neural/hidden_layer_fit.py` trains it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polarkit.data.languages import respelled
from polarkit.data.posts import UNKNOWN_LANGUAGE, language_rows
from polarkit.storage.arrays import Arrays, load_arrays, save_arrays

USUAL_SHARE = 0.5
# In standard errors. It takes two, since the network gains more than the regression from rows that a trial lacks.
CLEAR_HARM = 2.0


@dataclass(frozen=True)
class HiddenLayer:
    """All languages share its units, and each reads them in its own way."""

    # Shaped (states, units).
    weights: np.ndarray
    # The units' "bias", their "output" weights and the labels' "intercept". UNKNOWN_LANGUAGE serves all others.
    by_language: dict[str, Arrays]
    # For each label, how much of the head's logit is this network's.
    share: np.ndarray

    def of_language(self, lang: str) -> Arrays:
        return self.by_language.get(lang, self.by_language[UNKNOWN_LANGUAGE])

    def averaged_with(self, others: np.ndarray, states: np.ndarray, langs: np.ndarray) -> np.ndarray:
        """`others` are the regression's logits for the same rows."""
        units = states @ self.weights
        logits = np.empty_like(others)
        for lang, rows in language_rows(langs).items():
            own = self.of_language(lang)
            logits[rows] = np.maximum(units[rows] + own["bias"], 0) @ own["output"] + own["intercept"]
        return self.share * logits + (1 - self.share) * others

    def for_raw_states(self, centre: np.ndarray, scale: np.ndarray) -> "HiddenLayer":
        """From one that reads (states - centre) * scale."""
        weights = self.weights * scale[:, None]
        moved = {lang: {**own, "bias": own["bias"] - centre @ weights} for lang, own in self.by_language.items()}
        return HiddenLayer(weights, moved, self.share)

    def save(self, path: Path) -> None:
        shared = {**self.by_language[UNKNOWN_LANGUAGE], "weights": self.weights, "share": self.share}
        save_arrays(path, {**self.by_language, UNKNOWN_LANGUAGE: shared})

    @classmethod
    def load(cls, path: Path) -> "HiddenLayer":
        by_language = respelled(load_arrays(path))
        shared = by_language[UNKNOWN_LANGUAGE]
        return cls(shared.pop("weights"), by_language, shared.pop("share"))


def is_harmed(alone: np.ndarray, averaged: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each label, whether averaging clearly worsens the regression's squared error on held-out rows."""
    harm = np.nan_to_num((averaged - targets) ** 2 - (alone - targets) ** 2)
    return harm.sum(axis=0) > CLEAR_HARM * np.sqrt((harm**2).sum(axis=0))
