"""train.py from flags to run folder, on tiny real architectures."""

import numpy as np
import pytest
import torch
from running import losses, predicted, probabilities, read, scores, stored, texts_of, trained, weight_gap
from safetensors.numpy import load_file
from tiny import CUES, FILLER, polar_folder, tiny_backbone
from transformers import pipeline

import polarkit
from polarkit.tasks import TASKS
from polarkit.training.checkpoint import History
from polarkit.training.trainer import NetworkTrainer


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return polar_folder(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def job(tmp_path_factory, data):
    model = tiny_backbone(tmp_path_factory.mktemp("model"), dropout=0.0, mlm_head=True)
    return {"task": "polar", "data": data, "model": model, "max_steps": 12, "logging_steps": 1}


def from_pipeline(run, texts, labels):
    results = pipeline("text-classification", str(run))(texts, top_k=None, truncation=True)
    return np.array([[{c["label"]: c["score"] for c in classes}[label] for label in labels] for classes in results])


@pytest.mark.parametrize("family", ["xlm-roberta", "bert", "deberta-v2"])
def test_each_path_learns(data, tmp_path, capsys, family):
    run = trained(tmp_path / "run", task="polardetect", data=data, model=tiny_backbone(tmp_path / "model", family))
    assert read(run, "metrics")["test"]["polardetect"]["score"] > 0.9
    assert ("can't be packed" in capsys.readouterr().err) == (family == "deberta-v2")
    assert not (run / "unfinished").exists()
    assert not [file for file in run.rglob("*") if file.is_file() and bytes(tmp_path) in file.read_bytes()]


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("xlm-roberta", "polardetect"),
        ("bert", "polartype"),
        ("deberta-v2", "polar"),
        ("modernbert", "polartype"),
        ("gpt2", "polardetect"),
        ("llama", "polartype"),
        *((family, "polartype") for family in ("distilbert", "electra", "albert", "mpnet", "xlnet", "bart", "t5")),
    ],
)
def test_pipeline_predict_and_the_stored_probabilities_agree(data, tmp_path, family, task):
    model = tiny_backbone(tmp_path / "model", family)
    run = trained(tmp_path / "run", task=task, data=data, model=model, max_steps=8)
    table, labels = predicted(run, data / "test", scores=True), TASKS[task].labels
    np.testing.assert_allclose(probabilities(table), probabilities(stored(run)), atol=1e-5)
    np.testing.assert_allclose(scores(table), from_pipeline(run, texts_of(data / "test"), labels), atol=1e-5)
    odd = ["cuea " * 10_000, "a <pad> b </s>", "a b c d", "NA", "😀"]
    rows = polarkit.load(run).predict([*odd, ""], scores=True)
    ours = [[row[f"score_{label}"] for label in labels] for row in rows]
    np.testing.assert_allclose(ours[:-1], from_pipeline(run, odd, labels), atol=1e-5)
    assert np.isfinite(ours[-1]).all()


@pytest.mark.parametrize(
    "options", [{}, {"mlm_weight": 0.1}, {"per_device_train_batch_size": 16, "loss": "focal"}], ids=" ".join
)
@pytest.mark.parametrize(
    "other", [{"no_fast_path": True}, {"max_tokens_per_batch": 40, "gradient_checkpointing": True}], ids=" ".join
)
def test_the_path_and_the_batch_size_change_nothing(job, tmp_path, options, other):
    fast, plain = trained(tmp_path / "fast", **job, **options), trained(tmp_path / "plain", **job, **options, **other)
    np.testing.assert_allclose(losses(fast), losses(plain), rtol=1e-4)
    assert weight_gap(fast, plain) < 2e-4


