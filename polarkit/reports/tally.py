"""Scores of a stream of predictions, kept as counts so that memory does not grow with the input."""

from collections import defaultdict
from typing import Any

import numpy as np

from polarkit.data.posts import Posts
from polarkit.metrics import Counts, Scores, count_by_language, language_rows, score_parts
from polarkit.tasks import Task


class Tally:
    def __init__(self, task: Task) -> None:
        self.task = task
        # By language: (ungated or gated, kind of count, label).
        self.counts: dict[str, Any] = defaultdict(int)

    def add(self, posts: Posts, decisions: np.ndarray) -> None:
        if not np.isnan(posts.gold).all():
            languages = language_rows(posts.langs)
            both = (decisions, self.task.gate(decisions))
            counts = np.array([count_by_language(posts.gold, own, languages.values()) for own in both])
            for number, lang in enumerate(languages):
                self.counts[lang] += counts[:, :, number]

    def scores(self) -> Scores:
        if not self.counts:
            return {}
        langs = sorted(self.counts)
        counts = np.stack([self.counts[lang] for lang in langs], axis=2)
        scores, gated = (score_parts(self.task, langs, Counts(*own)) for own in counts)
        for name in scores if self.task.parent else ():
            scores[name]["gated_score"] = gated[name]["score"]
        return scores
