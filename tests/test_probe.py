"""The probe: its features against the stock model, its head against scikit-learn, and its runs."""

import functools
import shutil

import numpy as np
import pytest
import torch
import transformers
from running import predicted, probabilities, read, stored, trained
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score
from test_packing import CPU, random_tokens
from tiny import FAMILIES, FILLER, polar_folder, tiny_backbone

import polarkit
from polarkit.data.posts import Posts
from polarkit.errors import UserError
from polarkit.models.classic import penalty
from polarkit.models.classic.logistic import fit_logistic
from polarkit.models.classic.ngrams import Weighting, count_ngrams
from polarkit.models.classic.probe_head import NGRAM_LENGTH, ROWS_FOR_HIDDEN_LAYER, ProbeInputs, fit_head
from polarkit.models.kind import Examples
from polarkit.models.neural import features
from polarkit.models.neural.backend import TorchBackend
from polarkit.models.neural.pooling import MeanStates, load_body
from polarkit.models.neural.scoring import text_outputs
from polarkit.storage.arrays import load_arrays
from polarkit.tasks import TASKS, custom_task

POLAR, ONE, PAIR = TASKS["polar"], custom_task(("a",)), custom_task(("a", "b"))
# The most rows for which the head is the regression alone.
LINEAR_ROWS = ROWS_FOR_HIDDEN_LAYER - 1


def mean_states(body, tokens):
    return text_outputs(TorchBackend.finished(body, 1, CPU, None, 200, MeanStates), tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_features_are_the_stock_models_mean_states_whatever_shares_the_batch(tmp_path, family):
    body = load_body(tiny_backbone(tmp_path, family, num_hidden_layers=4, initializer_range=0.2))
    tokens, wanted = random_tokens(1).take(np.random.default_rng(0).permutation(23)), []
    for ids in np.split(tokens.ids.astype(np.int64), np.cumsum(tokens.lengths)[:-1]):
        inputs = {"input_ids": torch.from_numpy(ids)[None]}
        if family == "xlnet":
            inputs["token_type_ids"] = 2 * (torch.arange(len(ids)) == len(ids) - 1)[None]
        states = (body.encoder if family in ("bart", "t5") else body)(**inputs, output_hidden_states=True).hidden_states
        wanted.append(torch.cat([states[2][0].mean(0), states[4][0].mean(0), states[3][0].mean(0)]).detach())
    np.testing.assert_allclose(mean_states(body, tokens), torch.stack(wanted), atol=1e-4)


def test_a_t5_without_its_decoder_is_read_and_a_model_that_merges_tokens_is_refused(tmp_path):
    whole = tiny_backbone(tmp_path / "whole", "t5")
    transformers.T5EncoderModel.from_pretrained(whole).save_pretrained(tmp_path / "half")
    both = [mean_states(load_body(tmp_path / name), random_tokens(0)) for name in ("whole", "half")]
    np.testing.assert_allclose(*both, atol=1e-6)
    config = transformers.FunnelConfig(vocab_size=100, block_sizes=[1, 1, 1], d_model=8, n_head=1, d_head=8, d_inner=8)
    with pytest.raises(UserError, match="no state for each token"):
        mean_states(transformers.FunnelModel(config), random_tokens(0))


def sample(seed, rows, width=4):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(rows, width)).astype(np.float32), np.full(rows, "eng", object)


def read_as(states, texts=None):
    return ProbeInputs(states, count_ngrams(texts or [""] * len(states)))


def fit(states, langs, targets, task, deciding, texts=None):
    ids = np.arange(len(states)).astype(str).astype(object)
    posts = Posts(ids, langs, ids, targets)
    return fit_head(Examples(task, posts, read_as(states, texts), targets, 0, deciding, len(states)))


@pytest.mark.parametrize("seed", range(3))
def test_leaving_one_out_is_exact_and_the_penalty_follows_the_noise(seed):
    rng, x, _ = sample(seed, 300, 100)
    x, noise = x.astype(float) / 10, rng.integers(2, size=(300, 1)).astype(float)
    errors = penalty.leave_one_out_errors(x @ x.T, noise, np.array([0.5]))[0]
    assert errors[0, 0] == pytest.approx(
        noise[0, 0] - Ridge(0.5, fit_intercept=False).fit(x[1:], noise[1:, 0]).predict(x[:1])[0]
    )
    clear = (x[:, :1] > 0).astype(float)
    assert penalty.fit_variance(x @ x.T, noise) < penalty.USUAL_VARIANCE < penalty.fit_variance(x @ x.T, clear)


