"""Scoring every method on rows that it was not fitted on, and choosing one for each subtask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from polarkit.data.posts import given_labels
from polarkit.data.probabilities import Probabilities
from polarkit.ensembling.alignment import JoinedSplit
from polarkit.ensembling.fit_data import FitData, Languages
from polarkit.ensembling.fitted import Candidate, FittedEnsemble, calibrate_members, fit_candidates, join_subtasks
from polarkit.ensembling.method import EnsembleMethod, FitOptions
from polarkit.ensembling.methods.member import OneMember
from polarkit.ensembling.thresholds import OperatingPoint
from polarkit.evaluation.metrics import bootstrap_scores, score_split
from polarkit.registry import ENSEMBLE_METHODS
from polarkit.tasks import Task

FOLDS = 5
ROUNDS = 200
# On fewer labelled rows, the standard error is itself too uncertain to justify a move.
MIN_ROWS_TO_CHOOSE = 200

Splits = dict[str, Probabilities]


@dataclass(frozen=True)
class EnsembleResult:
    """A fitted ensemble, with what it and its rivals gave on the members' rows."""

    fitted: FittedEnsemble
    # Cross-fitted on the splits that were fitted on.
    splits: Splits
    # Members and methods, for comparison.
    candidates: dict[str, Splits]
    notes: list[str]


def fit_ensemble(
    options: FitOptions, asked: Candidate | None, names: Sequence[str], aligned: dict[str, JoinedSplit]
) -> EnsembleResult:
    """Where no method is `asked` for, each subtask gets the best one. `names` are the members'."""
    task = options.task
    fitting: dict[str, JoinedSplit] = {name: aligned[name] for name in ("train", "validation") if name in aligned}
    rows, order = fitting_rows(task, list(fitting.values()))
    methods = _candidates(asked, names, rows)
    fits = dict(zip(methods, fit_candidates(options, list(methods.values()), rows), strict=True))
    prob, pred = cross_fit(options, list(methods.values()), rows)

    chosen = dict.fromkeys(task.subtasks, next(iter(methods)))
    notes: list[str] = []
    if asked is None and len(names) > 1:
        # Under a minimum precision or recall, the method that missed it furthest would have the best F1.
        unconstrained = replace(options, operating_point=OperatingPoint())
        judged = cross_fit(unconstrained, list(methods.values()), rows) if options.operating_point else (prob, pred)
        chosen, notes = _choose(task, methods, rows, *judged)

    outputs, place, start = {}, np.argsort(order), 0
    for name, table in fitting.items():
        own = place[start : start + len(table.split)]
        outputs[name], start = (prob[:, own], pred[:, own]), start + len(own)
    if "test" in aligned:
        outputs["test"] = _apply(list(fits.values()), aligned["test"].prob, Languages.of(aligned["test"].split.langs))

    winners = np.empty(len(task.labels), dtype=int)
    for subtask, name in chosen.items():
        winners[task.columns(subtask.labels)] = list(methods).index(name)
    columns = np.arange(len(winners))
    result = {
        split: replace(aligned[split].split, prob=prob[winners, :, columns].T, pred=pred[winners, :, columns].T)
        for split, (prob, pred) in outputs.items()
    }
    candidates = {
        name: {
            split: replace(aligned[split].split, prob=prob[number], pred=pred[number])
            for split, (prob, pred) in outputs.items()
        }
        for number, name in enumerate(methods)
    }
    return EnsembleResult(
        join_subtasks({subtask: fits[name] for subtask, name in chosen.items()}), result, candidates, notes
    )


def _candidates(asked: Candidate | None, names: Sequence[str], rows: FitData) -> dict[str, Candidate]:
    """The first is used unless `auto` finds a better one. Each member alone is always there, for the report."""
    if asked:
        candidates = {asked.method: asked}
    else:
        simplest, *others = offered_methods()
        can_choose = len(names) > 1 and len(rows) >= MIN_ROWS_TO_CHOOSE
        tried = [simplest, *(method for method in others if can_choose and method.is_worth_trying(rows))]
        candidates = {method.name: Candidate(method.name) for method in tried}
    for name, weights in zip(names, np.eye(len(names)).tolist(), strict=True):
        candidates[alone_name(name)] = Candidate(OneMember.name, tuple(weights))
    return candidates


def alone_name(member: str) -> str:
    """Of the candidate that is this member by itself."""
    return f"{member} alone"


