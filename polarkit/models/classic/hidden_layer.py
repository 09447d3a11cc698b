"""A network with one hidden layer over a probe's states. `neural/hidden_layer_fit.py` trains it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polarkit.data.posts import UNKNOWN_LANGUAGE, language_rows
from polarkit.storage.arrays import Arrays, load_arrays, save_arrays


@dataclass(frozen=True)
class HiddenLayer:
    """All languages share its units, and each reads them in its own way."""

    # Shaped (states, units).
    weights: np.ndarray
    # The units' "bias", their "output" weights and the labels' "intercept". UNKNOWN_LANGUAGE serves all others.
    by_language: dict[str, Arrays]

    def of_language(self, lang: str) -> Arrays:
        return self.by_language.get(lang, self.by_language[UNKNOWN_LANGUAGE])

    def logits(self, states: np.ndarray, langs: np.ndarray) -> np.ndarray:
        units = states @ self.weights
        logits = np.empty((len(langs), len(self.of_language(UNKNOWN_LANGUAGE)["intercept"])), np.float32)
        for lang, rows in language_rows(langs).items():
            own = self.of_language(lang)
            logits[rows] = np.maximum(units[rows] + own["bias"], 0) @ own["output"] + own["intercept"]
        return logits

    def for_raw_states(self, centre: np.ndarray, scale: np.ndarray) -> "HiddenLayer":
        """From one that reads (states - centre) * scale."""
        weights = self.weights * scale[:, None]
        moved = {lang: {**own, "bias": own["bias"] - centre @ weights} for lang, own in self.by_language.items()}
        return HiddenLayer(weights, moved)

    def save(self, path: Path) -> None:
        shared = {**self.by_language[UNKNOWN_LANGUAGE], "weights": self.weights}
        save_arrays(path, {**self.by_language, UNKNOWN_LANGUAGE: shared})

    @classmethod
    def load(cls, path: Path) -> "HiddenLayer":
        by_language = load_arrays(path)
        return cls(by_language[UNKNOWN_LANGUAGE].pop("weights"), by_language)
