"""An ensemble's last step, which changes no decision: calibrating what its fit had to leave uncalibrated."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polarkit.data.posts import given_labels
from polarkit.data.probabilities import Probabilities, in_label_order, joined
from polarkit.ensembling.calibration import Calibration, enough
from polarkit.ensembling.members import Member
from polarkit.ensembling.rates import fit_to_rates
from polarkit.tasks import Task


def fit_reported(task: Task, members: Sequence[Member], splits: dict[str, Probabilities]) -> Calibration:
    """For labels with too few examples, and for exclusive classes, whose one temperature can't mend their rates.

    An ensemble sees no training labels. But its members' calibrated probabilities average to those labels' rates.
    """
    rates = []
    for split in (own for member in members for name, own in member.rates.items() if name != "test"):
        prob = in_label_order(split.prob, split.labels, task.labels)
        rates.append(Probabilities(task.labels, split.ids, split.langs, prob, gold=prob))
    if not rates:
        return {}
    labelled = joined(rates)
    held_out = joined([split for name, split in splits.items() if name != "test"])
    targets = task.mask_unreliable(given_labels(held_out.gold, held_out.soft), held_out.langs)
    lacking = [
        label
        for label, column, rate in zip(task.labels, targets.T, labelled.gold.T, strict=True)
        if (task.label_type == "exclusive" or not enough(column)) and not np.isnan(rate).all()
    ]
    fits = fit_to_rates(task, replace(held_out, gold=targets), labelled) if lacking else {}
    return {label: fit for label, fit in fits.items() if label in lacking}