def offered_methods() -> list[EnsembleMethod]:
    methods = (method for method in ENSEMBLE_METHODS.values() if method.can_be_asked_for)
    return sorted(methods, key=lambda method: method.complexity)


def fitting_rows(task: Task, tables: Sequence[JoinedSplit]) -> tuple[FitData, np.ndarray]:
    """The tables' rows in an order that no member's own order affects, and where each came from."""
    ids, langs, gold = (np.concatenate([getattr(t.split, name) for t in tables]) for name in ("ids", "langs", "gold"))
    keys = list(zip(langs.tolist(), ids.tolist(), strict=True))
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
    soft = None
    if any(table.split.soft is not None for table in tables):
        soft = np.concatenate([t.split.gold if t.split.soft is None else t.split.soft for t in tables])
        soft = task.mask_unreliable(given_labels(gold, soft), langs)
    prob = np.concatenate([table.prob for table in tables], axis=1)
    return FitData(Languages.of(langs), prob, task.mask_unreliable(gold, langs), soft).take(order), order


def cross_fit(
    options: FitOptions, methods: Sequence[Candidate], rows: FitData, seed: int = 0
) -> tuple[np.ndarray, ...]:
    """Probabilities and decisions, shaped (methods, rows, labels), each from a fit that never saw its row."""
    # Dealing out the rows of each language in turn gives every fold its share of every language.
    shuffled = np.lexsort((np.random.default_rng(seed).random(len(rows)), rows.languages.codes))
    fold_of = np.argsort(shuffled) % FOLDS
    prob = np.empty((len(methods), *rows.gold.shape), dtype=np.float32)
    pred = np.empty(prob.shape, dtype=bool)
    for fold in range(min(FOLDS, len(rows))):
        held = np.flatnonzero(fold_of == fold)
        fits = fit_candidates(options, methods, rows.take(np.flatnonzero(fold_of != fold)))
        prob[:, held], pred[:, held] = _apply(fits, rows.prob[:, held], rows.languages.take(held))
    return prob, pred


def _apply(fits: Sequence[FittedEnsemble], raw: np.ndarray, languages: Languages) -> tuple[np.ndarray, np.ndarray]:
    members = calibrate_members(fits[0].task, fits[0].member_calibration, raw, languages)
    prob = [fitted.combine_calibrated(members, languages) for fitted in fits]
    return np.stack(prob), np.stack([fitted.decide(own, languages) for fitted, own in zip(fits, prob, strict=True)])


def _choose(
    task: Task, methods: dict[str, Candidate], rows: FitData, prob: np.ndarray, pred: np.ndarray
) -> tuple[dict[Task, str], list[str]]:
    """The adaptive vote, which is the first method, unless another leads it by more than one paired standard error."""
    names, langs = list(methods), np.array(rows.languages.names, dtype=object)[rows.languages.codes]
    split = Probabilities(task.labels, langs, langs, prob[0], rows.gold)
    scores = [score_split(task, replace(split, pred=own)) for own in pred]
    resampled = bootstrap_scores(task, split, list(pred), ROUNDS, seed=0)
    chosen, notes = dict.fromkeys(task.subtasks, names[0]), []
    for number, subtask in enumerate(task.subtasks):
        columns = task.columns(subtask.labels)
        labelled = int((~np.isnan(rows.gold[:, columns] + prob[0][:, columns])).any(axis=1).sum())
        if labelled < MIN_ROWS_TO_CHOOSE:
            notes.append(f"{subtask.name}: {names[0]}, as {labelled} labelled rows are too few to try other methods.")
            continue
        # A member that is silent where others speak can't stand alone.
        has_prob = (~np.isnan(prob[:, :, columns])).sum(axis=(1, 2))
        gains = np.array([score[subtask.name]["score"] - scores[0][subtask.name]["score"] for score in scores])
        errors = np.nanstd(resampled[:, :, number] - resampled[0, :, number], axis=1)
        rivals = [rival for rival in range(1, len(names)) if has_prob[rival] == has_prob[0]]
        clear = [rival for rival in rivals if gains[rival] > errors[rival]]
        best = max(clear or rivals, key=gains.__getitem__)
        lead = f"{gains[best]:+.4f} (standard error {errors[best]:.4f}) on {labelled:,} cross-validated rows"
        if clear:
            chosen[subtask] = names[best]
            notes.append(f"{subtask.name}: {names[best]}, which beats {names[0]} by {lead}.")
        else:
            notes.append(f"{subtask.name}: {names[0]}. The best other, {names[best]}, differs by {lead}.")
    return chosen, notes
