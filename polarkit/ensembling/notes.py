"""What a user should know about a fitted ensemble, judged on the cross-fitted rows."""

from collections.abc import Sequence

import numpy as np

from polarkit.data.posts import language_rows
from polarkit.data.probabilities import Probabilities
from polarkit.data.tables import listing
from polarkit.ensembling.calibration import MIN_EXAMPLES, enough
from polarkit.ensembling.method import FitOptions
from polarkit.evaluation.intervals import figure, share_interval
from polarkit.evaluation.metrics import Counts, count_by_language


def caveats(options: FitOptions, splits: dict[str, Probabilities]) -> list[str]:
    task, notes = options.task, []
    fitted = [split for name, split in splits.items() if name != "test"]
    langs, gold, pred = (np.concatenate([getattr(s, name) for s in fitted]) for name in ("langs", "gold", "pred"))
    gold, languages = task.mask_unreliable(gold, langs), language_rows(langs)
    if "train" in splits:
        notes.append(f"The fit used {len(splits['train']):,} out-of-fold training rows as well as validation.")
    if cells := [f"{lang} {label}" for lang, label in task.unreliable_cells if lang in languages]:
        notes.append(f"The fit treats these labels as unknown, but the scores count them: {listing(cells)}.")
    rare = [label for label, column in zip(task.labels, gold.T, strict=True) if not enough(column)]
    if rare and task.label_type != "exclusive" and (options.thresholds != "global" or options.operating_point):
        notes.append(
            f"Too few positives or negatives (under {MIN_EXAMPLES}) to calibrate, so these have rough thresholds: "
            f"{listing(rare)}."
        )
    for name, split in splits.items():
        if silent := int((np.isnan(split.prob) & ~np.isnan(split.gold)).any(axis=1).sum()):
            notes.append(
                f"{silent:,} {name} rows have a gold label that no member gives a probability. It counts as 0."
            )
    if options.operating_point:
        counts = count_by_language(gold, task.gate(pred), list(languages.values()))
        notes += [
            _operating_point(options, label, counts.take([column]), list(languages))
            for column, label in enumerate(task.labels)
        ]
    return notes


def _operating_point(options: FitOptions, label: str, counts: Counts, languages: Sequence[str]) -> str:
    """What a prediction table can be expected to reach, which is why the counts are of gated decisions."""
    total = counts.pooled()
    if total.positives.item() < MIN_EXAMPLES:
        return f"{label}: too few positives ({total.positives.item()}) to tell its precision or recall."
    reached = {"precision": total.precision.item(), "recall": total.recall.item()}
    precision, recall = (
        figure(share, share_interval(total.hits.item(), among.item()), decimals=2)
        for share, among in zip(reached.values(), (total.predicted, total.positives), strict=True)
    )
    note = f"{label}: precision {precision} and recall {recall} on held-out rows"
    note += f" ({total.predicted.item():,} flagged)"
    if short := [
        f"--min_{name}" for name, floor in vars(options.operating_point).items() if floor and reached[name] < floor
    ]:
        note += f", short of {' and '.join(short)}"
    few = [lang for lang, count in zip(languages, counts.positives[:, 0], strict=True) if count < MIN_EXAMPLES]
    return f"{note}. Too few positives to tell in: {listing(few)}." if few else f"{note}."