@pytest.mark.parametrize("seed", range(3))
def test_the_head_is_logistic_regression_on_standardised_states_and_tfidf(seed, monkeypatch):
    # By default the solver stops once further steps no longer change the scores.
    monkeypatch.setattr(
        "polarkit.models.classic.probe_head.fit_logistic", functools.partial(fit_logistic, tolerance=1e-3)
    )
    rng, x, langs = sample(seed, 400)
    gold = (rng.random(400) < expit(x[:, 0] - x[:, 1] - 1)).astype(np.float32)
    texts = [" ".join(rng.choice(FILLER[: 10 + 20 * int(label)], 2)) for label in gold]
    moved = x * np.float32([2, 3, 2, 3]) + 7
    model, ngrams = fit(moved, langs, gold[:, None], ONE, False, texts), count_ngrams(texts)
    both = np.c_[(x - x.mean(0)) / x.std(0) / 2, NGRAM_LENGTH * Weighting.fit(ngrams).apply(ngrams).toarray()]
    wanted = (
        LogisticRegression(alpha=1 / model.choices.variance, max_iter=500).fit(both, gold).predict_proba(both)[:, 1]
    )
    assert model.predict_proba(read_as(moved, texts), langs)[:, 0] == pytest.approx(wanted, abs=0.01)


def test_a_language_gets_its_own_weights_and_borrows_what_it_has_no_labels_for():
    _, x, langs = sample(0, 2000)
    langs[1000:], langs[:10] = "spa", "deu"
    gold = np.c_[x[:, 0] * np.where(langs == "spa", -1, 1) > 0, x[:, 1] > 0].astype(np.float32)
    model = fit(x, langs, np.where((langs == "spa")[:, None] & [False, True], np.nan, gold), PAIR, True)
    assert set(model.by_language) == {"und", "eng", "spa"}
    assert ((model.predict_proba(read_as(x), langs) >= 0.5) == gold).mean(axis=0).min() > 0.95
    assert (
        model.predict_proba(read_as(x[:10]), langs[:10]) == model.predict_proba(read_as(x[:10]), np.full(10, "und"))
    ).all()


def test_deciding_moves_a_rare_labels_best_cut_to_a_half():
    rng, x, langs = sample(0, LINEAR_ROWS)
    gold = (rng.random((len(x), 2)) < expit(x[:, :2] - 2.5)).astype(np.float32)
    plain, moved = (
        fit(x, langs, gold, PAIR, deciding).predict_proba(read_as(x), langs)[:, 0] for deciding in (False, True)
    )
    best = max(f1_score(gold[:, 0], plain >= cut) for cut in np.arange(0.05, 0.6, 0.025))
    assert f1_score(gold[:, 0], moved >= 0.5) > best - 0.01 > f1_score(gold[:, 0], plain >= 0.5)
    assert plain.mean() == pytest.approx(gold[:, 0].mean(), abs=0.002)


@pytest.mark.parametrize("blank_parent", [False, True])
def test_a_label_is_the_chance_of_its_parent_times_its_own(blank_parent):
    rng, x, langs = sample(0, LINEAR_ROWS, 12)
    given = expit(1.5 * x)
    drawn = rng.random(x.shape) < given
    chance = np.c_[given[:, :1], given[:, :1] * given[:, 1:]]
    gold = (drawn & drawn[:, :1]).astype(np.float32)
    if blank_parent:
        langs[::2], gold[::2, 0] = "spa", np.nan
    model = fit(x, langs, gold, POLAR, False)
    assert abs(model.predict_proba(read_as(x), langs) - chance).mean(axis=0).max() < 0.02


