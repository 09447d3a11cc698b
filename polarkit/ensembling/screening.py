"""Which members take part, and for which labels. Only validation rows are looked at."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polarkit.data.posts import language_rows
from polarkit.data.probabilities import Probabilities, in_label_order
from polarkit.ensembling.members import Member
from polarkit.errors import UserError
from polarkit.tasks import Task

# A collapsed model may still tell languages apart, so both are measured within languages. A real one had a standard
# deviation of 0.013 and a correlation with gold of 0.02.
FLAT_DEVIATION = 0.03
CHANCE_CORRELATION = 0.1
MIN_COMPARISONS = 10


def screen(task: Task, members: Sequence[Member]) -> tuple[list[Member], list[str]]:
    """The members with something to give, cut down to the labels that they give, and notes on the rest."""
    for member in members:
        if "validation" not in member.splits:
            raise UserError(f"{member.ref} has no validation.parquet, which ensembles are fitted on. Train it again.")
    given = [_predicted_labels(task, member.splits["validation"]) for member in members]
    if missing := [label for label in task.labels if not any(label in labels for labels in given)]:
        raise UserError(
            f"No member has probabilities for {', '.join(missing)}, which the task {task.name} needs. "
            "Add a member that does, or choose another --task."
        )
    notes = [
        f"{member.name} has none of this task's labels, and is left out."
        for member, labels in zip(members, given, strict=True)
        if not labels
    ]
    for subtask in task.subtasks:
        own = [[label for label in labels if label in subtask.labels] for labels in given]
        flat = [number for number, labels in enumerate(own) if labels and _collapsed(task, members[number], labels)]
        sound = {label for number, labels in enumerate(own) if number not in flat for label in labels}
        for number in flat:
            name = members[number].name
            note = f"{name} has collapsed on {subtask.name}: it gives nearly every row the same probability"
            if sound.issuperset(own[number]):
                given[number] = [label for label in given[number] if label not in subtask.labels]
                notes.append(f"{note}, and is left out{' of it' if given[number] else ''}.")
            else:
                notes.append(f"{note}. No sound member can replace it, so DO NOT TRUST these predictions. Train again.")
    return [_only(member, tuple(labels)) for member, labels in zip(members, given, strict=True) if labels], notes


def _predicted_labels(task: Task, split: Probabilities) -> list[str]:
    silent = np.isnan(in_label_order(split.prob, split.labels, task.labels)).all(axis=0)
    return [label for label, nothing in zip(task.labels, silent, strict=True) if not nothing]


def _collapsed(task: Task, member: Member, labels: Sequence[str]) -> bool:
    split = member.splits["validation"]
    gold = task.mask_unreliable(in_label_order(split.gold, split.labels, task.labels), split.langs)
    columns = zip(in_label_order(split.prob, split.labels, labels).T, gold.T[task.columns(tuple(labels))], strict=True)
    return all(_flat(prob.astype(np.float64), truth, split.langs) for prob, truth in columns)


def _flat(prob: np.ndarray, gold: np.ndarray, langs: np.ndarray) -> bool:
    """Nearly constant, and no better than chance. A sound model of a rare label is only the first."""
    if (~np.isnan(prob)).sum() > MIN_COMPARISONS and np.nanstd(prob) < 1e-6:
        return True
    known = ~np.isnan(prob + gold)
    pairs, languages = np.c_[prob, gold][known], language_rows(langs[known])
    for rows in languages.values():
        pairs[rows] -= pairs[rows].mean(axis=0)
    comparisons = len(pairs) - len(languages)
    if comparisons < MIN_COMPARISONS:
        return False
    (spread, shared), (_, gold_spread) = pairs.T @ pairs / comparisons
    chance = max(CHANCE_CORRELATION, 2 / comparisons**0.5)
    return bool(gold_spread > 0 and spread < FLAT_DEVIATION**2 and shared <= chance * (spread * gold_spread) ** 0.5)


def _only(member: Member, labels: tuple[str, ...]) -> Member:
    def narrowed(split: Probabilities) -> Probabilities:
        prob, gold = (in_label_order(values, split.labels, labels) for values in (split.prob, split.gold))
        soft = None if split.soft is None else in_label_order(split.soft, split.labels, labels)
        return Probabilities(labels, split.ids, split.langs, prob, gold, soft)

    return replace(member, splits={name: narrowed(split) for name, split in member.splits.items()})
