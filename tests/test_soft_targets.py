"""Training on annotators' votes, and the calibration that is folded into the saved head."""

import numpy as np
import pandas as pd
import pytest
from running import probabilities, read, scores, stored, trained
from tiny import FILLER, tiny_backbone
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from polarkit.ensembling.calibration import calibrate, fit_calibration
from polarkit.ensembling.fit_data import Languages
from polarkit.training import head

SHARES = {"cuea": 0.8, "cueb": 0.3}


@pytest.fixture(scope="module")
def votes(tmp_path_factory):
    """Each text has one cue, which decides the share of its votes."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("votes")
    for split, count in {"train": 200, "validation": 60}.items():
        cues = random.choice(list(SHARES), count)
        texts = [" ".join([cue, *random.choice(FILLER, 3)]) for cue in cues]
        share = np.array([SHARES[cue] for cue in cues])
        table = {"text": texts, "rude": share, "kind": 0.9 - share}
        for annotator in ("a1", "a2", "a3"):
            table[f"stereotype_{annotator}"] = seen = (random.random(count) < share).astype(int)
            table[f"implicit_{annotator}"] = seen * (random.random(count) < 0.3)
        pd.DataFrame(table).round(2).to_csv(folder / f"{split}.csv", index=False)
    return folder


def test_soft_targets_are_learned_as_shares_and_hard_ones_as_labels(votes, tmp_path):
    job = {"data": votes, "labels": "rude", "model": tiny_backbone(tmp_path / "model"), "num_train_epochs": 3}
    shares = pd.read_csv(votes / "validation.csv")[["rude"]].to_numpy()
    soft, hard = trained(tmp_path / "soft", **job), trained(tmp_path / "hard", **job, targets="hard")
    assert read(soft, "run")["flags"]["loss"] == "bce"
    assert np.abs(probabilities(stored(soft, "validation")) - shares).mean() < 0.04
    assert np.abs(probabilities(stored(hard, "validation")) - shares).mean() > 0.1


@pytest.mark.parametrize("lora", [None, True])
@pytest.mark.parametrize("task", [{"labels": "rude"}, {"labels": "rude,kind"}, {"task": "implicitness"}], ids=str)
def test_the_saved_model_gives_the_calibrated_probabilities(votes, tmp_path, monkeypatch, task, lora):
    seen, fold_in = [], head.fold_in_calibration
    monkeypatch.setattr(head, "fold_in_calibration", lambda *given: seen.extend(given[1:]) or fold_in(*given))
    base = tiny_backbone(tmp_path / "model", initializer_range=0.2)
    run = trained(tmp_path / "run", data=votes, model=base, **task, lora=lora, max_steps=15)
    task, raw, shares = seen
    anywhere = Languages.of(np.full(len(raw), "und"))
    wanted = calibrate(task, fit_calibration(task, raw, shares, anywhere), raw, anywhere)
    assert np.abs(wanted - raw).max() > 0.002
    np.testing.assert_allclose(scores(stored(run, "validation")), wanted, atol=1e-5)

    models = [AutoModelForSequenceClassification.from_pretrained(run)]
    if lora:
        from peft import PeftModel

        bare = AutoModelForSequenceClassification.from_pretrained(base, config=models[0].config)
        models.append(PeftModel.from_pretrained(bare, run / "adapter"))
    texts = pd.read_csv(votes / "validation.csv").text.tolist()
    for model in models:
        logits = model.eval()(**AutoTokenizer.from_pretrained(run)(texts, return_tensors="pt")).logits.detach()
        prob = logits.sigmoid() if task.label_type == "independent" else logits.softmax(1)
        np.testing.assert_allclose(prob[:, -len(task.labels) :], wanted, atol=1e-5)
