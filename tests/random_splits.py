"""Seeded predictions for any task, with several languages and some unknown gold."""

import numpy as np

from polarkit.data.probabilities import Probabilities
from polarkit.tasks import TASKS, custom_task

EVERY_KIND = {
    **TASKS,
    "custom-binary": custom_task(("toxic",)),
    "custom-independent": custom_task(("toxic", "spam")),
    "custom-exclusive": custom_task(("left", "centre", "right", "none"), exclusive=True),
}


def random_split(task, rows=90, seed=0, langs=("eng", "ita", "spa")):
    rng = np.random.default_rng(seed)
    shape = (rows, len(task.labels))
    row_langs = rng.choice(np.array(langs, dtype=object), rows)
    if task.label_type == "exclusive":
        soft = rng.multinomial(3, rng.dirichlet(np.full(shape[1], 8)), rows) / 3
        prob = soft + rng.random(shape)
        prob /= prob.sum(axis=1, keepdims=True)
    else:
        soft = rng.binomial(3, rng.uniform(0.35, 0.7, shape[1]), shape) / 3
        prob = 0.4 * soft + 0.6 * rng.random(shape)
    gold = task.decide(soft).astype(np.float32)
    for part in task.subtasks:
        if part.name == "polarmanifest":
            gold[np.ix_(row_langs == "ita", task.columns(part.labels))] = np.nan
    ids = np.array([f"{row:03d}" for row in range(rows)], dtype=object)
    votes = soft.astype(np.float32) if task.shared_task == "detests" else None
    return Probabilities(task.labels, ids, row_langs, prob.astype(np.float32), gold, votes)
