"""The hidden layer that a probe's head gains with many rows."""

import numpy as np
import pytest
import torch
from running import predicted, probabilities, stored, trained
from scipy.special import expit
from test_probe import ONE, PAIR, POLAR, fit, read_as, sample
from tiny import polar_folder, tiny_backbone

from polarkit.models.classic import probe_head
from polarkit.models.neural import hidden_layer_fit


def force_hidden_layer(monkeypatch, rows=0):
    """The tiny data hangs on keywords, so the trial's verdict is replaced: only every second label is harmed."""
    monkeypatch.setattr(probe_head, "ROWS_FOR_HIDDEN_LAYER", rows)
    monkeypatch.setattr(probe_head, "_harmed_labels", lambda _, choices: np.arange(len(choices.few)) % 2 == 1)


def crossed(seed, rows):
    """The first label holds where two states agree in sign, which no line can tell. Spanish reverses the second."""
    _, x, langs = sample(seed, rows)
    langs[::3] = "spa"
    gold = np.c_[x[:, 0] * x[:, 1] > 0, x[:, 2] * np.where(langs == "spa", -1, 1) > 0]
    # Real states repeat each other, which is what lets dropout leave some out.
    return 3 * np.tile(x, 8) + 7, langs, gold.astype(np.float32)


@pytest.mark.parametrize("seed", range(2))
def test_it_learns_what_no_line_can_in_known_and_new_languages(seed):
    model, (x, langs, gold) = fit(*crossed(seed, 20_000), PAIR, False), crossed(9, 1000)
    assert ((model.predict_proba(read_as(x), langs) >= 0.5) == gold).mean(axis=0).min() > 0.93
    assert ((model.predict_proba(read_as(x), np.full(len(x), "deu")) >= 0.5) == gold)[:, 0].mean() > 0.93


def test_it_keeps_a_label_the_chance_of_its_parent_times_its_own():
    rng, x, langs = sample(0, 20_000, 12)
    given = expit(1.5 * x)
    drawn, states = rng.random(x.shape) < given, np.tile(x, 8)
    gold = (drawn & drawn[:, :1]).astype(np.float32)
    langs[::2], gold[::2, 0] = "spa", np.nan
    prob = fit(states, langs, gold, POLAR, False).predict_proba(read_as(states), langs)
    assert abs(prob - np.c_[given[:, :1], given[:, :1] * given[:, 1:]]).mean(axis=0).max() < 0.025


def test_a_label_that_hangs_on_a_keyword_is_left_to_the_regression():
    x, langs, gold = crossed(0, 20_000)
    gold[:, 1] = np.random.default_rng(0).random(len(x)) < 0.2
    texts = ["bal kon" if marked else "bal mil" for marked in gold[:, 1]]
    model = fit(x, langs, gold, PAIR, False, texts)
    assert model.hidden.share.tolist() == [0.5, 0]
    assert abs(model.predict_proba(read_as(x, texts), langs) - gold)[:, 1].max() < 0.05


def test_it_needs_many_rows_and_not_too_many_outputs(monkeypatch):
    assert fit(*crossed(0, 19_999), PAIR, True).hidden is None
    monkeypatch.setattr(probe_head, "MOST_HIDDEN_OUTPUTS", 5)
    assert fit(*crossed(0, 20_000), PAIR, True).hidden is None


@pytest.mark.parametrize("seed", range(4))
def test_odd_labels_give_repeatable_probabilities_and_leave_torchs_seed_alone(seed, monkeypatch):
    monkeypatch.setattr(probe_head, "ROWS_FOR_HIDDEN_LAYER", 0)
    rng, x, langs = sample(seed, 300)
    langs[::2], x[:, :seed] = "spa", 3
    targets = rng.choice([np.nan, 0, 1, 0.3][: seed + 1], (len(x), 1)).astype(np.float32)
    before = torch.get_rng_state()
    first, second = (fit(x, langs, targets, ONE, True).predict_proba(read_as(x), langs) for _ in range(2))
    assert ((first >= 0) & (first <= 1)).all() and (first == second).all()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_stored_run_predicts_with_it(tmp_path, monkeypatch):
    force_hidden_layer(monkeypatch)
    data, base = polar_folder(tmp_path / "data"), tiny_backbone(tmp_path / "base")
    run = trained(tmp_path / "run", task="polar", data=data, model="probe", backbone=base)
    np.testing.assert_allclose(probabilities(predicted(run, data / "test")), probabilities(stored(run)), atol=1e-4)
    (run / "hidden.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"hidden\.safetensors is missing"):
        predicted(run, data / "test")


def test_a_refit_and_the_model_that_is_judged_for_it_are_alike(tmp_path, monkeypatch):
    data, base, rows = polar_folder(tmp_path / "data", (60, 30, 5)), tiny_backbone(tmp_path / "base"), []
    fit_layer = hidden_layer_fit.fit_hidden_layer
    monkeypatch.setattr(hidden_layer_fit, "fit_hidden_layer", lambda *own: rows.append(len(own[0])) or fit_layer(*own))
    # More than train has, and fewer than with validation.
    force_hidden_layer(monkeypatch, rows=150)
    trained(tmp_path / "run", task="polardetect", data=data, model="probe", backbone=base, refit=True)
    assert rows[0] == 120 and rows[-1] == 180
