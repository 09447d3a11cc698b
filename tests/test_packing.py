"""Packed batches against the stock padded model."""

import re

import numpy as np
import pytest
import torch
from tiny import tiny_backbone

from polarkit.models.fast import cpu
from polarkit.models.neural.backend import TorchBackend, load_model
from polarkit.models.neural.batches import Batcher, split_by_length, split_by_tokens
from polarkit.models.neural.devices import to_device
from polarkit.models.neural.families import BERT_FAMILY, PACKABLE
from polarkit.models.neural.network import Network, choose_batcher
from polarkit.models.neural.scoring import score_tokens
from polarkit.models.neural.tokens import Tokens
from polarkit.tasks import custom_task

CPU = torch.device("cpu")


def random_tokens(seed, rows=23):
    random = np.random.default_rng(seed)
    lengths = np.sort(random.integers(1, 60, rows))[::-1].copy()
    # Id 1 is the padding token, which a text can spell out.
    return Tokens(random.integers(0, 100, lengths.sum()).astype(np.int32), lengths)


def one_by_one(model, tokens):
    texts = np.split(tokens.ids.astype(np.int64), np.cumsum(tokens.lengths)[:-1])
    return torch.cat([model(input_ids=torch.from_numpy(ids)[None]).logits for ids in texts])


VARIANTS = [
    *((family, {}) for family in PACKABLE),
    ("modernbert", {"classifier_pooling": "mean"}),
    ("gemma3_text", {"use_bidirectional_attention": True}),
    ("llama", {"is_causal": False}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
]


@pytest.mark.parametrize(("family", "changes"), VARIANTS, ids=str)
@pytest.mark.parametrize("shape", [None, (32, 1400)])
def test_packed_logits_and_gradients_equal_the_stock_padded_model(tmp_path, family, changes, shape):
    backbone = tiny_backbone(tmp_path, family, 0.0, initializer_range=0.2, pad_token_id=1, **changes)
    model = load_model(backbone, num_labels=3).train()
    tokens, slope = random_tokens(0), torch.randn(23, 3)
    padded = to_device(Batcher(model.config, 1, 4096).batch(tokens), CPU)
    packed = to_device(Batcher(model.config, 1, 4096, packed=True).batch(tokens, shape), CPU)
    stock, ours = model(**padded).logits, Network(model)(packed)["logits"][:23]
    torch.testing.assert_close(ours, stock, atol=1e-5, rtol=1e-4)
    # The model still reads a padded batch.
    torch.testing.assert_close(model(**padded).logits, stock)
    weights = [weight for name, weight in model.named_parameters() if not re.search("vision|multi_modal", name)]
    for got, wanted in zip(*(torch.autograd.grad(logits, weights, slope) for logits in (ours, stock)), strict=True):
        torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["bert", "deberta-v2", "modernbert", "qwen3", "qwen3_5"])
def test_a_text_scores_the_same_whatever_shares_its_batch(tmp_path, family):
    backbone = tiny_backbone(tmp_path, family, initializer_range=0.2, intermediate_size=cpu.ONEDNN_WIDTH)
    model = load_model(backbone, num_labels=3).eval()
    tokens = random_tokens(1).take(np.random.default_rng(0).permutation(23))
    wanted = one_by_one(model, tokens).sigmoid().detach()
    backend = TorchBackend.finished(model, 1, CPU, budget=200)
    assert backend.batcher.packed == (family in ("bert", "modernbert", "qwen3"))
    np.testing.assert_allclose(score_tokens(backend, custom_task(("a", "b", "c")), tokens), wanted, atol=1e-5)


@pytest.mark.parametrize("family", BERT_FAMILY)
@pytest.mark.parametrize(("activation", "precision"), [("gelu", "fp32"), ("relu", "fp32"), ("gelu", "bf16")])
def test_a_wide_model_scores_the_same_once_its_matrices_are_arranged(tmp_path, onednn, family, activation, precision):
    shape = {"hidden_size": cpu.ONEDNN_WIDTH, "hidden_act": activation, "initializer_range": 0.1}
    model, tokens = load_model(tiny_backbone(tmp_path, family, **shape), num_labels=3).eval(), random_tokens(1)
    wanted = one_by_one(model, tokens).sigmoid().detach()
    prob = score_tokens(TorchBackend.finished(model, 1, CPU, precision, 200), custom_task(("a", "b", "c")), tokens)
    np.testing.assert_allclose(prob, wanted, atol=1e-5 if precision == "fp32" else 0.02)


@pytest.mark.parametrize("family", ["bert", "modernbert", "gemma3_text"])
def test_attention_with_dropout_on_a_cpu_is_still_attention(tmp_path, family):
    model = load_model(tiny_backbone(tmp_path, family, 1e-9, initializer_range=0.2), num_labels=3)
    tokens = random_tokens(2)
    batcher = choose_batcher(model.config, 1, CPU, torch.float32, 4096, fast=True, training=True)
    wanted = one_by_one(model.eval(), tokens)
    cpu.speed_up(model)
    torch.testing.assert_close(
        Network(model).train()(to_device(batcher.batch(tokens), CPU))["logits"], wanted, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_thrifty_dropout_drops_its_share_and_keeps_the_mean(share):
    torch.manual_seed(0)
    ones = torch.ones(1001, 403, requires_grad=True)
    dropped = cpu.FastDropout(share)(ones)
    # Each of the four places in a random word must be as fair as the others.
    for place in range(4):
        assert (dropped.flatten()[place::4] == 0).float().mean() == pytest.approx(share, abs=0.005)
    assert dropped.mean().item() == pytest.approx(1, abs=0.005)
    torch.testing.assert_close(torch.autograd.grad(dropped.sum(), ones)[0], dropped)


@pytest.mark.parametrize("seed", range(20))
def test_cuts_keep_every_row_once_and_stay_within_the_budget(seed):
    random = np.random.default_rng(seed)
    lengths, budget = random.integers(1, 90, random.integers(1, 200)), int(random.integers(1, 400))
    rows = np.argsort(-lengths)
    packed, padded = split_by_tokens(rows, lengths, budget), split_by_length(rows, lengths, budget, 0.7)
    assert np.concatenate(packed).tolist() == np.concatenate(padded).tolist() == rows.tolist()
    assert all(len(part) == 1 or lengths[part].sum() <= budget for part in packed)
    assert all(len(part) == 1 or len(part) * lengths[part].max() <= budget for part in padded)
