"""The plan of steps, and the fixed shapes that a GPU replays."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from running import trained
from tiny import polar_folder, tiny_backbone

from polarkit.models.neural.devices import to_device
from polarkit.settings.config import RecipeOptions
from polarkit.training.steps import schedule_steps
from polarkit.training.trainer import NetworkTrainer


@pytest.mark.parametrize("seed", range(40))
def test_an_epoch_takes_every_row_once_in_steps_within_the_limit(seed):
    random = np.random.default_rng(seed)
    lengths, epochs = random.integers(1, 90, random.integers(1, 5000)), random.choice([1, 2, 2.5])
    rows, tokens = (int(random.integers(1, 40)), None) if seed % 2 else (None, int(random.integers(40, 900)))
    args = RecipeOptions(per_device_train_batch_size=rows, tokens_per_step=tokens, max_steps=None)
    schedule, grouped = schedule_steps(lengths, args, seed % 3 == 0, seed, epochs), seed % 3 == 0
    assert len(schedule.epoch_ends) == math.ceil(epochs)
    assert schedule.epoch_ends[-1] == len(schedule.steps)
    for number, (start, end) in enumerate(zip([0, *schedule.epoch_ends], schedule.epoch_ends, strict=False), 1):
        taken = np.concatenate(schedule.steps[start:end])
        assert len(set(taken)) == len(taken)
        assert (
            len(taken) == len(lengths) if number <= epochs else end - start == math.ceil(schedule.steps_per_epoch / 2)
        )
    assert all(
        len(step) <= rows if rows else len(step) == 1 or lengths[step].sum() <= tokens for step in schedule.steps
    )

    args = replace(args, max_steps=int(random.integers(1, schedule.epoch_ends[-1] + 1)))
    cut = schedule_steps(lengths, args, grouped, seed, 99)
    assert [step.tolist() for step in cut.steps] == [step.tolist() for step in schedule.steps[: args.max_steps]]


@pytest.mark.parametrize("family", ["xlm-roberta", "bert"])
@pytest.mark.parametrize("size", [{"tokens_per_step": 256}, {"per_device_train_batch_size": 11}], ids=" ".join)
def test_filling_a_step_to_a_fixed_shape_changes_neither_loss_nor_gradients(tmp_path, monkeypatch, family, size):
    def outcome(trainer, step, fixed):
        trainer.batch_source.static_shapes = fixed
        (batch,) = to_device(trainer.batch_source.batches(step), torch.device("cpu"))
        loss = trainer.loss(trainer.network(batch["inputs"]), batch)
        gradients = [gradient.to_dense() for gradient in torch.autograd.grad(loss, list(trainer.model.parameters()))]
        return (len(batch["loss_weights"]), len(batch["inputs"]["input_ids"]), len(batch["mlm_labels"])), [
            loss,
            *gradients,
        ]

    shapes, start = {True: set(), False: set()}, NetworkTrainer.__init__

    def compare(trainer, *arguments):
        start(trainer, *arguments)
        for step in range(5):
            (full, filled), (bare, plain) = outcome(trainer, step, True), outcome(trainer, step, False)
            torch.testing.assert_close(filled, plain, atol=1e-6, rtol=1e-4)
            shapes[True].add(full), shapes[False].add(bare)

    monkeypatch.setattr(NetworkTrainer, "__init__", compare)
    model = tiny_backbone(tmp_path / "model", family, dropout=0.0, mlm_head=True)
    data = polar_folder(tmp_path / "data", rows=(40, 5, 0))
    trained(tmp_path / "run", task="polar", data=data, model=model, mlm_weight=0.1, max_steps=5, **size)
    assert len(shapes[True]) < len(shapes[False])
    assert (np.max(list(shapes[True]), axis=0) > np.min(list(shapes[False]), axis=0)).all()