def test_the_loop_takes_the_steps_of_a_textbook_one(job, tmp_path, monkeypatch):
    import copy

    seen, start = {}, NetworkTrainer.__init__

    def remember(trainer, *arguments):
        start(trainer, *arguments)
        seen.update(model=copy.deepcopy(trainer.model), source=trainer.batch_source, posts=trainer.fold.train)

    monkeypatch.setattr(NetworkTrainer, "__init__", remember)
    options = {"task": "polartype", "loss": "weighted", "layer_decay": 1, "head_lr_multiplier": 1, "weight_decay": 0.1}
    options |= {"per_device_train_batch_size": 32, "learning_rate": 3e-3, "max_steps": 10, "max_grad_norm": 0.05}
    run = trained(tmp_path / "run", **job | options)

    model, posts = seen["model"].train(), seen["posts"]
    tokenizer, gold = pipeline("text-classification", str(run)).tokenizer, torch.from_numpy(posts.gold)
    groups = [[w for w in model.parameters() if (w.ndim > 1) == matrix] for matrix in (True, False)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], weight_decay=0.1)
    criterion = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - gold).sum(0) / gold.sum(0))
    curve = []
    for rows, factor in zip(seen["source"].schedule.steps, [1, *np.arange(9, 0, -1) / 9], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * factor
        inputs = tokenizer(posts.texts[rows].tolist(), padding=True, return_tensors="pt")
        loss = criterion(model(**inputs).logits, gold[rows])
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05) > 0.05
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    np.testing.assert_allclose(losses(run), curve, rtol=1e-5)
    ours = load_file(run / "model.safetensors")["classifier.dense.weight"]
    np.testing.assert_allclose(ours, model.classifier.dense.weight.detach(), atol=2e-5)


def test_the_best_epoch_is_saved_and_patience_ends_the_run(job, tmp_path, monkeypatch):
    validate, kept = NetworkTrainer.validate, []

    def worse_after_two(trainer):
        split = validate(trainer)
        kept.append(split.prob.copy())
        split.prob[:] = np.abs(split.gold - (0.1 if len(kept) == 2 else 0.9))
        return split

    monkeypatch.setattr(NetworkTrainer, "validate", worse_after_two)
    monkeypatch.setattr("polarkit.training.base_rates.FEW_EXAMPLES", 0)
    run = trained(tmp_path / "run", **job | {"max_steps": None}, num_train_epochs=9, patience=2, tokens_per_step=1024)
    assert len(kept) == 4
    assert read(run, "history")["model"]["best_epoch"] == 2
    np.testing.assert_allclose(scores(stored(run, "validation")), kept[1], atol=1e-5)


@pytest.mark.parametrize(
    ("epochs", "best"),
    [
        ([], 0),
        ([(0.5, 0.4), (0.49, 0.3), (0.49, 0.35)], 2),
        ([(0.8, 0.5), (0.3, 0.499)], 1),
        ([(0.4, 0.3), (0.5, 0.4), (0.45, 0.35)], 2),
        ([(0, 0.4), (0, 0.3), (0, 0.3)], 2),
        ([(0.5, 0.3), (0.4, 0.4), (0.45, 0.35)], 1),
    ],
)
def test_the_best_epoch_is_the_last_to_improve_the_score_or_at_a_close_score_the_loss(epochs, best):
    history = History(epochs=[{"score": score, "log_loss": loss} for score, loss in epochs])
    assert history.best_epoch == best


def test_a_classifier_gets_a_new_head_and_new_label_names(job, tmp_path):
    first = trained(tmp_path / "first", **job)
    second = trained(tmp_path / "second", **job | {"model": first, "task": "polardetect"}, learning_rate=1e-9)
    before, after = (load_file(run / "model.safetensors") for run in (first, second))
    assert after["classifier.out_proj.weight"].shape == (2, 32)
    assert np.abs(after["classifier.out_proj.weight"] - before["classifier.out_proj.weight"][:2]).max() > 0.01
    for kept in ("roberta.encoder.layer.1.output.dense.weight", "classifier.dense.weight"):
        np.testing.assert_allclose(after[kept], before[kept], atol=1e-6)
    config = read(second, "config")
    assert config["id2label"] == {"0": "not_polarization", "1": "polarization"}
    assert config["problem_type"] == "single_label_classification"


