"""Scoring every method on rows that it was not fitted on, and choosing one for each subtask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from polarkit.combining.alignment import Aligned
from polarkit.combining.rows import Languages, Rows
from polarkit.combining.rules import Method, Rule, Settings, calibrate_members, fit_rules, join_rules
from polarkit.combining.thresholds import Floors
from polarkit.metrics import bootstrap_scores, score_split
from polarkit.probabilities import Probabilities
from polarkit.records import METHODS
from polarkit.tasks import Task

FOLDS = 5
ROUNDS = 200
# On fewer labelled rows, the standard error is itself too uncertain to justify a move.
MIN_ROWS_TO_CHOOSE = 200
# Past this many rows times labels, `auto` leaves out the forest. It would take most of the time, and the logistic
# stacker, which learns from every row, is then the better one.
MAX_FOREST_CELLS = 100_000

Splits = dict[str, Probabilities]


@dataclass(frozen=True)
class Outcome:
    rule: Rule
    # Cross-fitted on the splits that were fitted on.
    splits: Splits
    # Members and methods, for comparison.
    candidates: dict[str, Splits]
    notes: list[str]


def fit_ensemble(settings: Settings, asked: Method, names: Sequence[str], aligned: dict[str, Aligned]) -> Outcome:
    task = settings.task
    fitting: dict[str, Aligned] = {name: aligned[name] for name in ("train", "validation") if name in aligned}
    rows, order = fitting_rows(task, list(fitting.values()))
    methods = _candidates(asked, names, rows)
    rules = dict(zip(methods, fit_rules(settings, list(methods.values()), rows), strict=True))
    prob, pred = cross_fit(settings, list(methods.values()), rows)

    chosen = dict.fromkeys(task.parts, next(iter(methods)))
    notes: list[str] = []
    if asked.name == "auto" and len(names) > 1:
        # Under a floor, the method that missed it furthest would have the best F1.
        unfloored = replace(settings, floors=Floors())
        judged = cross_fit(unfloored, list(methods.values()), rows) if settings.floors else (prob, pred)
        chosen, notes = _choose(task, methods, rows, *judged)

    outputs, place, start = {}, np.argsort(order), 0
    for name, table in fitting.items():
        own = place[start : start + len(table.split)]
        outputs[name], start = (prob[:, own], pred[:, own]), start + len(own)
    if "test" in aligned:
        outputs["test"] = _apply(list(rules.values()), aligned["test"].prob, Languages.of(aligned["test"].split.langs))

    winners = np.empty(len(task.labels), dtype=int)
    for part, name in chosen.items():
        winners[task.columns(part.labels)] = list(methods).index(name)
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
    return Outcome(join_rules({part: rules[name] for part, name in chosen.items()}), result, candidates, notes)


def _candidates(asked: Method, names: Sequence[str], rows: Rows) -> dict[str, Method]:
    """The first is used unless `auto` finds a better one. Each member alone is always there, for the report."""
    if asked.name != "auto":
        methods = {asked.name: asked}
    elif len(names) == 1 or len(rows) < MIN_ROWS_TO_CHOOSE:
        methods = {"soft": Method("soft")}
    else:
        methods = {
            name: Method(name) for name in METHODS if name != "stack-forest" or rows.gold.size <= MAX_FOREST_CELLS
        }
    for name, weights in zip(names, np.eye(len(names)).tolist(), strict=True):
        methods[f"{name} alone"] = Method("member", tuple(weights))
    return methods


def fitting_rows(task: Task, tables: Sequence[Aligned]) -> tuple[Rows, np.ndarray]:
    """The tables' rows in an order that no member's own order affects, and where each came from."""
    ids, langs, gold = (np.concatenate([getattr(t.split, name) for t in tables]) for name in ("ids", "langs", "gold"))
    keys = list(zip(langs.tolist(), ids.tolist(), strict=True))
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
    soft = None
    if any(table.split.soft is not None for table in tables):
        soft = np.concatenate([t.split.gold if t.split.soft is None else t.split.soft for t in tables])
        soft = task.trusted(np.where(np.isnan(soft), gold, soft), langs)
    prob = np.concatenate([table.prob for table in tables], axis=1)
    return Rows(Languages.of(langs), prob, task.trusted(gold, langs), soft).take(order), order


def cross_fit(settings: Settings, methods: Sequence[Method], rows: Rows, seed: int = 0) -> tuple[np.ndarray, ...]:
    """Probabilities and decisions, shaped (methods, rows, labels), each from a rule that never saw its row."""
    # Dealing out the rows of each language in turn gives every fold its share of every language.
    shuffled = np.lexsort((np.random.default_rng(seed).random(len(rows)), rows.languages.codes))
    fold_of = np.argsort(shuffled) % FOLDS
    prob = np.empty((len(methods), *rows.gold.shape), dtype=np.float32)
    pred = np.empty(prob.shape, dtype=bool)
    for fold in range(min(FOLDS, len(rows))):
        held = np.flatnonzero(fold_of == fold)
        rules = fit_rules(settings, methods, rows.take(np.flatnonzero(fold_of != fold)))
        prob[:, held], pred[:, held] = _apply(rules, rows.prob[:, held], rows.languages.take(held))
    return prob, pred


def _apply(rules: Sequence[Rule], raw: np.ndarray, languages: Languages) -> tuple[np.ndarray, np.ndarray]:
    members = calibrate_members(rules[0].task, rules[0].member_calibration, raw, languages)
    prob = [rule.combine_calibrated(members, languages) for rule in rules]
    return np.stack(prob), np.stack([rule.decide(own, languages) for rule, own in zip(rules, prob, strict=True)])


def _choose(
    task: Task, methods: dict[str, Method], rows: Rows, prob: np.ndarray, pred: np.ndarray
) -> tuple[dict[Task, str], list[str]]:
    """Soft voting, which is the first method, unless another leads it by more than one paired standard error."""
    names, langs = list(methods), np.array(rows.languages.names, dtype=object)[rows.languages.codes]
    split = Probabilities(task.labels, langs, langs, prob[0], rows.gold)
    scores = [score_split(task, replace(split, pred=own)) for own in pred]
    resampled = bootstrap_scores(task, split, list(pred), ROUNDS, seed=0)
    chosen, notes = dict.fromkeys(task.parts, names[0]), []
    for number, part in enumerate(task.parts):
        columns = task.columns(part.labels)
        labelled = int((~np.isnan(rows.gold[:, columns] + prob[0][:, columns])).any(axis=1).sum())
        if labelled < MIN_ROWS_TO_CHOOSE:
            notes.append(f"{part.name}: soft voting, as {labelled} labelled rows are too few to compare methods.")
            continue
        # A member that is silent where others speak can't stand alone.
        spoken = (~np.isnan(prob[:, :, columns])).sum(axis=(1, 2))
        gains = np.array([score[part.name]["score"] - scores[0][part.name]["score"] for score in scores])
        errors = np.nanstd(resampled[:, :, number] - resampled[0, :, number], axis=1)
        rivals = [rival for rival in range(1, len(names)) if spoken[rival] == spoken[0]]
        clear = [rival for rival in rivals if gains[rival] > errors[rival]]
        best = max(clear or rivals, key=gains.__getitem__)
        lead = f"{gains[best]:+.4f} (standard error {errors[best]:.4f}) on {labelled:,} cross-validated rows"
        if clear:
            chosen[part] = names[best]
            notes.append(f"{part.name}: {names[best]}, which beats soft voting by {lead}.")
        else:
            notes.append(f"{part.name}: soft voting. The best other, {names[best]}, differs by {lead}.")
    return chosen, notes
