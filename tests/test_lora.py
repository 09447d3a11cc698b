"""A LoRA run gives the same probabilities however it is loaded."""

import json

import numpy as np
import pytest
import torch
from running import losses, python, read, scores, stored, texts_of, trained
from safetensors.numpy import load_file
from tiny import polar_folder, tiny_backbone

FAMILIES = ("xlm-roberta", "bert", "deberta-v2", "modernbert", "llama", "gpt2")
RELOAD = """
import json, sys, peft, polarkit, torch, transformers
texts, results = json.loads(sys.argv[1]), []
for base, run in zip(sys.argv[2::2], sys.argv[3::2]):
    torch.manual_seed(12345)
    config, tokenizer = transformers.AutoConfig.from_pretrained(run), transformers.AutoTokenizer.from_pretrained(run)
    labels = list(config.id2label.values())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, config=config, dtype="float32")
    model = peft.PeftModel.from_pretrained(model, f"{run}/adapter").eval()
    adapter = [model(**tokenizer(text, return_tensors="pt")).logits.sigmoid()[0].tolist() for text in texts]
    piped = transformers.pipeline("text-classification", run)(texts, top_k=None)
    piped = [[{c["label"]: c["score"] for c in row}[label] for label in labels] for row in piped]
    merged = [[row[f"score_{label}"] for label in labels] for row in polarkit.load(run).predict(texts, scores=True)]
    results.append([adapter, piped, merged])
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return polar_folder(tmp_path_factory.mktemp("data"), rows=(60, 8, 4))


def test_the_adapter_the_merged_model_and_pipeline_agree_in_a_new_process(data, tmp_path):
    pairs = []
    for family in FAMILIES:
        # With a word head, BERT has no pooler of its own.
        base = tiny_backbone(tmp_path / family, family, dtype=torch.float16, mlm_head=family == "bert")
        options = {"task": "polartype", "data": data, "model": base, "max_steps": 10, "gradient_checkpointing": True}
        pairs.append((base, trained(tmp_path / f"{family}-run", **options, lora=True)))
    done = python("-c", RELOAD, json.dumps(texts_of(data / "test")), *(path for pair in pairs for path in pair))
    for (base, run), results in zip(pairs, json.loads(done.stdout), strict=True):
        for result in results:
            np.testing.assert_allclose(result, scores(stored(run)), atol=1e-5, err_msg=base.name)
        adapter = load_file(run / "adapter" / "adapter_model.safetensors")
        assert all(weight.any() for name, weight in adapter.items() if "lora_B" in name), base.name
        assert read(run / "adapter", "adapter_config")["base_model_name_or_path"] == base.name


@pytest.mark.parametrize("family", ["bert", "gpt2", "gemma3"])
def test_the_faster_adapter_takes_pefts_steps(data, tmp_path, family):
    options = {"task": "polartype", "data": data, "model": tiny_backbone(tmp_path / "base", family, dropout=0.0)}
    options |= {"max_steps": 8, "logging_steps": 1, "lora": True, "learning_rate": 0.01}
    fast, plain = (trained(tmp_path / str(own), **options, no_fast_path=own) for own in (None, True))
    np.testing.assert_allclose(losses(fast), losses(plain), rtol=1e-4)


def test_a_backbone_stored_in_fp16_trains_in_full(tmp_path):
    base = tiny_backbone(tmp_path / "base", dtype=torch.float16)
    run = trained(tmp_path / "run", task="polardetect", data=polar_folder(tmp_path / "data"), model=base)
    assert read(run, "metrics")["test"]["polardetect"]["score"] > 0.9
    assert read(run, "config")["dtype"] == "float32"