def test_the_lstm_learns_from_word_vectors_and_reloads(data, tmp_path):
    words = [*FILLER, *CUES.values()]
    vectors = np.random.default_rng(0).normal(size=(len(words), 24))
    lines = [f"{len(words)} 24", *(" ".join([word, *map(str, row)]) for word, row in zip(words, vectors, strict=True))]
    (tmp_path / "words.txt").write_text("\n".join(lines))
    options = {"task": "polardetect", "data": data, "model": "lstm", "word_vectors": tmp_path / "words.txt"}
    run = trained(tmp_path / "run", **options, num_train_epochs=6)
    assert read(run, "metrics")["test"]["polardetect"]["score"] > 0.85
    np.testing.assert_allclose(probabilities(predicted(run, data / "test")), probabilities(stored(run)), atol=1e-5)
    (tmp_path / "words.txt").write_text("one 1 2 3\ntwo 1 2\n")
    with pytest.raises(SystemExit, match=r"words\.txt, line 2"):
        trained(tmp_path / "bad", **options)


def test_a_finished_run_is_replaced_only_on_request_and_other_files_stay(job, tmp_path):
    run = trained(tmp_path / "run", **job, lora=True)
    (run / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="--overwrite_output_dir"):
        trained(run, **job)
    trained(run, **job | {"model": "tfidf"}, overwrite_output_dir=True)
    assert (run / "notes.txt").read_text() == "mine"
    assert not (run / "adapter").exists()
    assert not (run / "config.json").exists()
    with pytest.raises(SystemExit, match="holds other files"):
        trained(job["data"], **job, overwrite_output_dir=True)


def test_the_page_of_errors_holds_this_runs_texts_and_is_not_among_its_files(job, tmp_path):
    run = trained(tmp_path / "run", **job)
    assert any(text in (run / "errors.html").read_text() for text in texts_of(job["data"] / "test"))
    assert "errors.html" not in read(run, "run")["files"]
    other = polar_folder(tmp_path / "other", rows=(30, 9, 0), languages=["deu"], seed=1)
    trained(run, **job | {"data": other}, overwrite_output_dir=True)
    page = (run / "errors.html").read_text()
    assert "deu-dev-" in page
    assert "eng-" not in page


def test_a_damaged_backbone_is_named(job, tmp_path):
    (tiny_backbone(tmp_path / "cut") / "model.safetensors").write_bytes(b"too short to be one")
    with pytest.raises(SystemExit, match="cut can't be loaded"):
        trained(tmp_path / "run", **job | {"model": tmp_path / "cut"})


def test_a_path_under_the_home_folder_is_not_recorded(job, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    polar_folder(tmp_path / "secret" / "posts", rows=(30, 9, 0))
    run = trained(tmp_path / "run", task="polardetect", model="tfidf", data="~/secret/posts")
    assert read(run, "run")["flags"]["data"] == "posts"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 1e30}, "diverged.*--learning_rate"),
        ({"max_length": 500}, "at most 64 tokens"),
        ({"model": "no/such/folder"}, "no/such/folder"),
        ({"model": "lstm"}, "--word_vectors"),
        ({"targets": "soft"}, "votes"),
        ({"teacher": "x", "folds": 2}, "out of fold"),
        ({"report_to": "nothing"}, "nothing"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(job, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        trained(tmp_path / "run", **job | options)
    assert not (tmp_path / "run").exists()


def test_running_out_of_memory_names_the_flag(job, tmp_path, monkeypatch):
    monkeypatch.setattr("polarkit.models.neural.network.packed_layer", lambda *_: torch.empty(2**50))
    with pytest.raises(SystemExit, match=r"Out of memory.*--max_tokens_per_batch"):
        trained(tmp_path / "run", **job)


def test_constant_predictions_are_reported(job, tmp_path, capsys):
    trained(tmp_path / "run", **job, learning_rate=1e-9)
    assert "nearly the same probabilities" in capsys.readouterr().err


def test_a_slow_cpu_run_says_how_long_it_will_take(job, tmp_path, capsys, monkeypatch):
    ticks = iter(range(0, 10**6, 200))
    monkeypatch.setattr("polarkit.training.monitor.perf_counter", lambda: next(ticks))
    trained(tmp_path / "run", **job)
    said = capsys.readouterr().err
    assert "On this CPU, training will take about" in said
    assert "--model tfidf" in said


def test_a_tracker_gets_the_losses(job, tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr("accelerate.Accelerator.log", lambda _, values, step: logged.append((step, values)))
    run = trained(tmp_path / "run", **job)
    assert [values["train/loss"] for _, values in logged if "train/loss" in values] == losses(run).tolist()
    assert not (run / "logs").exists()
