"""What a run does when no recipe flag is given, against values worked out by hand and a loop in plain torch."""

import copy
import re

import numpy as np
import pytest
import torch
from running import losses, read, trained
from safetensors.numpy import load_file
from tiny import polar_folder, tiny_backbone
from transformers import AutoTokenizer

from polarkit.training.trainer import NetworkTrainer


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    model = tiny_backbone(folder / "model", dropout=0.0)
    return {"task": "polar", "data": polar_folder(folder / "data"), "model": model, "logging_steps": 1}


def test_a_run_records_the_defaults_that_it_resolved(job, tmp_path):
    flags = read(trained(tmp_path, **job, max_steps=1), "run")["flags"]
    # 320 texts of about 14 tokens take steps of 8 texts, and a model that is 32 wide a rate of 7e-5 * 32 * 1.25.
    wanted = {"tokens_per_step": 128, "num_train_epochs": 6, "patience": 2, "learning_rate": 0.0028, "max_length": 64}
    wanted |= {"layer_decay": 0.93, "head_lr_multiplier": 3, "mlm_weight": 0, "loss": "balanced", "targets": "hard"}
    assert {name: flags[name] for name in wanted} == wanted


def balanced_weights(gold, langs):
    """The square root of each language's smoothed ratio of negatives to positives, and at least 1."""
    weights = torch.ones_like(gold)
    for row, lang in enumerate(langs):
        own = gold[langs == lang]
        weights[row] = (((1 - own).sum(0) + 1) / (own.sum(0) + 1)).clamp(min=1).sqrt()
    return weights


def rate_multiple(name):
    """Three times the rate for the head, and 0.93 times as much for each step down from the top of two layers."""
    if name.startswith("classifier"):
        return 3
    layer = re.search(r"layer\.(\d)", name)
    return 0.93 ** (1 - int(layer[1]) if layer else 2)


@pytest.mark.parametrize("loss", [None, "focal"])
def test_the_default_recipe_takes_the_steps_of_a_loop_in_plain_torch(job, tmp_path, monkeypatch, loss):
    seen, start = {}, NetworkTrainer.__init__

    def remember(trainer, *arguments):
        start(trainer, *arguments)
        seen.update(
            model=copy.deepcopy(trainer.model), schedule=trainer.batch_source.schedule, posts=trainer.fold.train
        )

    monkeypatch.setattr(NetworkTrainer, "__init__", remember)
    run = trained(tmp_path, **job, loss=loss, max_steps=20, no_fast_path=True)

    model, posts, schedule = seen["model"].train(), seen["posts"], seen["schedule"]
    tokenizer, gold = AutoTokenizer.from_pretrained(run), torch.from_numpy(posts.gold)
    positive = torch.ones_like(gold) if loss else balanced_weights(gold, posts.langs)
    # The parent, which is the first label, counts three times.
    label_weights = torch.tensor([3.0] + [1.0] * 11)
    groups = [{"params": [weight], "peak": 0.0028 * rate_multiple(name)} for name, weight in model.named_parameters()]
    optimizer, curve = torch.optim.AdamW(groups, weight_decay=0), []
    for rows, factor in zip(schedule.steps, [0.5, 1, *np.arange(18, 0, -1) / 18], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * factor
        logits = model(**tokenizer(posts.texts[rows].tolist(), padding=True, return_tensors="pt")).logits
        cells = torch.nn.BCEWithLogitsLoss(reduction="none", pos_weight=positive[rows])(logits, gold[rows])
        if loss == "focal":
            cells = cells * (logits.sigmoid() - gold[rows]) ** 2
        # Every row has the same say, so a step's sum is divided by the mean rows of a step and not by its own.
        value = (cells @ label_weights).sum() / label_weights.sum() / (len(gold) / schedule.steps_per_epoch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve.append(value.item())

    np.testing.assert_allclose(losses(run), curve, rtol=1e-4)
    saved = load_file(run / "model.safetensors")
    for name, weight in model.named_parameters():
        # The keys' bias moves by rounding noise alone, and the last bias is shifted for rare labels afterwards.
        if not name.endswith(("key.bias", "out_proj.bias")):
            np.testing.assert_allclose(saved[name], weight.detach(), atol=1e-4, err_msg=name)
