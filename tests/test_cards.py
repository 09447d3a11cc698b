"""Cards as the Hub's own parser and a Markdown renderer read them. test_sharing.py runs their snippets."""

import html
import re
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from polarkit.models.runs import Run
from polarkit.reports.cards import MODEL_LINE, card_for_hub, write_run_card
from polarkit.reports.rendering import escape_markdown
from polarkit.storage.files import write_json
from polarkit.tasks import TASKS, custom_task

render = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render
DATA = {"rows": {"train": 1200, "validation": 90, "test": 0}, "credit": "The POLAR organisers, CC BY-NC-SA 4.0."}
RUN = Run("transformer", TASKS["polartype"], "raw", ["eng", "ita"], {}, "bob/encoder", DATA, "0" * 64, {})


def scores(value):
    return {"validation": {"polartype": {"score": value, "by_language": {"eng": value - 0.1, "ita": value + 0.1}}}}


def card_of(folder, run, metrics=None, root_metrics=None):
    write_json(folder / "config.json", {"model_type": "bert", "dtype": "float32", "transformers_version": "5.17.0"})
    (folder / "tokenizer.json").touch()
    write_run_card(folder, run, metrics or {}, root_metrics)
    return ModelCard.load(folder / "README.md")


def test_a_card_gives_scores_credit_licence_and_limits(tmp_path):
    card = card_of(tmp_path, RUN, scores(0.6))
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-classification", "bob/encoder")
    assert (card.data.license, card.data.language) == ("cc-by-nc-sa-4.0", ["eng", "ita"])
    for fact in ("**0.600**", "| eng | 0.500 |", DATA["credit"], "1,200 train", "ita political", "test labels"):
        assert fact in card.text


def test_a_card_claims_no_licence_or_language_that_it_does_not_know(tmp_path):
    run = replace(RUN, base_model=None, languages=["und", "Old Norse", "no"], data={**DATA, "credit": None})
    card = card_of(tmp_path, run)
    assert (card.data.license, card.data.base_model, card.data.language) == (None, None, ["no"])


def test_only_iso_codes_are_metadata_but_the_text_names_every_language(tmp_path):
    # Countries, a private code, a retired one and a family.
    others, codes = ["jp", "cn", "qaa", "iw", "sla"], ["ja", "jpn", "zho", "arb", "fil", "pcm"]
    card = card_of(tmp_path, replace(RUN, languages=others + codes))
    assert card.data.language == codes
    assert ", ".join(others + codes) in card.text


def test_a_score_that_is_no_number_is_no_metadata(tmp_path):
    assert not card_of(tmp_path, RUN, scores(float("nan"))).data.eval_results


def test_a_card_says_when_validation_rows_were_trained_on(tmp_path):
    for refit in (False, True):
        assert ("trained on the validation" in card_of(tmp_path, replace(RUN, flags={"refit": refit})).text) == refit


def test_with_folds_the_root_models_own_score_comes_first(tmp_path):
    text = card_of(tmp_path, replace(RUN, folds=5), scores(0.7), scores(0.6)).text
    assert re.search(r"`pipeline\(\)` loads.*\*\*0\.600.*all 5 folds.*\*\*0\.700", text, re.DOTALL)


@pytest.mark.parametrize("kind", ["probe", "tfidf", "svm", "forest", "lstm"])
def test_kinds_that_pipeline_cannot_load_get_a_polarkit_snippet(tmp_path, kind):
    card = card_of(tmp_path, replace(RUN, kind=kind))
    assert card.data.library_name == "polarkit"
    assert "polarkit.load(model)" in card.text and "import pipeline" not in card.text


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"\\`*_[]()<>!|~&#;:/ \na中", "<b>", "&amp;", "http://x.org"]), max_size=12))
def test_users_text_is_shown_as_it_is(pieces):
    text = "".join(pieces)
    cell = re.search("<td>(.*)</td>", render(f"| head |\n| --- |\n| {escape_markdown(text)} |"))[1]
    assert "<" not in cell
    assert html.unescape(cell) == " ".join(text.split())


def test_label_names_add_no_markup_and_no_code(tmp_path):
    labels = ("<img src=x>", "[a](b)", f"x\n```python\n{MODEL_LINE}\n```", "---\nlicense: mit")
    card = card_of(tmp_path, replace(RUN, task=custom_task(labels)))
    page = render(card.text)
    assert card.data.license == "cc-by-nc-sa-4.0"
    assert "<img" not in page and "<a " not in page and page.count("<pre>") == 1
    assert card_for_hub(card.content, "alice/run").count("alice/run") == 1


def test_the_hub_gets_the_scores_of_the_model_that_its_users_load(tmp_path):
    for kind, wanted in (("transformer", 0.6), ("tfidf", 0.7)):
        card = card_of(tmp_path, replace(RUN, kind=kind, folds=5), scores(0.7), scores(0.6))
        (result,) = card.data.eval_results
        assert (result.dataset_name, result.dataset_config, result.dataset_split) == (
            "POLAR",
            "polartype",
            "validation",
        )
        assert (result.metric_name, result.metric_value) == ("Macro-F1", wanted)


@pytest.mark.parametrize(
    ("changes", "chose"),
    [
        ({}, True),
        ({"flags": {"refit": True}}, True),
        ({"flags": {"refit": True}, "folds": 5}, False),
        ({"kind": "svm"}, False),
    ],
)
def test_a_card_says_that_validation_chose_the_epoch_only_where_it_did(tmp_path, changes, chose):
    assert ("chose the epoch" in card_of(tmp_path, replace(RUN, **changes)).text) == chose
