"""The official scores as an `evaluate` metric, which needs no network."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np

from polarkit.data.languages import normalise
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.data.probabilities import Probabilities
from polarkit.evaluation.metrics import score_split, summary
from polarkit.tasks import TASKS, Task

INPUTS = """
predictions: for each row, a probability or a 0/1 for each of the task's labels, in their order.
references: the gold labels in the same shape, with NaN where unknown.
    Either may be one number a row: a binary task's 0/1 or probability, or an exclusive task's class index.
languages: optional, given once to `compute`, a code for each row. Without it, all rows count as one language.
votes: optional, given once to `compute`, the annotators' mean votes. They add DETESTS-Dis's soft metric.
"""


class OfficialScore(evaluate.Metric):
    """The official score of one task."""

    def __init__(self, config_name: str | Task, **options: Any) -> None:
        """The first argument is a task or its name. `evaluate.load` passes it under this name."""
        if not isinstance(config_name, Task) and config_name not in TASKS:
            raise ValueError(f"Name one of the tasks {', '.join(TASKS)}, not {config_name!r}.")
        self.task = config_name if isinstance(config_name, Task) else TASKS[config_name]
        # Otherwise every instance on a machine would contend for one cache file.
        options["keep_in_memory"] = options.get("num_process", 1) == 1
        super().__init__(config_name=self.task.name, **options)

    def _info(self) -> evaluate.MetricInfo:
        shapes = (datasets.Sequence(datasets.Value("float64")), datasets.Value("float64"))
        return evaluate.MetricInfo(
            description="The official scores of POLAR (SemEval-2026 Task 9) and DETESTS-Dis (IberLEF 2024).",
            citation="",
            inputs_description=INPUTS,
            features=[datasets.Features(predictions=pred, references=gold) for pred in shapes for gold in shapes],
        )

    def _compute(
        self, predictions: Any, references: Any, languages: Sequence[str] | None = None, votes: Any = None
    ) -> dict[str, Any]:
        prob, gold = self._matrix("predictions", predictions), self._matrix("references", references)
        soft = None if votes is None else self._matrix("votes", votes)
        langs = np.array(
            [UNKNOWN_LANGUAGE] * len(gold) if languages is None else [*map(normalise, languages)], dtype=object
        )
        if len(langs) != len(gold) or (soft is not None and len(soft) != len(gold)):
            raise ValueError(f"languages and votes need an entry for each of the {len(gold)} rows.")
        if np.isnan(prob[~np.isnan(gold)]).any():
            raise ValueError("predictions hold NaN where the references are known.")
        scores = score_split(self.task, Probabilities(self.task.labels, np.arange(len(gold)), langs, prob, gold, soft))
        if not scores:
            raise ValueError("No reference is known, so there is no score.")
        return summary(self.task, scores)

    def _matrix(self, name: str, values: Any) -> np.ndarray:
        labels = self.task.labels
        matrix = np.array(list(values), dtype=np.float64).reshape(len(values), -1)
        if self.task.label_type == "exclusive" and matrix.shape[1] == 1 and np.isin(matrix, range(len(labels))).all():
            matrix = (matrix == np.arange(len(labels))).astype(np.float64)
        if matrix.shape[1] != len(labels) or ((matrix < 0) | (matrix > 1)).any():
            raise ValueError(f"Each row of {name} needs a value from 0 to 1, not a logit, for: {', '.join(labels)}.")
        return matrix
