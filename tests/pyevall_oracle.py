"""Score random DETESTS-Dis cases with PyEvALL 0.2.11, which needs an environment of its own.

    python tests/pyevall_oracle.py CASES MOST_ROWS OUTPUT

pyevall_cases.jsonl holds the output of `4 12`. POLARKIT_ORACLE_CASES makes the tests read another file.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

CLASSES = {"stereotype": ["Stereotype", "NoStereotype"], "implicitness": ["Implicit", "Explicit", "NoStereotype"]}
METRICS = {
    ("stereotype", "hard"): "FMeasure",
    ("stereotype", "soft"): "CrossEntropy",
    ("implicitness", "hard"): "ICM",
    ("implicitness", "soft"): "ICMSoft",
}


def write_items(path, values):
    items = [{"test_case": "DETESTS-Dis", "id": f"s_{row}", "value": value} for row, value in enumerate(values)]
    path.write_text(json.dumps(items))
    return str(path)


def draw(rng, task, track, rows):
    """Gold and predictions, with rare and unseen classes, exact zeros, far tails and rows that do not sum to 1."""
    classes = CLASSES[task]
    if track == "hard":
        return [rng.choices(classes, [rng.random() ** 2 for _ in classes], k=rows) for _ in range(2)]
    rate = rng.uniform(0.03, 0.7)

    def votes(s, i):
        return dict(zip(classes, [s, 1 - s] if task == "stereotype" else [s * i, s * (1 - i), 1 - s], strict=True))

    def share():
        return sum(rng.random() < rate for _ in range(3)) / 3

    # The first two rows make every class vary, without which PyEvALL stops.
    gold = [votes(1 / 3, 1 / 3), votes(0.0, 0.0), *(votes(share(), share()) for _ in range(rows - 2))]
    pred = [{name: rng.choice([0.0, 1.0, *[round(rng.random(), 4)] * 4]) for name in classes} for _ in range(rows)]
    return gold, pred


def official_score(folder, metric, gold, pred):
    from pyevall.evaluation import PyEvALLEvaluation

    options = {"hierarchy": {"Stereotype": ["Implicit", "Explicit"], "NoStereotype": []}} if "ICM" in metric else {}
    files = write_items(folder / "pred.json", pred), write_items(folder / "gold.json", gold)
    report = PyEvALLEvaluation().evaluate(*files, [metric], log_level="none", **options).report
    result = report["metrics"][metric]["results"]["test_cases"][0]
    return result["classes"].get("Stereotype", 0) if metric == "FMeasure" else result["average"]


if __name__ == "__main__":
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder, open(sys.argv[3], "w") as output:
        for (task, track), metric in list(METRICS.items()) * int(sys.argv[1]):
            gold, pred = draw(rng, task, track, rng.randint(3, int(sys.argv[2])))
            score = official_score(Path(folder), metric, gold, pred)
            print(json.dumps({"task": task, "track": track, "score": score, "gold": gold, "pred": pred}), file=output)