@pytest.mark.parametrize("task", [POLAR, ONE, TASKS["implicitness"]], ids=lambda task: task.name)
@pytest.mark.parametrize("seed", range(8))
def test_any_small_or_degenerate_sample_gives_probabilities(task, seed):
    rng, x, langs = sample(seed, (1, 2, 9, 80)[seed % 4])
    x[:, : seed // 2 + 1] = 3
    langs[::2] = "spa"
    targets = rng.choice([0, 0, 1, 0.3, np.nan][: seed % 5 + 1], (len(x), len(task.labels))).astype(np.float32)
    prob = fit(x, langs, targets, task, bool(seed % 3)).predict_proba(read_as(sample(9, 80)[1]), np.full(80, "eng"))
    assert ((prob >= 0) & (prob <= 1)).all()
    assert task.label_type != "exclusive" or prob.sum(axis=1) == pytest.approx(1, abs=1e-5)


@pytest.fixture
def job(tmp_path):
    backbone = tiny_backbone(tmp_path / "backbone", hidden_size=64)
    return {"task": "polar", "data": polar_folder(tmp_path / "data"), "model": "probe", "backbone": backbone}


@pytest.mark.parametrize("options", [{}, {"folds": 3}, {"refit": True}], ids=" ".join)
def test_a_run_learns_stands_alone_and_predicts_what_it_stored(job, tmp_path, options):
    run = trained(tmp_path / "run", **job, **options)
    assert read(run, "metrics")["test"]["polardetect"]["score"] > 0.9
    assert [path.parent for path in run.rglob("model.safetensors")] == [run / "backbone"]
    assert read(run, "run")["flags"]["backbone"] == "backbone" and not (run / "unfinished").exists()
    shutil.rmtree(job["backbone"])
    np.testing.assert_allclose(
        probabilities(predicted(run, job["data"] / "test")), probabilities(stored(run)), atol=1e-4
    )
    assert polarkit.load(run).predict([]) == [] and len(polarkit.load(run).predict(["", "cuea"])) == 2


def test_a_cpu_predicts_in_fp32_whatever_it_trained_in(job, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "fastest_on_cpu", lambda *_: "bf16")
    run = trained(tmp_path / "run", **job)
    default, exact, rounded = (
        probabilities(predicted(run, job["data"] / "test", **flag)) for flag in ({}, {"fp32": True}, {"bf16": True})
    )
    assert (default == exact).all() and (exact != rounded).any()


def test_each_text_is_read_once_for_all_folds_even_across_an_interruption(job, tmp_path, monkeypatch):
    whole, calls, compute = trained(tmp_path / "whole", **job, folds=3), [], text_outputs

    def counted(backend, tokens):
        calls.append(len(tokens))
        if len(calls) == 3:
            raise MemoryError
        return compute(backend, tokens)

    monkeypatch.setattr(features, "ROWS_A_FILE", 100)
    monkeypatch.setattr(features, "text_outputs", counted)
    with pytest.raises(MemoryError):
        trained(tmp_path / "run", **job, folds=3)
    with pytest.raises(SystemExit, match="--max_length was 64 and is now 8"):
        trained(tmp_path / "run", **job, folds=3, max_length=8)
    run = trained(tmp_path / "run", **job, folds=3)
    # The last call is for the labels' names.
    assert calls == [100] * 5 + [62, 12]
    np.testing.assert_allclose(probabilities(stored(run)), probabilities(stored(whole)), atol=0.01)


def test_mistakes_name_the_flag_or_the_file(job, tmp_path):
    with pytest.raises(SystemExit, match="--backbone is for --model probe"):
        trained(tmp_path / "run", **job | {"model": None})
    with pytest.raises(SystemExit, match=r"--backbone .* can't be loaded"):
        trained(tmp_path / "run", **job | {"backbone": job["data"]})
    run = trained(tmp_path / "run", **job)
    (run / "backbone" / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"backbone/tokenizer\.json is missing"):
        polarkit.load(run)


def test_several_backbones_share_one_head(job, tmp_path):
    other = tiny_backbone(tmp_path / "other", "bert", hidden_size=16)
    run = trained(tmp_path / "run", **job | {"backbone": f"{job['backbone']},{other}", "task": "polardetect"})
    assert read(run, "run")["flags"]["backbone"] == "backbone,other"
    assert load_arrays(run / "probe.safetensors")["und"]["weights"].shape == (3 * (64 + 16), 1)
    np.testing.assert_allclose(
        probabilities(predicted(run, job["data"] / "test")), probabilities(stored(run)), atol=1e-4
    )


def test_labels_with_few_examples_gain_from_telling_names_and_lose_little_by_others():
    right = {"none": [], "telling": [], "meaningless": []}
    for seed in range(10):
        rng, x, langs = sample(seed, 1040, 200)
        gold, ids = (
            (x[:, :2] + rng.normal(size=(1040, 2)) / 2 > 0).astype("f4"),
            np.arange(40).astype(str).astype(object),
        )
        for way, names in zip(right, (None, np.eye(2, 200, dtype="f4"), x[-2:]), strict=True):
            inputs = read_as(x[:40])._replace(name_states=names)
            model = fit_head(Examples(PAIR, Posts(ids, langs[:40], ids, gold[:40]), inputs, gold[:40], 0, True))
            right[way].append(((model.predict_proba(read_as(x[40:]), langs[40:]) >= 0.5) == gold[40:]).mean())
    none, telling, meaningless = map(np.mean, right.values())
    assert telling > none + 0.05 and meaningless > none - 0.02
