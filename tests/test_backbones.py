"""Each family of backbones trains, and gives its stored scores in pipeline(), under both versions of transformers."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from running import predicted, python, read, scores, stored, texts_of, trained
from safetensors.torch import load_file
from tiny import FAMILIES, polar_folder, tiny_backbone

from polarkit.errors import UserError
from polarkit.models.neural import backbone, older_transformers
from polarkit.settings.config import ModelOptions
from polarkit.tasks import TASKS
from polarkit.training import lora, memory

OLDER = Path(sys.prefix, "transformers-4")
RECENT = ("gemma3_text", "gemma3", "qwen3", "qwen3_5_text", "qwen3_5", "llama", "mistral", "phi", "phi3", "modernbert")
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
LONG_ROPE = {"type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
PHI_4 = {"max_position_embeddings": 1024, "original_max_position_embeddings": 256, "partial_rotary_factor": 0.75}
# Each is a family, changes to its configuration, and flags.
RUNS = {
    **{family: (family, {}, {}) for family in FAMILIES},
    **{f"{family} with LoRA": (family, {}, {"lora": True}) for family in RECENT},
    "gemma3 shortened": ("gemma3", {}, {"layers": 1, "no_fast_path": True}),
    "llama 3": ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA_3}}, {}),
    "phi 4": ("phi3", PHI_4 | {"rope_scaling": LONG_ROPE}, {}),
    "modernbert, all global": ("modernbert", {"layer_types": ["full_attention"] * 2, "classifier_pooling": "mean"}, {}),
    "modernbert, reordered": ("modernbert", {"layer_types": ["sliding_attention", "full_attention"]}, {}),
    "llama, in both directions": ("llama", {"is_causal": False}, {}),
}
ONLY_RECENT = [name for name in RUNS if re.search("qwen3_5|reordered|both directions|gpt_neox", name)]
PIPELINE = """
import json, sys, torch, transformers
# Version 4's DeBERTa is decorated with this, which the latest torch no longer has.
vars(torch.jit).setdefault("script", lambda function: function)
results = {}
for run in sys.argv[2:]:
    try:
        classify = transformers.pipeline("text-classification", run)
        rows = classify(json.loads(sys.argv[1]), top_k=None, truncation=True)
    except Exception as error:
        results[run] = repr(error)
    else:
        labels = classify.model.config.id2label.values()
        results[run] = [[{own["label"]: own["score"] for own in row}[label] for label in labels] for row in rows]
