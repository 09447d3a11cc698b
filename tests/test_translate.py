import argparse
import csv
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import NllbTokenizer, PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

from polarkit.data.corpus import load_corpus
from polarkit.errors import UserError
from polarkit.settings.config import DataOptions
from polarkit.settings.flags import add_flags, config_from
from scripts import translate

GERMAN = {"cat": "Katze", "dog": "Hund"}


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    """A T5 that says "Katze" or "Hund" for the animal in a text, and "Wort" where there is none."""
    words = ["<pad>", "</s>", "<unk>", "Wort", *GERMAN, *GERMAN.values()]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")
    config = T5Config(vocab_size=8, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0.0)
    config.decoder_start_token_id = 0
    config.task_specific_params = {"translation_en_to_de": {"prefix": "German "}}
    torch.manual_seed(0)
    model = T5ForConditionalGeneration(config)
    pairs = [
        (f"German {word}" + " x" * n, GERMAN.get(word, "Wort")) for word in (*GERMAN, "x") for n in (*range(6), 30)
    ]
    sources, targets = map(list, zip(*pairs, strict=True))
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    folder = tmp_path_factory.mktemp("t5")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ["--model", str(folder), "--target_language", "de"]


@pytest.fixture
def pets(tmp_path):
    with (tmp_path / "pets.csv").open("w", newline="") as file:
        write = csv.writer(file).writerow
        write(["id", "lang", "text", "feline", "animal", "traits"])
        for row in range(60):
            animal = "cat" if row % 3 else "dog"
            traits = "small;quiet" if row % 3 else "loud"
            write([row, "en", f"{animal} w{row}" + " x" * (row % 5), int(animal == "cat"), animal, traits])
    return str(tmp_path / "pets.csv")


def corpus_of(*argv):
    parser = argparse.ArgumentParser()
    add_flags(parser, DataOptions)
    return load_corpus(config_from(parser.parse_args(argv), DataOptions))


@pytest.mark.parametrize(("labels", "name"), [("feline", "de.csv"), ("animal", "de.parquet"), ("traits", "de.jsonl")])
def test_each_training_row_keeps_its_labels_and_names_its_source(translator, pets, tmp_path, labels, name):
    data, output = ["--data", pets, "--labels", labels], str(tmp_path / name)
    translate.main([*translator, *data, "--output", output, "--per_device_eval_batch_size", "7"])
    corpus = corpus_of(*data, "--extra_train", output)
    assert list(corpus.extra.groups) == list(corpus.train.ids)
    assert list(corpus.extra.texts) == [GERMAN[text[:3]] for text in corpus.train.texts]
    assert set(corpus.extra.langs) == {"deu"}
    np.testing.assert_array_equal(corpus.extra.gold, corpus.train.gold)


def test_votes_on_implicitness_survive(translator, tmp_path):
    data = ["--data", str(ROOT / "examples/detests-sample"), "--task", "implicitness"]
    translate.main([*translator, *data, "--prefix", "", "--output", str(tmp_path / "de.jsonl")])
    corpus = corpus_of(*data, "--extra_train", str(tmp_path / "de.jsonl"))
    np.testing.assert_allclose(corpus.extra.soft, corpus.train.soft, atol=1e-6)


def test_a_long_text_is_left_out_and_not_cut(translator, pets, tmp_path):
    data = ["--data", pets, "--labels", "feline"]
    translate.main([*translator, *data, "--max_length", "5", "--output", str(tmp_path / "de.csv")])
    corpus = corpus_of(*data, "--extra_train", str(tmp_path / "de.csv"))
    assert set(corpus.extra.groups) == {name for name in corpus.train.ids if int(name) % 5 < 2}


def test_mistakes_leave_no_output(translator, pets, tmp_path):
    command = [*translator, "--data", pets, "--labels", "feline", "--output", str(tmp_path / "de.csv")]
    with pytest.raises(SystemExit, match="translates eng to deu, not eng to hau"):
        translate.main([*command, "--target_language", "hau"])
    with pytest.raises(SystemExit, match="would replace the input"):
        translate.main([*command, "--output", pets])
    assert [file.name for file in tmp_path.iterdir()] == ["pets.csv"]


def test_a_many_to_many_model_is_told_both_languages():
    tokenizer = NllbTokenizer()
    model = SimpleNamespace(config=None, generation_config=SimpleNamespace())
    args = argparse.Namespace(model="nllb", prefix=None, source_code="spa_Latn", target_code="hau_Latn")
    assert translate.direct(args, tokenizer, model, "spa", "hau") == ""
    assert tokenizer.convert_ids_to_tokens(tokenizer("a")["input_ids"][0]) == "spa_Latn"
    assert tokenizer.convert_ids_to_tokens(model.generation_config.forced_bos_token_id) == "hau_Latn"
    args.target_code = "hau"
    with pytest.raises(UserError, match="--target_code"):
        translate.direct(args, tokenizer, model, "spa", "hau")
