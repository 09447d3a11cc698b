"""A made-up scored table whose truth is known, and a labeller who knows it."""

import numpy as np
import pandas as pd
from scipy.special import expit, logit


def study(posts, rate=0.2, seed=0, sharpness=2.5):
    """The table, and each post's true label. Its probabilities are calibrated."""
    random = np.random.default_rng(seed)
    prob = expit(random.normal(logit(rate) * (1 + 0.35 * sharpness**2) ** 0.5, sharpness, posts))
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 180, posts), unit="D")
    table = {
        "id": [f"post_{row}" for row in range(posts)],
        "prob_toxic": prob,
        "toxic": (prob >= 0.5).astype(int),
        "text": [f"secret words {row}" for row in range(posts)],
        "source": random.choice(["large", "middling", "small"], posts, p=[0.8, 0.18, 0.02]),
        "date": days.strftime("%Y-%m-%d"),
    }
    return pd.DataFrame(table), (random.random(posts) < prob).astype(int)


def answered(sheet, gold):
    return sheet.assign(toxic=gold[sheet.text.str.split().str[-1].astype(int)])
