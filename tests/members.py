"""Seeded ensemble members on disk. Their truth is known, and they have stand-in weights that nothing loads."""

import json
import shutil
from dataclasses import replace

import numpy as np
from scipy.special import expit, softmax

import ensemble
from polarkit.data.probabilities import Probabilities, read_probabilities, write_probabilities
from polarkit.ensembling.selection import offered_methods
from polarkit.models.runs import Run
from polarkit.storage.output_folder import OutputFolder
from polarkit.storage.records import weights_hash

LANGUAGES = ("eng", "ita", "spa")


def world(task, rows=300, seed=0, splits=("validation", "test"), langs=LANGUAGES):
    """Splits whose `prob` is the true chance of each label, which differs by language."""
    rng, made = np.random.default_rng(seed), {}
    for name in splits:
        codes = rng.integers(len(langs), size=rows)
        logits = 2.5 * rng.normal(size=(rows, len(task.labels))) - 0.5 * codes[:, None]
        if task.label_type == "exclusive":
            chance = softmax(logits, axis=1)
            votes = rng.multinomial(3, chance) / 3
            gold = task.decide(votes) if task.shared_task else rng.multinomial(1, chance)
        else:
            chance = expit(logits)
            votes = rng.binomial(3, chance) / 3
            gold = votes > 0.5 if task.shared_task == "detests" else rng.random(chance.shape) < chance
        ids = np.array([f"{name}-{row}" for row in range(rows)], dtype=object)
        soft = votes.astype(np.float32) if task.shared_task == "detests" else None
        made[name] = Probabilities(task.labels, ids, np.array(langs, object)[codes], chance, gold.astype("f4"), soft)
    return made


def opinions(task, truth, seed, noise=1.0, slope=1.0, bias=0.0):
    """A model's view of the truth, in a row order of its own."""
    rng, made = np.random.default_rng(seed), {}
    for name, split in truth.items():
        logits = np.log(split.prob) - (0 if task.label_type == "exclusive" else np.log1p(-split.prob))
        logits = slope * (logits + noise * rng.normal(size=logits.shape)) + bias
        prob = softmax(logits, axis=1) if task.label_type == "exclusive" else expit(logits)
        made[name] = replace(split, prob=prob.astype(np.float32)).take(rng.permutation(len(split)))
    return made


def only(splits, labels):
    def cut(split):
        columns = [split.labels.index(label) for label in labels]
        return replace(split, labels=labels, prob=split.prob[:, columns], gold=split.gold[:, columns])

    return {name: cut(split) for name, split in splits.items()}


def write_run(folder, task, splits):
    out = OutputFolder(folder, "run.json")
    write_probabilities(out.draft / "probabilities", splits)
    (out.draft / "model.safetensors").write_text(folder.name)
    (out.draft / "README.md").write_text("A card.")
    data = {"credit": "By us.", "license": "CC BY 4.0"}
    out.seal(Run("tfidf", task, "raw", list(LANGUAGES), {}, None, data, weights_hash(out.draft), {}).to_json())
    out.publish()
    shutil.rmtree(out.work)
    return folder


def three_runs(folder, task, truth):
    views = [{"noise": 0.8, "slope": 2.0}, {"noise": 1.2, "bias": 1.0}, {"noise": 1.5, "slope": 0.5}]
    return [write_run(folder / f"m{n}", task, opinions(task, truth, n, **view)) for n, view in enumerate(views)]


def combine(out, *arguments):
    """Run ensemble.py, and return its record, its metrics and its probabilities."""
    ensemble.main([*map(str, arguments), "--output_dir", str(out)])
    record, metrics = (json.loads((out / name).read_text()) for name in ("ensemble.json", "metrics.json"))
    return record, metrics, read_probabilities(out / "probabilities")


def by_id(split, ids):
    row_of = {row_id: row for row, row_id in enumerate(split.ids)}
    return split.take(np.array([row_of[row_id] for row_id in ids]))


METHODS = [method.name for method in offered_methods()]
