"""Ensembles of real XLM-R-large, mDeBERTa and TF-IDF outputs reach their stated scores on POLAR."""

from dataclasses import replace

import numpy as np
import pytest
from members import combine

from polarkit.ensembling.alignment import align
from polarkit.ensembling.fit_data import Languages
from polarkit.ensembling.fitted import Candidate, fit_candidates
from polarkit.ensembling.members import load_member
from polarkit.ensembling.method import FitOptions
from polarkit.ensembling.selection import fitting_rows
from polarkit.evaluation.metrics import headline, score_split
from polarkit.tasks import TASKS

SOUND = ("xlmr-paper", "xlmr-separate", "xlmr-joint", "xlmr-conditional", "xlmr-folds", "tfidf", "mdeberta")


@pytest.fixture
def scores(shared_data, tmp_path_factory):
    def run(names, *flags):
        members = [shared_data / "probabilities" / name for name in names]
        metrics = combine(tmp_path_factory.mktemp("out"), *members, *flags)[1]
        return np.array([part["score"] for part in metrics["test"].values()])

    return run


def test_the_papers_ensemble(scores):
    flags = "--task polar --method weighted --weights 0.7,0.3 --thresholds global"
    assert scores(["xlmr-paper", "mdeberta"], *flags.split()) == pytest.approx([0.796, 0.576, 0.489], abs=0.001)


def test_defaults_on_seven_members(scores):
    assert (scores(SOUND) >= [0.809, 0.613, 0.533]).all()


def test_defaults_on_one_member_which_a_collapsed_one_does_not_change(scores):
    alone = scores(["xlmr-paper"])
    assert (alone >= [0.793, 0.577, 0.503]).all()
    assert np.array_equal(scores(["collapsed", "xlmr-paper"]), alone)


@pytest.mark.parametrize("size", [30, 60])
def test_small_fits_are_on_average_no_worse_than_one_half(shared_data, size):
    task, rng, gains = TASKS["polar"], np.random.default_rng(0), []
    for name in SOUND:
        aligned = align(task, [load_member(str(shared_data / "probabilities" / name))])[0]
        rows = fitting_rows(task, [aligned["validation"]])[0]
        for lang, block in rows.languages.blocks():
            few = rows.take(block.start + rng.permutation(block.stop - block.start)[:size])
            fitted = fit_candidates(FitOptions(task), [Candidate("soft")], few)[0]
            test = aligned["test"].split.take(aligned["test"].split.langs == lang)
            languages = Languages.of(test.langs)
            fitted = replace(test, pred=fitted.decide(fitted.combine(test.prob[None], languages), languages))
            gains.append(headline(score_split(task, fitted)) - headline(score_split(task, test)))
    assert np.mean(gains) >= 0