print(json.dumps([transformers.__version__, results]))
"""


def piped(runs, texts, version):
    older = {"PYTHONPATH": str(OLDER)} if version == "4" else {}
    used, results = json.loads(python("-c", PIPELINE, json.dumps(texts), *runs, **older).stdout.splitlines()[-1])
    assert used.startswith(version)
    return {Path(run): result for run, result in results.items()}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return polar_folder(tmp_path_factory.mktemp("data"), rows=(24, 8, 4), languages=["eng"])


def test_every_family_trains_and_both_versions_give_its_scores_or_refuse_it(data, tmp_path, subtests):
    runs = {}
    for number, (name, (family, changes, flags)) in enumerate(RUNS.items()):
        # At the usual scale, the positions of the tokens would hardly matter.
        base = tiny_backbone(tmp_path / f"base{number}", family, initializer_range=0.2, **changes)
        runs[name] = trained(tmp_path / f"run{number}", task="polartype", data=data, model=base, max_steps=2, **flags)
    assert set(older_transformers.COMPARED) <= {family for family, *_ in RUNS.values()}
    for version in ("5", "4"):
        if version == "4" and not OLDER.is_dir():
            pytest.skip("transformers 4 is missing. scripts/test.sh installs it.")
        results = piped(runs.values(), texts_of(data / "test"), version)
        for name, run in runs.items():
            with subtests.test(f"{name} in transformers {version}"):
                assert ("transformers 4.57 or later" in (run / "README.md").read_text()) == (name not in ONLY_RECENT)
                if version == "4" and name in ONLY_RECENT:
                    assert "Error" in results[run]
                else:
                    assert isinstance(results[run], list), results[run]
                    np.testing.assert_allclose(results[run], scores(stored(run)), atol=1e-5)


def test_a_backbone_that_cant_be_trained_as_asked_is_refused(tmp_path):
    def opened(folder, **options):
        return backbone.Backbone("--model", str(folder), ModelOptions(**options), TASKS["polar"])

    phi = tiny_backbone(tmp_path / "phi", "phi3", **PHI_4, rope_scaling=LONG_ROPE)
    with pytest.raises(UserError, match="at most 256 tokens"):
        opened(phi, max_length=257)
    settings = read(phi, "tokenizer_config")
    (phi / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": None, "eos_token": None}))
    with pytest.raises(UserError, match="no padding or end token"):
        opened(phi)
    transformers.AutoConfig.for_model("t5gemma").save_pretrained(phi)
    with pytest.raises(UserError, match="is a t5gemma model"):
        opened(phi)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_model_that_also_reads_images_starts_from_its_weights_and_trains_its_language_model(data, tmp_path, family):
    base = tiny_backbone(tmp_path / "base", family)
    run = trained(tmp_path / "run", task="polartype", data=data, model=base, max_steps=2, learning_rate=1e-4)
    before, after = (
        {name.removeprefix("model."): weight for name, weight in load_file(folder / "model.safetensors").items()}
        for folder in (base, run)
    )
    shared = before.keys() & after.keys()
    gaps = {name: (before[name] - after[name]).abs().max() for name in shared}
    assert len(shared) == len(after) - 1 and max(gaps.values()) < 1e-3
    assert all((gap > 0) == ("language_model" in name) for name, gap in gaps.items() if name.endswith("proj.weight"))


@pytest.mark.parametrize("stored_as", [torch.bfloat16, torch.float32])
def test_a_large_model_is_trained_merged_and_saved_without_ever_being_in_fp32(data, tmp_path, monkeypatch, stored_as):
    monkeypatch.setattr(memory, "LARGE", 0)
    monkeypatch.setattr(backbone, "SHARD_SIZE", "20KB")
    merge, places = lora.merge_adapter, {}

    def watched(adapted, dtype):
        before = {weight.data_ptr() for weight in adapted.parameters() if weight.dtype == torch.bfloat16}
        model = merge(adapted, dtype)
        places.update({name: weight.data_ptr() in before for name, weight in model.base_model.named_parameters()})
        return model

    monkeypatch.setattr(lora, "merge_adapter", watched)
    base = tiny_backbone(tmp_path / "base", "gemma3", dtype=stored_as)
    run = trained(tmp_path / "run", task="polartype", data=data, model=base, max_steps=4, lora=True, bf16=True)
    assert places and all(places.values())
    shards = [load_file(shard) for shard in run.glob("model-*.safetensors")]
    assert len(shards) > 1 and {weight.dtype for shard in shards for weight in shard.values()} == {torch.bfloat16}
    assert read(run, "config")["dtype"] == "bfloat16"
    for precision, tolerance in (({"bf16": True}, 1e-6), ({"fp32": True}, 0.01)):
        table = predicted(run, data / "test", scores=True, **precision)
        np.testing.assert_allclose(scores(table), scores(stored(run)), atol=tolerance)


def test_a_backbone_without_safetensors_is_downloaded_once_and_with_a_bar(hub, tmp_path, monkeypatch, capsys):
    base = tiny_backbone(tmp_path / "base", "bert")
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    hub.add("bob/base", {file.name: file.read_bytes() for file in base.iterdir() if file.suffix != ".safetensors"})
    conversions = []
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *_, **__: conversions.append(1))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    backbone.Backbone("--model", "bob/base", ModelOptions(), TASKS["polar"]).classifier(torch.float32)
    shown = capsys.readouterr().err
    assert "pytorch_model.bin" in shown and "Loading weights" not in shown
    assert not conversions and "DISABLE_SAFETENSORS_CONVERSION" not in os.environ
